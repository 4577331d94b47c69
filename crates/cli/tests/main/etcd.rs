//! A manager whose store is a real etcd, which it may share with other clients.

use nix::sys::signal::Signal::SIGTERM;

use crate::harness::{Process, TestDirectory, assert_contains, find_free_port};

/// One member on loopback, without TLS. `etcdctl` in the test directory calls it.
pub struct Etcd {
    pub url: String,
    _process: Process,
}

impl Etcd {
    pub fn start(directory: &TestDirectory) -> Etcd {
        let [url, peer_url] = [(); 2].map(|()| format!("http://127.0.0.1:{}", find_free_port()));
        let process = directory.start(&format!(
            "etcd --data-dir etcd-data --listen-client-urls {url} --advertise-client-urls {url} --bcrypt-cost 4 \
             --listen-peer-urls {peer_url} > etcd.log 2>&1"
        ));
        let etcdctl = directory.run_ok("command -v etcdctl");
        directory.write("etcdctl.txt", &format!("#!/bin/sh\nexec {} --endpoints {url} \"$@\"", etcdctl.trim()));
        directory.run_ok("install etcdctl.txt bin/etcdctl");
        directory.wait_until("etcdctl endpoint health > /dev/null 2>&1 && echo healthy", "healthy\n");
        Etcd { url, _process: process }
    }
}

fn start_manager(directory: &TestDirectory, etcd: &Etcd, knobs: &str) -> Process {
    let ports = format!("NEGOTIATOR_PORT = {}", find_free_port());
    directory
        .write("pool.conf", &format!("NETWORK_HOSTNAME = 127.0.0.1\n{ports}\nETCD_ENDPOINTS = {}\n{knobs}", etcd.url));
    directory.start("kuntur manager --no-schedd --config pool.conf > manager.log 2>&1")
}

#[test]
#[ignore = "needs etcd"]
fn etcd_is_compacted_only_if_it_has_no_other_clients_keys() {
    let directory = TestDirectory::new();
    let etcd = Etcd::start(&directory);
    for foreign_key in ["/app/setting", "zone"] {
        directory.run_ok(&format!("etcdctl put {foreign_key} value"));
        let manager = start_manager(&directory, &etcd, "");
        directory.wait_until_logged("manager", "etcd is not compacted, because it has keys outside /kuntur/");
        assert_eq!(directory.run_ok("etcdctl get --rev 2 --print-value-only /app/setting"), "value\n");
        manager.stop(SIGTERM);
        directory.run_ok(&format!("etcdctl del {foreign_key} && rm manager.log"));
    }
    let _manager = start_manager(&directory, &etcd, "");
    directory.wait_until("etcdctl get --rev 2 /app/setting 2>&1 | grep -c -m1 'has been compacted'", "1\n");
}

#[test]
#[ignore = "needs etcd"]
fn a_manager_logs_in_to_etcd() {
    let directory = TestDirectory::new();
    let etcd = Etcd::start(&directory);
    let login = format!("ETCD_USER = kuntur\nETCD_PASSWORD_FILE = {}", directory.path("password").display());
    let set_factor =
        |name: &str| directory.wait_until(&format!("kuntur userprio -setfactor {name} 3 >&2 && echo set"), "set\n");
    directory.write("password", "secret\r\n");

    // Authentication is enabled under a running manager, and then a new password invalidates its token.
    let manager = start_manager(&directory, &etcd, &login);
    set_factor("before");
    directory.run_ok(
        "etcdctl user add root:root && etcdctl user grant-role root root && etcdctl user add kuntur:secret \
         && etcdctl role add pools && etcdctl role grant-permission --prefix pools readwrite /kuntur/ \
         && etcdctl user grant-role kuntur pools && etcdctl auth enable",
    );
    set_factor("enabled");
    directory.run_ok("echo secret | etcdctl --user root:root user passwd --interactive=false kuntur");
    set_factor("renewed");
    assert_eq!(
        directory.run_ok("etcdctl --user kuntur:secret get --prefix --keys-only /kuntur/ | grep -c accounts/"),
        "3\n"
    );
    manager.stop(SIGTERM);

    directory.write("password", "wrong");
    for (knobs, expected) in [("", "so set ETCD_USER and ETCD_PASSWORD_FILE"), (&login, "invalid user ID or password")]
    {
        let manager = start_manager(&directory, &etcd, knobs);
        directory.wait_until_logged("manager", expected);
        assert_contains(&directory.run_expecting_failure("kuntur userprio"), expected);
        manager.stop(SIGTERM);
    }
}
