//! A temporary working directory with its own pool directory and configuration, and helpers that run commands in it.

use std::fmt::Debug;
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

const BINARY: &str = env!("CARGO_BIN_EXE_kuntur");
/// Only a failing test waits this long.
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

pub const ANA: &str = "kuntur-test-ana";
pub const BEN: &str = "kuntur-test-ben";
pub const PILOT: &str = "kuntur-test-pilot";

pub const UNMATCHABLE: &str = "requirements = TARGET.Nowhere =?= true";
/// Appends its process id to `pids`, and exits once the file `go` exists, or fails after a minute.
pub const AWAIT_GO: &str = "echo $$ >> pids; for n in $(seq 1200); do [ -e go ] && exit; sleep 0.05; done; exit 1";

pub struct TestDirectory(TempDir);

impl TestDirectory {
    pub fn new() -> TestDirectory {
        let directory = TestDirectory(TempDir::new().unwrap());
        for name in ["bin", "tmp"] {
            fs::create_dir(directory.path(name)).unwrap();
        }
        symlink(BINARY, directory.path("bin/kuntur")).unwrap();
        directory.run_ok("kuntur link bin");
        directory.write("pool.conf", "NUM_CPUS = 2\nMEMORY = 1024\nUID_DOMAIN = pool\n");
        directory
    }

    /// Creates the test users and a directory in which they can run the binary, wherever it was built. Needs root.
    pub fn with_unix_users() -> TestDirectory {
        assert!(nix::unistd::geteuid().is_root(), "this test needs root");
        let directory = TestDirectory::new();
        directory
            .run_ok(&format!("chmod 755 . && rm bin/kuntur bin/condor_* && {{ ln {BINARY} bin || cp {BINARY} bin; }}"));
        for user in [ANA, BEN, PILOT] {
            directory.run_ok(&format!("flock /etc/login.defs sh -c 'id {user} || useradd --no-create-home {user}'"));
        }
        directory
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    pub fn configure(&self, lines: &str) {
        self.write("pool.conf", &format!("{}{lines}\n", self.read("pool.conf")));
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Writes `job.sub`, whose jobs run `script` with their `ProcId` as its argument.
    pub fn write_submit_file(&self, script: &str, lines: &str) {
        self.write("job.sh", script);
        self.write("job.sub", &format!("executable = /bin/sh\narguments = job.sh $(Process)\nrequest_disk = 1M\nshould_transfer_files = NO\n{lines}\n"));
    }

    /// Returns a shell command that has `kuntur` and its links on `PATH`.
    fn create_command(&self, command_line: &str) -> Command {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", command_line]).current_dir(self.0.path()).stdin(Stdio::null()).env_clear();
        command.env("PATH", format!("{}:{}", self.path("bin").display(), env::var("PATH").unwrap()));
        command.env("KUNTUR_DIR", self.path("pool")).env("TMPDIR", self.path("tmp"));
        command
    }

    pub fn run_unchecked(&self, command_line: &str) -> Output {
        self.create_command(command_line).output().unwrap()
    }

    /// Returns stdout. Panics unless the command succeeds.
    pub fn run_ok(&self, command_line: &str) -> String {
        let output = self.run_unchecked(command_line);
        assert!(output.status.success(), "{command_line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Returns stdout and stderr. Panics unless the command exits with status 1.
    pub fn run_expecting_failure(&self, command_line: &str) -> String {
        let output = self.run_unchecked(command_line);
        assert_eq!(output.status.code(), Some(1), "{command_line}: {output:?}");
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    pub fn wait_until(&self, command_line: &str, expected: &str) {
        wait_until(|| String::from_utf8(self.run_unchecked(command_line).stdout).unwrap(), expected.to_owned());
    }

    /// Waits until the file `NAME.log` contains `expected`.
    pub fn wait_until_logged(&self, name: &str, expected: &str) {
        wait_until(|| Some(self.read(&format!("{name}.log"))).filter(|log| !log.contains(expected)), None);
    }

    pub fn start(&self, command_line: &str) -> Process {
        Process(self.create_command(&format!("exec {command_line}")).spawn().unwrap())
    }

    pub fn start_pool(&self) -> Process {
        let pool = self.start("kuntur pool --config pool.conf --log-level error");
        self.wait_until_ready();
        pool
    }

    pub fn wait_until_ready(&self) {
        self.wait_until("kuntur q -af ProcId > /dev/null && kuntur status -limit 1 -af true", "true\n");
    }

    /// Counts the live processes that ran `AWAIT_GO`.
    pub fn count_live_jobs(&self) -> usize {
        let is_alive =
            |pid: &&str| fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
        self.read("pids").lines().filter(is_alive).count()
    }
}

/// Returns a port below the ephemeral range, so that the kernel does not assign it while its daemon is down.
pub fn find_free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let first_port = 10_000 + (std::process::id() % 40) as u16 * 500;
    let mut ports = std::iter::repeat_with(|| first_port + NEXT.fetch_add(1, Ordering::Relaxed));
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

pub fn wait_until<T: PartialEq + Debug>(mut probe: impl FnMut() -> T, expected: T) {
    let started = Instant::now();
    loop {
        let actual = probe();
        if actual == expected {
            return;
        }
        assert!(started.elapsed() < WAIT_TIMEOUT, "waited for {expected:?}, and last saw {actual:?}");
        thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
}

/// A child process that is killed on drop.
pub struct Process(Child);

impl Process {
    /// Sends `signal`, waits for the process and returns its exit code.
    pub fn stop(mut self, signal: Signal) -> Option<i32> {
        self.signal(signal);
        self.wait_for_exit()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }

    pub fn wait_for_exit(&mut self) -> Option<i32> {
        wait_until(|| self.0.try_wait().unwrap().is_some(), true);
        self.0.wait().unwrap().code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.0.kill());
        drop(self.0.wait());
    }
}
