//! A shared pool fixture. Any command may be prefixed with `on HOST` and `as USER`; by default it runs as root on the
//! manager.

use crate::harness::{ANA, BEN, Process, TestDirectory, find_free_port};

const ON_HOST_SCRIPT: &str = r#"#!/bin/sh
top=$(dirname "$(dirname "$0")") host=$1; shift
KUNTUR_DIR=$top/$host KUNTUR_CONFIG=$top/$host.conf exec "$@""#;
/// Each user has a separate working directory.
const AS_USER_SCRIPT: &str = r#"#!/bin/sh
user=kuntur-test-$1; cd "$(dirname "$(dirname "$0")")/$1"; shift
exec setpriv --reuid=$user --regid=$user --init-groups "$@""#;

pub struct SharedPoolFixture(TestDirectory);

impl std::ops::Deref for SharedPoolFixture {
    type Target = TestDirectory;

    fn deref(&self) -> &TestDirectory {
        &self.0
    }
}

impl SharedPoolFixture {
    pub fn new() -> SharedPoolFixture {
        let fixture = SharedPoolFixture(TestDirectory::with_unix_users());
        fixture.write("on.txt", ON_HOST_SCRIPT);
        fixture.write("as.txt", AS_USER_SCRIPT);
        fixture.run_ok("install on.txt bin/on; install as.txt bin/as");
        fixture.run_ok(&format!("install -d -m 700 -o {ANA} ana; install -d -m 700 -o {BEN} ben"));
        fixture.add_host("pool", "");
        fixture
    }

    pub fn add_host(&self, name: &str, lines: &str) {
        let ports = format!("NEGOTIATOR_PORT = {}\nSCHEDD_PORT = {}", find_free_port(), find_free_port());
        let host_settings = format!("FULL_HOSTNAME = {name}\nNETWORK_HOSTNAME = 127.0.0.1\nUID_DOMAIN = site");
        self.write(
            &format!("{name}.conf"),
            &format!("{ports}\n{host_settings}\nNUM_CPUS = 2\nMEMORY = 1024\n{lines}\n"),
        );
    }

    /// Runs `kuntur` with `arguments` on `host`. Its stdout and stderr go to `HOST.log`.
    pub fn start_daemon(&self, host: &str, arguments: &str) -> Process {
        self.start(&format!("on {host} kuntur {arguments} >> {host}.log 2>&1"))
    }

    /// Starts the manager, and waits for its schedd, which is named `pool`.
    pub fn start_manager(&self) -> Process {
        let manager = self.start_daemon("pool", "manager");
        self.wait_until("kuntur status -schedd -af Name | grep -cx pool", "1\n");
        manager
    }

    /// Writes `line` to a file, and returns the `kuntur` arguments that join with it.
    pub fn format_join_arguments(&self, line: &str) -> String {
        let name = format!("line-{}", fastrand::u64(..));
        self.write(&name, line);
        format!("join < {name}")
    }

    pub fn invite(&self, invitee: &str) -> String {
        self.format_join_arguments(&self.run_ok(&format!("kuntur invite {invitee}")))
    }

    pub fn start_worker(&self, name: &str, lines: &str) -> Process {
        self.add_host(name, lines);
        let worker = self.start_daemon(name, &self.invite("machine"));
        self.wait_until(&format!("kuntur status {name} -limit 1 -af Machine"), &format!("{name}\n"));
        worker
    }

    /// Writes `job.sub`, whose jobs run `script` from any submit directory. In the script, `await NAME` waits for a
    /// file in the fixture's directory.
    pub fn write_submit_file(&self, script: &str, lines: &str) {
        let wait =
            format!("for n in $(seq 1200); do [ -e {}/$1 ] && return; sleep 0.05; done", self.path("").display());
        self.write("job.sh", &format!("await() {{ {wait}; exit 1; }}\n{script}"));
        let program =
            format!("executable = /bin/sh\ntransfer_executable = false\narguments = {}", self.path("job.sh").display());
        self.write("job.sub", &format!("{program}\nrequest_disk = 1M\n{lines}\n"));
    }

    /// Creates `NAME.key` and `NAME.pem`. If `host` is empty, the certificate is self-signed. Otherwise `authority.pem`
    /// signs it and is appended to it.
    pub fn create_certificate(&self, name: &str, host: &str) {
        let request_command =
            format!("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem");
        let signing_options = format!(
            "-CA authority.pem -CAkey authority.key -addext basicConstraints=CA:false -addext subjectAltName={host}"
        );
        self.run_ok(&if host.is_empty() {
            request_command
        } else {
            format!("{request_command} {signing_options} && cat authority.pem >> {name}.pem")
        });
    }
}
