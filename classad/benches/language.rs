//! Benchmarks for parsing, reading and evaluating realistic slot and job ads.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use kuntur_classad::{Ad, Context, Expr, Format, read_ads};

const SLOT: &str = include_str!("../tests/suites/policy-slot-cluster/my.ad");
const JOB: &str = include_str!("../tests/suites/policy-slot-cluster/target.ad");

fn bench_parsing(criterion: &mut Criterion) {
    let requirements = JOB.parse::<Ad>().unwrap().get("Requirements").unwrap().to_string();
    let mut group = criterion.benchmark_group("parse");
    group.throughput(Throughput::Bytes(requirements.len() as u64));
    group.bench_function("text seen before", |bencher| bencher.iter(|| Expr::parse(black_box(&requirements))));
    let mut uncached_texts = (0u64..).map(|number| format!("{requirements} && Serial != {number}"));
    group.bench_function("new text", |bencher| bencher.iter(|| Expr::parse(&uncached_texts.next().unwrap())));
}

fn bench_reading(criterion: &mut Criterion) {
    let slot: Ad = SLOT.parse().unwrap();
    let slots: Vec<_> =
        (0..200).map(|number| slot.clone().with("SlotID", number).with("Disk", number * 7919)).collect();
    let mut group = criterion.benchmark_group("read 200 slots");
    for format in [Format::Long, Format::New, Format::Json] {
        let mut text = Vec::new();
        format.write_ads(&mut text, &slots).unwrap();
        group.throughput(Throughput::Bytes(text.len() as u64));
        group.bench_function(format!("{format:?}"), |bencher| {
            bencher.iter(|| read_ads(&text[..]).map(Result::unwrap).count())
        });
    }
}

fn bench_evaluation(criterion: &mut Criterion) {
    let (slot, job): (Ad, Ad) = (SLOT.parse().unwrap(), JOB.parse().unwrap());
    let mut group = criterion.benchmark_group("evaluate");
    for (name, text) in [
        ("a comparison", "TARGET.RequestCpus <= Cpus"),
        ("a pattern", r#"regexp("^(physics|astro)\\.", TARGET.AccountingGroup)"#),
        ("a rank", "Rank"),
        ("a whole match", "Requirements && TARGET.Requirements"),
    ] {
        let expr = Expr::parse(text).unwrap();
        group.bench_function(name, |bencher| {
            bencher.iter(|| Context::new(black_box(&slot)).target(&job).evaluate(&expr))
        });
    }
}

criterion_group!(benches, bench_parsing, bench_reading, bench_evaluation);
criterion_main!(benches);
