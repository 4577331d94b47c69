//! Compares evaluation with HTCondor's results for the cases in `tests/suites`.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use kuntur_classad::{Context, Expr, Value};

use crate::{evaluate, parse_ad, parse_expr};

const CASE_COUNT: usize = 3670;

#[test]
fn every_case_has_htcondors_answer() {
    // The expected results assume UTC, and `TZ` can be set safely only for a new process.
    if env::var("TZ").as_deref() != Ok("UTC") {
        let mut this_test = Command::new(env::current_exe().unwrap());
        let run = this_test.args(["--exact", "conformance::every_case_has_htcondors_answer"]).env("TZ", "UTC");
        let report = String::from_utf8(run.output().unwrap().stdout).unwrap();
        return assert!(report.contains("ok. 1 passed"), "{report}");
    }
    let suites = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suites")).unwrap();
    let suites = suites.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    let results: Vec<_> = suites.flat_map(|suite| run_suite(&suite)).collect();
    let failures: Vec<_> = results.iter().filter_map(|result| result.clone().err()).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert_eq!(results.len(), CASE_COUNT);
}

fn run_suite(suite: &Path) -> Vec<Result<(), String>> {
    let read = |file| fs::read_to_string(suite.join(file)).ok();
    let my = parse_ad(&read("my.ad").unwrap_or_default());
    let target = read("target.ad").map(|text| parse_ad(&text));
    let context = target.iter().fold(Context::new(&my), Context::target);
    read("cases.tsv").unwrap().lines().map(|case| run_case(context, case)).collect()
}

fn run_case(context: Context<'_>, case: &str) -> Result<(), String> {
    let (text, expected) = case.split_once('\t').unwrap();
    let parsed = match Expr::parse(text) {
        Ok(parsed) => parsed,
        Err(_) if expected == "syntax error" => return Ok(()),
        Err(error) => return Err(format!("{case}: {error}")),
    };
    let actual = context.evaluate(&parsed);
    if expected == "syntax error" || !is_approximately_equal(&actual, &evaluate(expected)) {
        return Err(format!("{case}, but got {actual}"));
    }
    if evaluate(&actual.to_string()) != actual || parse_expr(&parsed.to_string()) != parsed {
        return Err(format!("{case}: {parsed} or {actual} does not read back"));
    }
    Ok(())
}

fn is_approximately_equal(left: &Value, right: &Value) -> bool {
    match (left, right) {
        _ if left == right => true,
        (Value::Real(a), Value::Real(b)) | (Value::RelTime(a), Value::RelTime(b)) => {
            (a - b).is_finite() && (a - b).abs() <= 1e-12 * a.abs().max(b.abs())
        }
        (Value::List(a), Value::List(b)) => {
            a.len() == b.len() && a.iter().zip(b.iter()).all(|(a, b)| is_approximately_equal(a, b))
        }
        _ => false,
    }
}
