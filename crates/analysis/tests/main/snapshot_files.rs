//! Reads snapshot files that are large enough for several threads.

use std::fs;

use kuntur_analysis::Snapshot;

const JOB_COUNT: i64 = 2500;

fn read_large_snapshot(line_break: &str, last_line: &str) -> anyhow::Result<Snapshot> {
    let directory = tempfile::tempdir()?;
    let padding = "x".repeat(16_000);
    let format_job = |proc| format!("ProcId = {proc}{line_break}Args = \"{padding}\"{line_break}{line_break}");
    fs::write(directory.path().join("jobs.ads"), (0..JOB_COUNT).map(format_job).collect::<String>() + last_line)?;
    fs::write(directory.path().join("slots.ads"), "")?;
    Snapshot::read(directory.path())
}

#[test]
fn a_large_file_gives_every_ad_once_and_in_order() {
    for line_break in ["\n", "\r\n"] {
        let jobs = read_large_snapshot(line_break, "").unwrap().jobs;
        let actual: Vec<_> = jobs.iter().map(|job| (job.int("ProcId"), job.len())).collect();
        assert_eq!(actual, Vec::from_iter((0..JOB_COUNT).map(|proc| (Some(proc), 2))));
    }
}

#[test]
fn an_error_in_a_large_file_has_its_line_number() {
    let error = read_large_snapshot("\n", "ProcId = *").err().unwrap();
    assert!(format!("{error:#}").contains(&format!("line {}, column 10", 3 * JOB_COUNT + 1)), "{error:#}");
}
