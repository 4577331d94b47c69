//! A small run of the load generator, against the `kuntur` that `cargo test --workspace` builds beside it.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

#[test]
fn a_small_pool_goes_through_every_phase() {
    let load = Path::new(env!("CARGO_BIN_EXE_load"));
    let directory = tempfile::tempdir().unwrap();
    let sizes = "--machines 5 --cores 4 --jobs 200 --cluster-size 10 --users 4 --singles 2 --novelties 100";
    let mut command = Command::new(load);
    command.arg(load.with_file_name("kuntur")).args(sizes.split(' ')).env("TMPDIR", directory.path());
    let output = command.args(["--idle-seconds", "1", "--timeout-seconds", "200"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["fill"]["matches"], 20);
    for phase in ["queries", "with_slow_readers"] {
        let lines = |query: &str| report[phase][query]["lines"].as_u64().unwrap();
        assert_eq!(lines("history_one_cluster"), 1 + 10);
        // The other four machines have five slots each, and the spare has one.
        assert_eq!(lines("status") - lines("status_one_machine"), 4 * 5 + 1);
    }
    assert_eq!(report["churn"][9]["jobs"], 100);
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}
