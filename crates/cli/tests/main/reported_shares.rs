//! `ShareLimitedBy`, in each place that shows a submitter's fair share.

use crate::dashboard::Dashboard;
use crate::harness::{AWAIT_GO, Process, TestDirectory, assert_contains, find_free_port};
use crate::monitoring::CURL;

/// Ben's jobs run on both cores of a machine that ranks them above Ana's idle job.
fn start_outranked_user(directory: &TestDirectory) -> Process {
    directory.configure("NUM_CPUS = 2\nRANK = TARGET.AcctGroupUser == \"ben\"");
    let pool = directory.start_pool();
    directory.write_submit_file(AWAIT_GO, "accounting_group_user = ben\nqueue 2\naccounting_group_user = ana\nqueue");
    directory.run_ok("kuntur submit job.sub");
    directory
        .wait_until("kuntur userprio -af Name ShareLimitedBy | sort", "ana@pool machine-rank\nben@pool undefined\n");
    pool
}

#[test]
fn userprio_and_why_name_the_cause() {
    let directory = TestDirectory::new();
    let _pool = start_outranked_user(&directory);
    let table = directory.run_ok("kuntur userprio | awk 'NR <= 3 { print $1, $NF }' | LC_ALL=C sort");
    assert_eq!(table, "USER LIMITED_BY\nana@pool machine-rank\nben@pool -\n");
    assert_contains(
        &directory.run_ok("kuntur why 1.2 | xargs -d '\\n' | tr -s ' '"),
        "run jobs with a higher Machine Rank",
    );
    assert_contains(
        &directory.run_expecting_failure("kuntur userprio -setfactor ana 1e308"),
        "from 1 to 1e12, not 1e308",
    );
}

#[test]
#[ignore = "needs curl"]
fn the_metrics_and_the_dashboard_name_the_cause() {
    let directory = TestDirectory::new();
    let port = find_free_port();
    directory.configure(&format!("NEGOTIATOR_PORT = {port}"));
    let _pool = start_outranked_user(&directory);
    let metrics = directory.run_ok(&format!("kuntur pass > kuntur.token && {CURL} http://127.0.0.1:{port}/metrics"));
    assert_contains(&metrics, r#"kuntur_submitter_share_limited{submitter="ana@pool",cause="machine-rank"} 1"#);
    let dashboard = Dashboard::start(&directory, "");
    assert_contains(&dashboard.get("users?changed=yes"), "limited by machine-rank");
    assert_contains(&dashboard.get("user?name=ana@pool"), "run jobs with a higher Machine Rank");
}
