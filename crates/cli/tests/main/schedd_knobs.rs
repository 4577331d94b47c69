//! The schedd's knobs that involve its files or the other daemons.

use crate::harness::{AWAIT_GO, TestDirectory, assert_contains};

#[test]
fn reconfig_reloads_user_maps_unless_one_is_invalid() {
    let directory = TestDirectory::new();
    directory.write("groups.map", "* /./ physics,biology\n");
    directory.configure(
        "SCHEDD_CLASSAD_USER_MAP_NAMES = Groups\nCLASSAD_USER_MAPFILE_Groups = groups.map\n\
         STARTD_CLASSAD_USER_MAP_NAMES = Guests\nCLASSAD_USER_MAPDATA_Guests = * biology.x yes\n\
         START = userMap(\"Guests\", TARGET.AccountingGroup) =?= \"yes\"\nJOB_TRANSFORM_NAMES = Group\n\
         JOB_TRANSFORM_Group = SET AccountingGroup strcat(userMap(\"Groups\", Owner, \"chemistry\"), \".x\")",
    );
    let _pool = directory.start_pool();
    directory.write_submit_file("", "queue");
    directory.run_ok("kuntur submit job.sub");
    directory.write("groups.map", "* /./ biology\n");
    directory.run_ok("kuntur reconfig && kuntur submit job.sub");
    directory.write("groups.map", "* /./\n");
    assert_contains(&directory.run_expecting_failure("kuntur reconfig"), "groups.map, line 1: expected a method");
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("kuntur history -af AccountingGroup", "biology.x\nbiology.x\n");
    assert_eq!(directory.run_ok("kuntur q -af AccountingGroup"), "physics.x\n");
}

#[test]
fn max_jobs_running_is_explained_and_can_be_raised() {
    let directory = TestDirectory::new();
    directory.configure("MAX_JOBS_RUNNING = 1");
    let _pool = directory.start_pool();
    directory.write_submit_file(AWAIT_GO, "+PostJobPrio1 = $(Process)\nqueue 2");
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("kuntur q -af JobStatus WaitingCode", "1 schedd-limit\n2 undefined\n");
    assert_contains(&directory.run_ok("kuntur why 1.0"), "MAX_JOBS_RUNNING, which is 1");
    directory.configure("MAX_JOBS_RUNNING = 2");
    directory.run_ok("kuntur reconfig");
    directory.wait_until("kuntur status -schedd -af TotalRunningJobs MaxJobsRunning", "2 2\n");
    directory.write("go", "");
    directory.wait_until("kuntur history -af NumShadowStarts", "1\n1\n");
}

#[test]
fn all_jobs_are_recorded_in_the_event_log_and_the_history_directory() {
    let directory = TestDirectory::new();
    directory.configure("EVENT_LOG = log/events\nEVENT_LOG_MAX_SIZE = 1\nEVENT_LOG_MAX_ROTATIONS = 2");
    directory.configure("PER_JOB_HISTORY_DIR = ads\nMAX_CONCURRENT_UPLOADS = 1\nMAX_CONCURRENT_DOWNLOADS = 1");
    let _pool = directory.start_pool();
    directory.write_submit_file("", "hold = true\nqueue");
    for cluster in 1..=4 {
        directory.run_ok("kuntur submit job.sub");
        directory.wait_until("cut -c -9 pool/log/events", &format!("000 (00{cluster}.\n...\n"));
    }
    assert_eq!(
        directory.run_ok("cd pool/log; ls; head -qc 8 events.1 events.2"),
        "events\nevents.1\nevents.2\n000 (003000 (002"
    );

    let lines = "should_transfer_files = YES\ntransfer_input_files = job.sh\noutput = out.$(Process)\n\
        environment = SECRET=1\nlog = job.log\nlog_xml = true\nqueue 2";
    directory.write_submit_file("printenv PATH", lines);
    assert_contains(&directory.run_ok("kuntur submit job.sub && condor_wait -status job.log"), "5.1 completed\n");
    assert_contains(&directory.read("job.log"), "<a n=\"MyType\"><s>JobTerminatedEvent</s></a>");
    assert_contains(&directory.read("out.0"), "/usr/bin:");
    directory.wait_until("ls -A pool/ads", "history.5.0\nhistory.5.1\n");
    let ad = directory.read("pool/ads/history.5.1");
    assert_contains(&ad, "\nMachineAttrSlotWeight0 = 1\n");
    assert!(!ad.contains("SECRET"), "{ad}");
}

#[test]
fn an_empty_queue_statement_warns_and_uses_no_cluster_id() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("", "queue matching *.none");
    for command in ["submit", "run"] {
        assert_contains(&directory.run_ok(&format!("kuntur {command} job.sub 2>&1")), "job.sub:5: no job is queued");
    }
    directory.write_submit_file("", "queue");
    assert_eq!(directory.run_ok("kuntur submit -terse job.sub"), "1.0 - 1.0\n");
}
