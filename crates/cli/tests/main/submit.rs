//! `kuntur submit`.

use crate::harness::{TestDirectory, UNMATCHABLE, assert_contains};

const TWO_CLUSTERS: &str = "hold = true\n+Mine = $(Cluster)\nqueue 2\nexecutable = /bin/true\nqueue";

#[test]
fn each_cluster_of_a_file_gets_its_number_from_the_schedd() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("", &format!("{TWO_CLUSTERS}\nexecutable = absent\nqueue"));
    assert_contains(&directory.run_expecting_failure("kuntur submit job.sub"), "job.sub:10: executable: ");
    directory.write_submit_file("", TWO_CLUSTERS);
    let expected = "Submitting job(s)...\n2 job(s) submitted to cluster 1.\n1 job(s) submitted to cluster 2.\n";
    assert_eq!(directory.run_ok("condor_submit < job.sub"), expected);
    assert_eq!(directory.run_ok("condor_submit -terse -file job.sub"), "3.0 - 3.1\n4.0 - 4.0\n");
    assert_eq!(directory.run_ok("kuntur q -af:j Mine"), "1.0 1\n1.1 1\n2.0 2\n3.0 3\n3.1 3\n4.0 4\n");
}

#[test]
fn warnings_follow_what_clients_parse() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("", &format!("notification = always\n{UNMATCHABLE}\nrequest_memory = 2G\nqueue"));
    let expected = "1.0 - 1.0\n\
        warning: job.sub:5: notification: this has no effect: Kuntur sends no mail\n\
        warning: no machine currently in the pool can run job 1.0: none meets TARGET.Nowhere is true; \
        none meets TARGET.Memory >= RequestMemory (the job requests 2048, and the largest slot has 1024)\n";
    assert_eq!(directory.run_ok("condor_submit --terse job.sub 2>&1").replace("=?=", "is"), expected);
    assert_eq!(directory.run_ok("condor_submit --terse job.sub"), "2.0 - 2.0\n");
}

#[test]
fn a_dry_run_writes_only_to_its_output_argument() {
    let directory = TestDirectory::new();
    directory.write_submit_file("", "input = later\nqueue 2");
    let file = directory.read("job.sub");
    let ads = directory.run_ok("kuntur submit -disable --dry-run job.sub | grep ^ProcId");
    assert_eq!(ads, "ProcId = 0\nProcId = 1\n");
    assert_eq!(directory.run_ok("condor_submit -disable -dry-run - job.sub | grep ^ProcId"), ads);
    assert_eq!(directory.run_ok("condor_submit -disable job.sub -dry-run a && grep ^ProcId a"), ads);
    assert_contains(
        &directory.run_expecting_failure("condor_submit -dry-run job.sub"),
        "stdin: there is no queue statement",
    );
    assert_contains(&directory.run_expecting_failure("condor_submit job.sub -dry-run"), "-dry-run needs a file");
    assert_eq!(directory.read("job.sub"), file);
}

#[test]
fn submit_requirements_warn_reject_a_whole_file_and_survive_an_invalid_reconfig() {
    let directory = TestDirectory::new();
    directory.configure(
        r#"SUBMIT_REQUIREMENT_NAMES = Small, Calm
        SUBMIT_REQUIREMENT_Small = RequestMemory <= 512
        SUBMIT_REQUIREMENT_Small_REASON = "too large"
        SUBMIT_REQUIREMENT_Calm = JobPrio < 5
        SUBMIT_REQUIREMENT_Calm_REASON = "no hurry"
        SUBMIT_REQUIREMENT_Calm_IS_WARNING = true
        JOB_TRANSFORM_NAMES = Size
        JOB_TRANSFORM_Size = SET Size $INT(MY.RequestMemory)
        PRIORITY_CLASS_NAMES = Urgent
        PRIORITY_CLASS_Urgent_VALUE = 7"#,
    );
    let _pool = directory.start_pool();
    assert_eq!(directory.run_ok("kuntur config_val JOB_TRANSFORM_Size"), "SET Size $INT(MY.RequestMemory)\n");
    directory.write_submit_file("", &format!("{TWO_CLUSTERS}\nrequest_memory = 1G\nqueue"));
    assert_contains(
        &directory.run_expecting_failure("kuntur submit job.sub"),
        "job 2.1: too large (SUBMIT_REQUIREMENT_Small)",
    );
    directory.write_submit_file("", "hold = true\nqueue");
    assert_contains(
        &directory.run_expecting_failure("kuntur submit priority_class=top job.sub"),
        "there is no class `top`; the pool has Urgent",
    );
    directory.run_ok("kuntur submit priority_class=urgent never_preempts=true job.sub");
    assert_contains(&directory.run_ok("kuntur prio -p 9 1 2>&1"), "warning: no hurry");

    directory.configure("SUBMIT_REQUIREMENT_Small = true\nJOB_TRANSFORM_NAMES = Bad\nJOB_TRANSFORM_Bad = SET Owner 1");
    assert_contains(&directory.run_expecting_failure("kuntur reconfig"), "only the schedd sets Owner");
    assert_contains(&directory.run_expecting_failure("kuntur qedit 1 RequestMemory 1024"), "too large");
    let output = directory.run_ok("kuntur q -af:j Size JobPrio PriorityClass PriorityClassValue NeverPreempts");
    assert_eq!(output, "1.0 128 9 Urgent 7 true\n");
}
