//! Name collisions, and outputs that cannot be staged.

use std::sync::Barrier;

use kuntur_model::{JobId, PARALLEL_UNIVERSE, to_node_ad};
use kuntur_sandbox::{CommitReport, OutputSelection, OutputStaging};

use crate::{Fixture, UPLOAD, describe_error, run_shell};

/// Delivers `result` from one job or member, and returns the names of the files that were renamed.
fn deliver_result(fixture: &Fixture, id: &str, node: Option<u32>, text: &str) -> String {
    let job = node.map_or_else(|| fixture.job.clone(), |node| to_node_ad(&fixture.job, node));
    let staging = OutputStaging::new(id.parse::<JobId>().unwrap(), &job, &fixture.path("spool"));
    let mut report = CommitReport::default();
    staging
        .stage(UPLOAD, &mut &*fixture.run_job(&format!("echo {text} > result"), OutputSelection::Results).0)
        .unwrap();
    staging.move_staged_files(UPLOAD, true, &mut report).unwrap();
    report.renamed_paths.iter().map(|path| path.file_name().unwrap().to_string_lossy()).collect()
}

#[test]
fn outputs_are_not_staged_through_a_link_that_has_the_staging_directorys_name() {
    let fixture = Fixture::new("rm ../other/secret", "");
    let archive = fixture.run_job("echo secret > result", OutputSelection::Results).0;
    let stage = || fixture.create_staging().stage(UPLOAD, &mut &*archive).map_err(describe_error);
    stage().unwrap();
    run_shell(&fixture.path("home"), r#"name=$(ls -A); rm -r "$name"; ln -s ../other "$name""#);
    assert!(stage().unwrap_err().contains("is not a private directory"));
    assert_eq!(fixture.list_files("other"), "");
}

#[test]
fn jobs_of_one_cluster_replace_only_their_own_outputs() {
    let fixture = Fixture::new("echo stale > result", "TotalSubmitProcs = 2");
    for text in ["first", "retry"] {
        assert_eq!(deliver_result(&fixture, "1.1", None, &format!("1 {text}")), "");
        assert_eq!(deliver_result(&fixture, "1.0", None, &format!("0 {text}")), "result.job-1.0");
        assert_eq!(fixture.list_files("home"), format!("result: 1 {text}, result.job-1.0: 0 {text}"));
    }
    assert_eq!(deliver_result(&fixture, "2.0", None, "next"), "");
    assert_eq!(fixture.list_files("home"), "result: next, result.job-1.0: 0 retry");
}

#[test]
fn node_0_keeps_the_plain_name_in_any_order() {
    for nodes in [[0, 1, 2], [2, 0, 1], [1, 2, 0]] {
        let fixture = Fixture::new("", &format!("JobUniverse = {PARALLEL_UNIVERSE}"));
        for _restart in 0..2 {
            let mut renamed = nodes.map(|node| deliver_result(&fixture, "1.0", Some(node), &node.to_string()));
            renamed.sort();
            assert_eq!(renamed, ["", "result.job-1.0.node-1", "result.job-1.0.node-2"]);
            assert_eq!(fixture.list_files("home"), "result: 0, result.job-1.0.node-1: 1, result.job-1.0.node-2: 2");
        }
    }
}

#[test]
fn a_gang_and_a_job_of_the_same_cluster_keep_each_others_outputs() {
    let fixture = Fixture::new("", &format!("JobUniverse = {PARALLEL_UNIVERSE}"));
    assert_eq!(deliver_result(&fixture, "1.1", None, "job"), "");
    assert_eq!(deliver_result(&fixture, "1.0", Some(1), "1"), "result.job-1.0.node-1");
    assert_eq!(deliver_result(&fixture, "1.0", Some(0), "0"), "result.job-1.0.node-0");
    assert_eq!(fixture.list_files("home"), "result: job, result.job-1.0.node-0: 0, result.job-1.0.node-1: 1");
}

#[test]
fn a_name_that_is_too_long_for_the_suffix_is_shortened() {
    let fixture = Fixture::new("", "TotalSubmitProcs = 2");
    let prefix = "é".repeat(127);
    for proc in [0, 1] {
        let staging = OutputStaging::new(JobId { cluster: 1, proc }, &fixture.job, &fixture.path("spool"));
        let script = format!("echo a{proc} > {prefix}a; echo b{proc} > {prefix}b");
        staging.stage(UPLOAD, &mut &*fixture.run_job(&script, OutputSelection::Results).0).unwrap();
        staging.move_staged_files(UPLOAD, true, &mut Default::default()).unwrap();
    }
    assert_eq!(run_shell(&fixture.path("home"), "cat *[ab]; sort *é~*.job-1.1"), "a0\nb0\na1\nb1\n");
}

#[test]
fn concurrent_deliveries_merge_a_directory_that_does_not_exist_yet() {
    const JOB_COUNT: usize = 4;
    let fixture = Fixture::new("", r#"TransferOutput = "./""#);
    let barrier = Barrier::new(JOB_COUNT);
    // Each of the 100 directories is one chance for two renames to race.
    let stage_outputs = |cluster| {
        let script = format!("mkdir $(seq 100); for name in *; do : > $name/{cluster}; done");
        let staging = OutputStaging::new(JobId { cluster, proc: 0 }, &fixture.job, &fixture.path("spool"));
        staging.stage(UPLOAD, &mut &*fixture.run_job(&script, OutputSelection::Results).0).unwrap();
        staging
    };
    let stagings: Vec<_> = (1..=JOB_COUNT as u32).map(stage_outputs).collect();
    std::thread::scope(|scope| {
        for staging in &stagings {
            scope.spawn(|| {
                barrier.wait();
                staging.move_staged_files(UPLOAD, true, &mut Default::default()).unwrap();
            });
        }
    });
    assert_eq!(run_shell(&fixture.path("home"), "ls */* | wc -l").trim(), (100 * JOB_COUNT).to_string());
}

#[test]
fn a_saved_file_replaces_the_url_input_of_the_same_name() {
    let fixture = Fixture::new("", "");
    fixture.run_and_commit("put database", OutputSelection::Checkpoint);
    let sandbox = fixture.receive_inputs().unwrap();
    assert!(sandbox.create_url_file("http://127.0.0.1/database?version=1").unwrap().is_none());
    assert!(sandbox.create_url_file("http://127.0.0.1/other").unwrap().is_some());
    assert!(sandbox.create_url_file("http://127.0.0.1/").is_err());
    assert_eq!(fixture.list_files("scratch"), "database: database, other:");
}

#[test]
fn an_output_that_cannot_be_staged_is_reported_and_the_others_are_delivered() {
    let attributes = r#"Out = "o"; TransferOutput = "a, b, c, d"; TransferOutputRemaps = "b = file/b; c = pipe""#;
    let fixture = Fixture::new("put file; mkfifo pipe", attributes);
    let (archive, _) = fixture.run_job("put a c d _condor_stdout; seq 100000 > b", OutputSelection::Results);
    let error = describe_error(fixture.create_staging().stage(UPLOAD, &mut &*archive).unwrap_err());
    assert!(error.contains("cannot write in the directory") && error.contains("home/file"), "{error}");
    fixture.create_staging().move_staged_files(UPLOAD, true, &mut Default::default()).unwrap();
    assert_eq!(fixture.list_files("home"), "a: a, d: d, file: file, o: _condor_stdout");
}

#[test]
fn a_deleted_initialdir_is_reported_and_not_recreated() {
    for attributes in ["", r#"TransferOutputRemaps = "a = results/a""#] {
        let fixture = Fixture::new("", attributes);
        let error = fixture.run_and_commit("put a; rmdir ../home", OutputSelection::Results);
        for error in [error, fixture.receive_inputs().err().unwrap_or_default()] {
            assert!(error.contains("cannot use the initialdir"), "{error}");
        }
        assert_eq!(run_shell(&fixture.path(""), "ls"), "other\nscratch\nspool\n");
    }
}
