//! The dashboard enforces its viewer's permissions.

use super::fixture::SharedPoolFixture;
use crate::dashboard::Dashboard;
use crate::harness::{ANA, BEN, UNMATCHABLE, assert_contains};

#[test]
#[ignore = "needs root"]
fn the_dashboard_enforces_the_viewers_permissions() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    let inputs = "should_transfer_files = YES\ntransfer_input_files = http://ana:hush@127.0.0.1:1/data?key=hush";
    pool.write_submit_file("", &format!("environment = KEY=hush\n{inputs}\n{UNMATCHABLE}\nqueue"));
    pool.run_ok("as ana kuntur submit ../job.sub");
    pool.add_host("laptop", "");
    pool.run_ok(&format!("on laptop kuntur {}", pool.invite(&format!("user {BEN}"))));
    let [owner, other, remote_user, admin] =
        ["as ana", "as ben", "on laptop", ""].map(|command_prefix| Dashboard::start(&pool, command_prefix));
    for (dashboard, is_visible) in [(&owner, true), (&other, false), (&remote_user, false), (&admin, true)] {
        let page = dashboard.get("job?id=1.0");
        assert_contains(&page, "Job 1.0 waits");
        assert_eq!(page.contains("hush"), is_visible, "{page}");
        assert_contains(&dashboard.get("queue"), ANA);
    }

    let page = format!("user?name={ANA}@site");
    let form = format!("submitter={ANA}@site&factor=4");
    assert_contains(&admin.post(&page, &form), "HTTP/1.1 303");
    assert_contains(&pool.read("pool/audit.log"), r#""Factor":4.0"#);
    assert_contains(&admin.get(&format!("{page}&changed=factor")), "The factor is now 4.");
    assert_contains(&owner.get(&page), "It is 4, and only an administrator can change it.");
    assert_contains(&owner.post(&page, &form.replace("=4", "=1")), "this needs the admin role");
    assert_eq!(pool.run_ok("kuntur userprio -af PriorityFactor"), "4.0\n");

    pool.add_host("other", "");
    let _second = pool.start_daemon("other", &pool.invite("schedd"));
    pool.wait_until("kuntur status -schedd -af Name", "other\npool\n");
    assert_contains(&remote_user.get("queue?schedd=other"), "No such job is in the queue.");
    assert_contains(&remote_user.get("queue?schedd=pool"), "queue?cluster=1&amp;schedd=pool");

    pool.run_ok(&format!("kuntur revoke {BEN}"));
    assert_contains(&remote_user.get(""), "has been revoked");
}
