//! Scraping a shared pool with a client that checks certificates by name.

use kuntur_client::PoolDir;
use kuntur_protocol::Daemon;

use super::fixture::SharedPoolFixture;
use crate::harness::assert_contains;
use crate::monitoring::CURL;

#[test]
#[ignore = "needs root"]
fn a_user_with_no_account_scrapes_every_daemon_until_revoked() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    pool.add_host("other", "");
    let _other = pool.start_daemon("other", &pool.invite("schedd"));
    pool.wait_until("kuntur status -schedd -af Name | grep -cx other", "1\n");
    let scrape = |host: &str, daemon| {
        let port = PoolDir::new(pool.path(host)).unwrap().read_address(daemon).unwrap().unwrap().port();
        let (file, name) = if daemon == Daemon::Schedd { ("schedd", "schedd") } else { ("authority", "manager") };
        pool.run_ok(&format!("openssl x509 -in {host}/{file}.pem > trusted.crt"));
        let target = format!("--connect-to ::127.0.0.1: https://{name}.kuntur.invalid:{port}/metrics");
        String::from_utf8(pool.run_unchecked(&format!("{CURL} --cacert trusted.crt {target} 2>&1")).stdout).unwrap()
    };

    assert_contains(&pool.run_expecting_failure("kuntur pass"), "has no user's token");
    pool.run_ok("kuntur invite user metrics | KUNTUR_DIR=metrics kuntur join");
    pool.run_ok("KUNTUR_DIR=metrics kuntur pass --schedd other > kuntur.token");
    assert_contains(&scrape("other", Daemon::Schedd), "\nkuntur_negotiator_connected 1\n");
    assert_contains(&scrape("pool", Daemon::Negotiator), "not one of this pool's");
    pool.run_ok("KUNTUR_DIR=metrics kuntur pass > kuntur.token");
    assert_contains(&scrape("pool", Daemon::Negotiator), "\nkuntur_schedds 2\n");
    assert_contains(&scrape("pool", Daemon::Schedd), "\nkuntur_negotiator_connected 1\n");
    pool.run_ok("kuntur revoke metrics");
    assert_contains(&scrape("pool", Daemon::Negotiator), "has been revoked");
}
