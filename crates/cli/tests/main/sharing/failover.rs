//! Failover between managers, with a real etcd.

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};

use super::fixture::SharedPoolFixture;
use crate::harness::{Process, assert_contains, find_free_port};

/// Returns the process and the knobs that connect to it. It accepts only client certificates signed by the fixture's
/// authority.
fn start_etcd(pool: &SharedPoolFixture) -> (Process, String) {
    pool.create_certificate("authority", "");
    pool.create_certificate("etcd", "IP:127.0.0.1");
    let url = format!("https://127.0.0.1:{}", find_free_port());
    let peers = format!("http://127.0.0.1:{}", find_free_port());
    let etcd = pool.start(&format!(
        "etcd --data-dir data --listen-client-urls {url} --advertise-client-urls {url} --listen-peer-urls {peers} \
         --initial-advertise-peer-urls {peers} --initial-cluster default={peers} --client-cert-auth \
         --trusted-ca-file authority.pem --cert-file etcd.pem --key-file etcd.key > etcd.log 2>&1"
    ));
    let files = [("CA", "authority.pem"), ("CERTIFICATE", "etcd.pem"), ("KEY", "etcd.key")];
    let files = files.map(|(knob, file)| format!("ETCD_{knob}_FILE = {}\n", pool.path(file).display()));
    (etcd, format!("ETCD_ENDPOINTS = {url}\n{}", files.concat()))
}

#[test]
#[ignore = "needs root, etcd and OpenSSL"]
fn failover_preserves_accounts_tokens_and_limits() {
    let pool = SharedPoolFixture::new();
    let (_etcd, etcd) = start_etcd(&pool);
    let ports = [find_free_port(), find_free_port()];
    let common = format!("CONDOR_HOST = 127.0.0.1:{}, 127.0.0.1:{}\nLICENCE_LIMIT = 1", ports[0], ports[1]);
    let start = |host| pool.start_daemon(host, "manager -no-schedd");

    // The pool starts without etcd, and its stored state is migrated.
    pool.configure(&format!("{common}\nNEGOTIATOR_PORT = {}", ports[0]));
    let first = start("pool");
    pool.wait_until("kuntur userprio -setfactor before 3 > /dev/null && echo set", "set\n");
    pool.add_host("submit", "");
    let _schedd = pool.start_daemon("submit", &pool.invite("schedd"));
    let _worker = pool.start_worker("w1", "");
    first.stop(SIGTERM);
    pool.configure(&etcd);
    let first = start("pool");
    pool.wait_until_logged("pool", "this negotiator is the leader");
    pool.add_host("standby", &format!("{common}\nNEGOTIATOR_PORT = {}\n{etcd}", ports[1]));
    pool.run_ok("mkdir standby; cp -p pool/pool.key pool/authority.pem standby");
    let second = start("standby");
    pool.wait_until_logged("standby", "is a standby");

    pool.write_submit_file("await go", "concurrency_limits = licence\nqueue 2");
    pool.run_ok("kuntur userprio -setfactor after 5; on submit as ana kuntur submit ../job.sub");
    pool.wait_until("on submit kuntur q -allusers -af NumJobStarts", "1\n0\n");
    pool.write("quick.sub", "executable = /bin/true\nrequest_disk = 1M\nqueue");
    let assert_pool_works = || {
        pool.run_ok("on submit as ben timeout 60 kuntur run ../quick.sub");
        let factors = "on submit as ben kuntur userprio -allusers -constraint 'PriorityFactor < 9' -af Name | xargs";
        assert_eq!(pool.run_ok(factors), "before@site after@site\n");
        assert_eq!(pool.run_ok("on submit kuntur q -allusers -af NumJobStarts"), "1\n0\n");
    };

    first.stop(SIGKILL);
    assert_pool_works();

    // A leader that was only stopped by SIGSTOP resumes in the leader state.
    let first = start("pool");
    pool.wait_until_logged("pool", "is a standby");
    second.signal(SIGSTOP);
    assert_pool_works();
    second.signal(SIGCONT);
    pool.wait_until("grep -c -m1 -e 'no longer the leader' -e 'become the leader' standby.log", "1\n");
    assert_pool_works();

    first.stop(SIGTERM);
    assert_pool_works();
    pool.write("go", "");
    pool.wait_until("on submit kuntur history 1 -af ExitCode NumJobStarts", "0 1\n0 1\n");

    pool.configure("ETCD_ENDPOINTS =");
    assert_contains(&pool.run_expecting_failure("on pool kuntur negotiator"), "accounts and tokens are in etcd");
    pool.configure("ETCD_ENDPOINTS = http://etcd.example:2379");
    assert_contains(
        &pool.run_expecting_failure("on pool kuntur negotiator"),
        "neither an https URL nor an http one on loopback",
    );
}

#[test]
#[ignore = "needs root, etcd and OpenSSL"]
fn a_plain_text_error_of_etcd_is_shown_with_its_fix() {
    let pool = SharedPoolFixture::new();
    let (_etcd, knobs) = start_etcd(&pool);
    let url = knobs.split_whitespace().nth(2).unwrap();
    let etcdctl = format!("etcdctl --endpoints {url} --cacert authority.pem --cert etcd.pem --key etcd.key");
    pool.wait_until(&format!("{etcdctl} user add root:root"), "User root created\n");
    pool.run_ok(&format!("{etcdctl} user grant-role root root && {etcdctl} auth enable"));
    pool.configure(&knobs);
    let _manager = pool.start_daemon("pool", "manager -no-schedd");
    pool.wait_until_logged("pool", "HTTP status 400: CommonName of client");
    pool.wait_until_logged("pool", "ETCD_CERTIFICATE_FILE whose subject has no CN");
}
