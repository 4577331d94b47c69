//! Authorization and auditing of rebalancing.

use super::fixture::SharedPoolFixture;
use crate::harness::assert_contains;

#[test]
#[ignore = "needs root"]
fn rebalancing_needs_the_admin_role_and_automatic_moves_are_audited() {
    let pool = SharedPoolFixture::new();
    pool.configure("REBALANCE_STRATEGIES = lifetime\nREBALANCE_LIFETIME = 0");
    let _manager = pool.start_manager();
    let _slow = pool.start_worker("w1", "");
    pool.write_submit_file("await go", "rank = TARGET.Machine == \"w2\"\nlog = log\nqueue");
    pool.run_ok("as ana kuntur submit ../job.sub");
    pool.wait_until("kuntur q -allusers -af NumJobStarts", "1\n");
    let _fast = pool.start_worker("w2", "");

    pool.wait_until("as ben kuntur rebalance -dry-run | grep -c 'moves from slot1_1@w1 to slot1@w2'", "1\n");
    assert_contains(&pool.run_ok("as ben kuntur snapshot saved"), "3 slot(s), 1 job(s)");
    assert_contains(&pool.run_ok("as ben kuntur doctor"), "jobs: 1 running");
    assert_contains(&pool.run_expecting_failure("as ben kuntur rebalance"), "needs the admin role");

    pool.configure("REBALANCE_INTERVAL = 1");
    pool.run_ok("kuntur reconfig");
    pool.wait_until("kuntur q -allusers -af NumJobStarts RemoteHost", "2 slot1_1@w2\n");
    pool.wait_until("grep '\"error\":null' pool/audit.log | grep -c 'moved by the lifetime strategy'", "1\n");
    pool.run_ok("touch go; as ana kuntur wait -wait 60 log");
}
