//! `userprio`'s edits and listings, `qusers`, `import`, and the negotiator's constraints.

use nix::sys::signal::Signal;

use crate::harness::{AWAIT_GO, TestDirectory, assert_contains};

/// A group and two users, as `condor_userprio -long` prints them: one ad, sorted by attribute.
const ACCOUNTS: &str = r#"AccumulatedUsage2 = 1800.0
BeginUsageTime2 = 1700000000
Ceiling2 = 7
Ceiling3 = -1
Floor2 = 1
IsAccountingGroup1 = true
LastUsageTime2 = 1700000001
Name1 = "lab"
Name2 = "lab.ana@old.example"
Name3 = "ben@old.example"
NumSubmittors = 3
Priority2 = 400.0
Priority3 = 499.999
PriorityFactor1 = 0.0
PriorityFactor2 = 10.0
PriorityFactor3 = 1000.0
WeightedAccumulatedUsage2 = 7200.0
WeightedAccumulatedUsage3 = 3600.0
"#;

fn format_history_job(cluster: u32, completion_date: u32) -> String {
    format!(
        "ClusterId = {cluster}\nProcId = 0\nOwner = \"ana\"\nUser = \"ana@old.example\"\nJobStatus = 4\nQDate = 5\n\
         CompletionDate = {completion_date}\n*** ClusterId = {cluster}\n"
    )
}

#[test]
fn accounts_are_imported_whole_or_not_at_all() {
    let directory = TestDirectory::new();
    directory.configure("GROUP_NAMES = lab, lab.sub\nGROUP_QUOTA_lab = 2\nPRIORITY_HALFLIFE = 1e9");
    let pool = directory.start_pool();
    let invalid_dumps = [
        (ACCOUNTS.replace("PriorityFactor3 = 1000.0", "PriorityFactor3 = 0.5"), "ben@pool: a priority factor must be"),
        (ACCOUNTS.replace("3600.0", "\"many\""), r#"account "ben@old.example": WeightedAccumulatedUsage must be"#),
        (ACCOUNTS.replace("ben@old", "ben@other"), r#"both "old.example" and "other.example"; give -domain"#),
        (ACCOUNTS.replace("ben@old.example", "lab.ana@pool"), r#"would both become "lab.ana@pool""#),
        (ACCOUNTS.replace("WeightedAccumulatedUsage3 = 3600.0\n", ""), "WeightedAccumulatedUsage is missing"),
        (ACCOUNTS.replace("600.0\n", ""), "dump is truncated"),
        (String::new(), "dump has no accounts"),
    ];
    for (text, expected) in invalid_dumps {
        directory.write("dump", &text);
        assert_contains(&directory.run_expecting_failure("kuntur import accounts dump"), expected);
        assert_eq!(directory.run_ok("kuntur userprio -allusers -af Name"), "");
    }
    directory.write("dump", ACCOUNTS);
    assert_eq!(directory.run_ok("kuntur import accounts dump"), "Imported 2 accounts\n");
    assert_contains(&directory.run_expecting_failure("kuntur import accounts dump"), "-replace overwrites it");
    directory.run_ok("kuntur import accounts dump -replace -domain old.example");

    pool.stop(Signal::SIGKILL);
    directory.configure("DEFAULT_PRIO_FACTOR = 2000");
    let _pool = directory.start_pool();
    let attributes = "Name 'round(Priority)' Floor Ceiling WeightedAccumulatedUsage AccumulatedUsage BeginUsageTime";
    assert_eq!(
        directory.run_ok(&format!("kuntur userprio -allusers -af {attributes}")),
        "lab.ana@pool 400 1.0 7.0 7200.0 1800.0 1700000000\nben@pool 1000 0.0 undefined 3600.0 0.0 undefined\n"
    );
}

#[test]
fn accounts_are_listed_reset_and_deleted() {
    let directory = TestDirectory::new();
    directory.configure("GROUP_NAMES = lab, lab.sub\nGROUP_QUOTA_lab = 2");
    let pool = directory.start_pool();
    for edit in ["-setaccum lab.ana 3600", "-setaccum lab.sub.ben 7200", "-setfactor typo 5", "-setlast lab.ana 86400"]
    {
        directory.run_ok(&format!("condor_userprio {edit}"));
    }
    let listings = [
        (
            "-allusers -grouprollup",
            "lab 10800.0\nlab.ana@pool 3600.0\nlab.sub 7200.0\nlab.sub.ben@pool 7200.0\ntypo@pool 0.0\n",
        ),
        ("-grouporder ana", "lab 10800.0\nlab.sub 7200.0\nlab.ana@pool 3600.0\n"),
        ("-flat -most typo@pool ben", "typo@pool 0.0\nlab.sub.ben@pool 7200.0\n"),
        ("-activefrom 1 1 1970", "lab.ana@pool 3600.0\n"),
    ];
    for (flags, expected) in listings {
        assert_eq!(
            directory.run_ok(&format!("TZ=UTC condor_userprio {flags} -af Name WeightedAccumulatedUsage")),
            expected
        );
    }
    let usage = directory.run_ok("TZ=UTC condor_userprio -usage -priority ana | tail -1 | tr -s ' '");
    assert_eq!(usage, "lab.ana@pool 500.00 0.50 1000.00 0.0 1.00 - 1970-01-02 00:00\n");
    assert_contains(&directory.run_ok("kuntur userprio -hierarchical ben | tr -s ' '"), "\nlab.sub - - 2.00 ");
    assert_eq!(directory.run_ok("condor_status -subsystem accounting -af IsAccountingGroup | grep -c true"), "2\n");

    directory.run_ok("condor_userprio -delete typo && condor_userprio -resetall");
    assert_contains(&directory.run_expecting_failure("condor_userprio -delete typo"), "typo@pool has no account");
    pool.stop(Signal::SIGKILL);
    let _pool = directory.start_pool();
    assert_eq!(
        directory.run_ok("condor_userprio -allusers -af Name WeightedAccumulatedUsage"),
        "lab.ana@pool 0.0\nlab.sub.ben@pool 0.0\n"
    );
}

#[test]
fn imported_history_precedes_the_pools_own() {
    let directory = TestDirectory::new();
    directory.configure("MAX_HISTORY_JOBS = 5");
    directory.write_submit_file("true", "+Native = true\nqueue");
    directory.write("old", &[format_history_job(1, 100), format_history_job(40, 300)].concat());
    directory.write("new", &[format_history_job(40, 300), format_history_job(7, 200)].concat());
    let import = "KUNTUR_CONFIG=pool.conf kuntur import history";
    let pool = directory.start_pool();
    directory.run_ok("kuntur run job.sub");
    assert_contains(&directory.run_expecting_failure(&format!("{import} old")), "only while the schedd is stopped");
    pool.stop(Signal::SIGTERM);

    let valid_job = format_history_job(99, 400);
    let invalid_files = [
        (format!("{valid_job}ClusterId = 98\nProcId = 0\nOwner = \"ana\"\nJobStatus = 4\n"), "bad is truncated"),
        (format!("{valid_job}ClusterId = 98\nProcId = 0\n***\n"), "bad: ad 2: job 98.0 has no Owner"),
        (format!("{valid_job}ClusterId = = 98\n***\n"), "line 9"),
        (valid_job.replace("JobStatus = 4", "JobStatus = 2"), "job 99.0 has not ended"),
        ((96..99).map(|cluster| format_history_job(cluster, 400)).collect(), "must be at least 6"),
    ];
    for (text, expected) in invalid_files {
        directory.write("bad", &text);
        assert_contains(&directory.run_expecting_failure(&format!("{import} old bad")), expected);
    }
    assert_eq!(directory.run_ok(&format!("{import} old")), "Imported 2 jobs, and skipped 0 that the history has\n");
    assert_eq!(directory.run_ok(&format!("{import} new")), "Imported 1 job, and skipped 1 that the history has\n");

    let _pool = directory.start_pool();
    directory.run_ok("kuntur run job.sub");
    assert_eq!(
        directory.run_ok("kuntur history -af ClusterId 'Native ?: User'"),
        "41 true\n1 true\n40 ana@pool\n7 ana@pool\n1 ana@pool\n"
    );
    directory.run_ok("kuntur run job.sub");
    assert_eq!(directory.run_ok("kuntur history 1 7 -af ClusterId Native"), "1 true\n7 undefined\n");
}

#[test]
fn a_disabled_user_starts_no_job_under_any_account() {
    let directory = TestDirectory::new();
    let pool = directory.start_pool();
    for lines in ["queue", "accounting_group = lab\nqueue", "universe = local\nqueue"] {
        directory.write_submit_file("true", lines);
        directory.run_ok("kuntur submit job.sub hold=true");
    }
    directory.run_ok("condor_qusers -disable $(id -un)@pool -reason 'on leave' && kuntur release -all");
    pool.stop(Signal::SIGKILL);
    let _pool = directory.start_pool();
    assert_contains(&directory.run_expecting_failure("kuntur submit job.sub"), "may not submit jobs: on leave");
    assert_eq!(directory.run_ok("kuntur q -af WaitingCode"), "user-disabled\n".repeat(3));
    assert_contains(&directory.run_ok("kuntur why 2.0"), "waits: an administrator has disabled its owner: on leave.");
    assert_contains(&directory.run_ok("kuntur qusers | tr -s ' '"), " no 0 3 0 on leave\n");
    directory.run_ok("condor_qusers -enable -global $(id -un)");
    directory.wait_until("kuntur history -af JobStatus", "4\n4\n4\n");
}

#[test]
fn the_negotiators_constraints_exclude_slots_and_submitters() {
    let directory = TestDirectory::new();
    directory.configure("STARTD_NAME = node\nNEGOTIATOR_SLOT_CONSTRAINT = TotalCpus > 2");
    directory.configure(r#"NEGOTIATOR_SUBMITTER_CONSTRAINT = !regexp("^lab", Name)"#);
    let _pool = directory.start_pool();
    directory.write_submit_file(AWAIT_GO, "queue\naccounting_group = lab\nqueue");
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("kuntur q -af WaitingCode", "no-machines\nexcluded\n");
    assert_contains(&directory.run_ok("kuntur why 1.0 | head -1"), "NEGOTIATOR_SLOT_CONSTRAINT excludes 1 of its 1 ");
    assert_contains(&directory.run_ok("kuntur why 1.1 | head -1"), "NEGOTIATOR_SUBMITTER_CONSTRAINT excludes");
    assert_contains(&directory.run_ok("kuntur why node | head -1"), "NEGOTIATOR_SLOT_CONSTRAINT excludes it");

    directory.configure("NEGOTIATOR_SLOT_CONSTRAINT = TotalCpus == 2");
    directory.run_ok("kuntur reconfig");
    directory.wait_until("kuntur q -af JobStatus WaitingCode", "2 undefined\n1 excluded\n");
    directory.configure("NEGOTIATOR_SUBMITTER_CONSTRAINT = IdleJobs > 0");
    assert_contains(&directory.run_expecting_failure("kuntur reconfig"), "not IdleJobs");
    directory.configure("NEGOTIATOR_SUBMITTER_CONSTRAINT =");
    directory.run_ok("kuntur reconfig");
    directory.wait_until("kuntur q -af JobStatus", "2\n2\n");
    directory.wait_until("condor_status -negotiator -af NumMatches LastNegotiationCycleTotalSlots0", "2 3\n");
    assert_contains(&directory.run_ok("condor_status -negotiator"), "LastCycleEnd");
    directory.write("go", "");
}
