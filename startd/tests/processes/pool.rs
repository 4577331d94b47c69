//! A real startd process, with a mock negotiator and a mock schedd.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use kuntur_classad::{Ad, words};
use kuntur_client::{DaemonLock, PoolDir};
use kuntur_model::{ClaimId, JobId, RunId};
use kuntur_protocol::Daemon;
use kuntur_protocol::credentials::Role;
use kuntur_protocol::messages::*;
use kuntur_server::link::{LinkNotification, Links, WireMessage};
use kuntur_server::{Authenticator, Routes, Server, TokenPolicy};
use nix::unistd::Pid;
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

const CONFIG: &str = "STARTD_NAME = m\nNUM_CPUS = 2\nMEMORY = 1024\nKILLING_TIMEOUT = 0.2\nMachineMaxVacateTime = 0.2\nMACHINE_RESOURCE_GPUs = CUDA3\n";
const CLAIM: ClaimId = ClaimId(1);

pub struct MockDaemon<In, Out> {
    links: Links<Out>,
    notifications: mpsc::UnboundedReceiver<LinkNotification<In, Out>>,
    address: String,
    _lock: DaemonLock,
}

impl<In: WireMessage, Out: WireMessage> MockDaemon<In, Out> {
    fn listen(pool_directory: &PoolDir, daemon: Daemon, path: &str) -> Self {
        let server = Server::bind(None, 0, None).unwrap();
        let lock = pool_directory.lock(daemon).unwrap();
        let address = server.address();
        let (sender, notifications) = mpsc::unbounded_channel();
        lock.publish(address).unwrap();
        let routes =
            Routes::new(daemon, ()).link(path, Role::Machine, move |notification| drop(sender.send(notification)));
        tokio::spawn(server.serve(
            Authenticator::new(pool_directory.load_key().unwrap(), TokenPolicy::DenyList([].into()), None),
            routes,
        ));
        MockDaemon { links: Links::default(), notifications, address: address.to_string(), _lock: lock }
    }

    /// Skips messages until `select` returns `Some`.
    pub async fn receive_matching<T>(&mut self, select: impl Fn(In) -> Option<T>) -> T {
        loop {
            if let Some((_, LinkEvent::Received(message))) =
                self.links.handle_notification(self.notifications.recv().await.unwrap())
                && let Some(selected) = select(message)
            {
                return selected;
            }
        }
    }
}

pub struct TestPool {
    pub startd: Child,
    pub negotiator: MockDaemon<StartdToNegotiator, NegotiatorToStartd>,
    pub schedd: MockDaemon<StartdToSchedd, ScheddToStartd>,
    /// The lease duration for new runs.
    pub lease: Duration,
    run: RunId,
    directory: TempDir,
}

impl TestPool {
    /// Starts a pool with one claim that is waiting for a job.
    pub async fn start() -> TestPool {
        TestPool::with_policy("").await
    }

    /// In `policy`, `$(HERE)` is the jobs' working directory.
    pub async fn with_policy(policy: &str) -> TestPool {
        let directory = tempfile::tempdir().unwrap();
        fs::write(
            directory.path().join("config"),
            format!("{CONFIG}HERE = {}\n{policy}\n", directory.path().display()),
        )
        .unwrap();
        let pool_directory = PoolDir::new(directory.path().join("pool")).unwrap();
        pool_directory.create().unwrap();
        let mut pool = TestPool {
            negotiator: MockDaemon::listen(&pool_directory, Daemon::Negotiator, STARTD_LINK),
            schedd: MockDaemon::listen(&pool_directory, Daemon::Schedd, CLAIMS_LINK),
            startd: spawn_startd(&directory),
            run: RunId { job: JobId { cluster: 1, proc: 0 }, attempt: 0 },
            lease: Duration::from_secs(600),
            directory,
        };
        pool.create_claim().await;
        pool
    }

    pub async fn restart(&mut self) {
        self.startd.wait().await.unwrap();
        self.startd = spawn_startd(&self.directory);
        self.create_claim().await;
    }

    async fn create_claim(&mut self) {
        self.negotiator
            .receive_matching(|message| matches!(message, StartdToNegotiator::Hello { .. }).then_some(()))
            .await;
        let matched = Match {
            gang_position: None,
            claim: CLAIM,
            schedd: "s".into(),
            submitter: "ana@pool".into(),
            slot: "slot1@m".into(),
            job_id: self.run.job,
            job: self.build_job("/bin/true"),
            waits: false,
            victims: Vec::new(),
            ticket: String::new(),
            valid_for: Duration::from_secs(600),
        };
        let schedd = NegotiatorToStartd::ScheddAddress { name: "s".into(), address: self.schedd.address.clone() };
        self.negotiator.links.send("m", schedd);
        self.negotiator.links.send("m", NegotiatorToStartd::Match(Box::new(matched)));
        self.schedd.receive_matching(|message| matches!(message, StartdToSchedd::Fetch { .. }).then_some(())).await;
    }

    pub fn build_job(&self, program: &str) -> Ad {
        let job: Ad = "[RequestCpus = 2; RequestMemory = 1; RequestDisk = 1; RequestGPUs = 1]".parse().unwrap();
        job.with("Cmd", program).with("Iwd", self.directory.path().to_str().unwrap())
    }

    pub fn build_shell_job(&self, script: &str) -> Ad {
        self.build_job("/bin/sh").with("Arguments", words::join_arguments(["-c", script]))
    }

    pub fn send_job(&mut self, job: Ad) {
        self.run.attempt += 1;
        let run = self.run;
        let lease = self.lease;
        self.schedd.links.send("m", ScheddToStartd::Run { claim: CLAIM, run, job, lease });
    }

    pub fn stop_job(&self) {
        self.schedd.links.send("m", ScheddToStartd::Stop { claim: CLAIM, run: self.run, fast: false });
    }

    /// Waits for the startd's next heartbeat, and echoes it.
    pub async fn renew_lease(&mut self) {
        let time = self
            .schedd
            .receive_matching(|message| if let StartdToSchedd::Heartbeat(time) = message { Some(time) } else { None });
        let time = time.await;
        self.schedd.links.send("m", ScheddToStartd::Heartbeat(time));
    }

    pub fn end_claim(&self) {
        self.schedd.links.send("m", ScheddToStartd::ReleaseClaim { claim: CLAIM, reason: String::new() });
    }

    pub async fn wait_for_result(&mut self) -> (RunOutcome, ResourceUsage) {
        let select = |message| match message {
            StartdToSchedd::Ended { outcome, usage, .. } => Some((outcome, usage)),
            _ => None,
        };
        self.schedd.receive_matching(select).await
    }

    pub async fn run_job(&mut self, job: Ad) -> RunOutcome {
        self.send_job(job);
        self.wait_for_result().await.0
    }

    /// Starts a job that ignores `SIGTERM` and has a child in a new session, run with the prefix `child_environment`.
    /// Returns the pids of the starter's worker and guard.
    pub async fn start_sigterm_ignoring_job(&mut self, child_environment: &str) -> [Pid; 2] {
        self.send_job(self.build_shell_job(&format!(
            "trap '' TERM; exec 9>lock; flock 9; echo $_CONDOR_SCRATCH_DIR > scratch
             echo $PPID $(cut -d' ' -f4 /proc/$PPID/stat) > starter
             setsid {child_environment} /bin/sh -c 'echo up > up; sleep 60' & wait"
        )));
        wait_until(|| self.read_file("up") == "up\n").await;
        assert!(self.job_has_processes());
        let pids: Vec<Pid> =
            self.read_file("starter").split_whitespace().map(|pid| Pid::from_raw(pid.parse().unwrap())).collect();
        pids.try_into().unwrap()
    }

    pub fn job_has_processes(&self) -> bool {
        File::open(self.get_path("lock")).unwrap().try_lock().is_err()
    }

    pub fn has_scratch(&self) -> bool {
        fs::exists(self.read_file("scratch").trim()).unwrap()
    }

    pub fn get_startd_pid(&self) -> Pid {
        Pid::from_raw(self.startd.id().unwrap() as i32)
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.get_path(name)).unwrap_or_default()
    }
}

/// The startd starts with an ignored notification and an extra open descriptor, which jobs must not inherit.
fn spawn_startd(directory: &TempDir) -> Child {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", "trap '' INT; exec \"$0\" startd 7</dev/null"]).arg(std::env::current_exe().unwrap());
    command.env("KUNTUR_DIR", directory.path().join("pool")).env("PRIVATE", "leaked");
    command.stdin(Stdio::null()).process_group(0).kill_on_drop(true).spawn().unwrap()
}

pub async fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
