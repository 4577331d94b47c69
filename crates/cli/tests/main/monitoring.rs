//! The metrics and health endpoints, queried as `docs/admins/monitoring.md` describes.

use crate::harness::{AWAIT_GO, TestDirectory, UNMATCHABLE, assert_contains, find_free_port, wait_until};

/// A command that gets a URL with the token in `kuntur.token`.
pub const CURL: &str = "sed 's/^/Authorization: Bearer /' kuntur.token | curl -sS --noproxy '*' --fail-with-body -H @-";

fn wait_for_metrics(directory: &TestDirectory, port: u16, lines: &[&str]) {
    let find_missing = || {
        let page = directory.run_ok(&format!("{CURL} http://127.0.0.1:{port}/metrics"));
        lines.iter().find(|line| !page.lines().any(|actual| actual == **line)).map(|line| format!("{line} in {page}"))
    };
    wait_until(find_missing, None);
}

#[test]
#[ignore = "needs curl"]
fn metrics_track_the_pool() {
    let directory = TestDirectory::new();
    let negotiator = find_free_port();
    let schedd = find_free_port();
    assert_contains(&directory.run_expecting_failure("kuntur pass"), "start one with `kuntur pool`");
    directory.configure(&format!("NEGOTIATOR_PORT = {negotiator}\nSCHEDD_PORT = {schedd}\nNUM_CPUS = 1"));
    directory.configure("RANK = TARGET.Favoured =?= true\nGROUP_NAMES = lab\nGROUP_QUOTA_lab = 1\nSEAT_LIMIT = 3");
    let _pool = directory.start_pool();
    directory.run_ok("kuntur pass > kuntur.token");
    assert_contains(&directory.run_expecting_failure("kuntur pass -schedd other"), "is for a shared pool");
    for port in [negotiator, schedd] {
        assert_eq!(directory.run_ok(&format!("{CURL} http://127.0.0.1:{port}/health")), "ok\n");
    }

    let account = "accounting_group = lab\naccounting_group_user = ana\nconcurrency_limits = seat:2";
    directory.write_submit_file(AWAIT_GO, &format!("{account}\nqueue\n{UNMATCHABLE}\nqueue 3"));
    directory.run_ok(r#"kuntur submit job.sub && kuntur hold 1.3 && kuntur userprio -setfactor 'a"b\c' 7"#);
    wait_until(|| directory.count_live_jobs(), 1);
    let owner = directory.run_ok("id -un");
    let jobs = |status, count| format!(r#"kuntur_jobs{{owner="{}",status="{status}"}} {count}"#, owner.trim());
    wait_for_metrics(&directory, schedd, &[&jobs("running", 1), &jobs("idle", 2), &jobs("held", 1)]);
    let busy = [
        r#"kuntur_cores{state="Claimed"} 1"#,
        r#"kuntur_cores{state="Unclaimed"} 0"#,
        r#"kuntur_memory_bytes{state="Claimed"} 134217728"#,
        r#"kuntur_submitter_usage{submitter="lab.ana@pool"} 1"#,
        r#"kuntur_submitter_due_share{submitter="lab.ana@pool"} 1"#,
        r#"kuntur_submitter_priority_factor{submitter="a\"b\\c@pool"} 7"#,
        r#"kuntur_group_idle_jobs{group="lab"} 2"#,
        r#"kuntur_limit_usage{limit="seat"} 2"#,
        r#"kuntur_limit_size{limit="seat"} 3"#,
        "kuntur_machines 1",
        "kuntur_matches_total 1",
    ];
    wait_for_metrics(&directory, negotiator, &busy);

    directory.write("favoured.sub", "executable = /bin/false\nrequest_disk = 1M\n+Favoured = true\nqueue");
    directory.run_ok("kuntur submit favoured.sub");
    directory.wait_until("kuntur q 1.0 -af NumJobStarts", "2\n");
    directory.run_ok("touch go && kuntur rm 1.1 1.2 1.3");
    let ended = ["evicted", "failed", "succeeded"]
        .map(|outcome| format!(r#"kuntur_runs_ended_total{{outcome="{outcome}"}} 1"#));
    wait_for_metrics(&directory, schedd, &ended.each_ref().map(String::as_str));
    wait_for_metrics(
        &directory,
        schedd,
        &[&jobs("running", 0), &jobs("idle", 0), &jobs("completed", 0), &jobs("removed", 0)],
    );
    wait_for_metrics(&directory, negotiator, &[r#"kuntur_preemptions_total{ground="machine_rank"} 1"#]);

    let pages =
        directory.run_ok(&format!("{CURL} http://127.0.0.1:{negotiator}/metrics http://127.0.0.1:{schedd}/metrics"));
    assert!(!pages.contains("kuntur_cycle_duration_seconds_count 0\n"), "{pages}");
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/admins/monitoring.md")).unwrap();
    for name in pages.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert_contains(&manual, &format!("`{name}`"));
    }
}
