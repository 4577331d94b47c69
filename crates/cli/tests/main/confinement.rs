//! Jobs of real Unix users in a shared pool: their identity, isolation and resource limits.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::time::SystemTime;

use nix::sys::signal::Signal;

use crate::devices::{NVIDIA_SMI, install_script};
use crate::harness::{ANA, AWAIT_GO, BEN, PILOT, Process, TestDirectory, assert_contains, find_free_port, wait_until};

const TRANSFER: &str = "should_transfer_files = YES\ntransfer_input_files = job.sh";
const OTHER_UID_DOMAIN: &str = "UID_DOMAIN = elsewhere";
/// A shell function that prints whether a command succeeded.
const TRY: &str = r#"try() { if sh -c "$2" > /dev/null 2>&1; then echo "can $1"; else echo "cannot $1"; fi; }"#;

/// A manager that runs as root, and a directory for each user.
struct SharedPoolFixture {
    daemons: Vec<Process>,
    directory: TestDirectory,
    /// The prefix of each startd's command line.
    launcher: &'static str,
}

impl SharedPoolFixture {
    fn start() -> SharedPoolFixture {
        let directory = TestDirectory::with_unix_users();
        directory.run_ok("chmod 1777 tmp && mkdir -m 777 open");
        for user in [ANA, BEN, PILOT] {
            directory.run_ok(&format!("install -d -m 700 -o {user} {user}"));
        }
        let port = find_free_port();
        directory.configure(&format!("NETWORK_HOSTNAME = 127.0.0.1\nNEGOTIATOR_PORT = {port}\nSCHEDD_PORT = 0"));
        directory.configure("PODMAN =\nSINGULARITY =");
        let manager = directory.start("kuntur manager --config pool.conf --log-level error > /dev/null");
        directory.wait_until("kuntur q -af ProcId && echo up", "up\n");
        SharedPoolFixture { daemons: vec![manager], directory, launcher: "" }
    }

    fn write_config(&self, name: &str, lines: &str) {
        self.directory.write(name, &format!("{}{lines}\n", self.directory.read("pool.conf")));
    }

    fn start_worker(&mut self, command: &str) {
        let machines = "kuntur status -constraint PartitionableSlot -af Name | wc -l";
        let machine_count: usize = self.directory.run_ok(machines).trim().parse().unwrap();
        self.daemons.push(self.directory.start(&format!("{} {command}", self.launcher)));
        self.directory.wait_until(machines, &format!("{}\n", machine_count + 1));
    }

    fn add_startd(&mut self, name: &str, lines: &str) {
        self.write_config(name, &format!("STARTD_NAME = {name}\n{lines}"));
        self.start_worker(&format!("env PRIVATE=leaked kuntur startd --config {name} --log-level error"));
    }

    fn add_pilot(&mut self, lines: &str) {
        self.write_config("pilot.conf", lines);
        let line = self.directory.run_ok("kuntur invite machine");
        let join = wrap_as_user(PILOT, "kuntur join --pilot --config pilot.conf --log-level error 2> /dev/null");
        self.start_worker(&format!("env KUNTUR_JOIN='{}' {join}", line.trim()));
    }

    /// Submits a job that runs `script`, and returns its cluster id.
    fn submit(&self, user: &str, script: &str, lines: &str) -> String {
        self.directory.write_submit_file(
            &format!("PATH=/usr/bin:/bin; {TRY}\n{script}"),
            &format!("output = out\nerror = out.err\nlog = log\n{lines}\nqueue"),
        );
        let submit =
            format!("sh -c 'cp job.sh job.sub {user} && cd {user} && rm -f out && kuntur submit -terse job.sub'");
        self.directory.run_ok(&wrap_as_user(user, &submit)).split('.').next().unwrap().to_owned()
    }

    /// Runs a job and returns its stdout, or its hold codes and reason.
    fn run(&self, user: &str, script: &str, lines: &str) -> String {
        let cluster = self.submit(user, script, lines);
        self.directory.wait_until(&format!("kuntur q {cluster} -af JobStatus | grep -v 5"), "");
        let hold_reason =
            self.directory.run_ok(&format!("kuntur q {cluster} -af HoldReasonCode HoldReasonSubCode HoldReason"));
        if hold_reason.is_empty() { self.directory.read(&format!("{user}/out")) } else { hold_reason }
    }

    fn path(&self, name: &str) -> String {
        self.directory.path(name).display().to_string()
    }

    /// Starts a job that runs until `open/go` exists, and returns its uid, process id and scratch directory.
    fn start_blocking_job(&self, user: &str, lines: &str) -> [String; 3] {
        self.directory.run_ok("rm -f open/neighbour");
        let script = format!(
            "echo mine > $TMPDIR/work; cd {}; echo $(id -u) $$ $TMPDIR > neighbour; {AWAIT_GO}",
            self.path("open")
        );
        self.submit(user, &script, &format!("{TRANSFER}\n{lines}"));
        wait_until(|| self.directory.read("open/neighbour").ends_with('\n'), true);
        self.directory
            .read("open/neighbour")
            .split_whitespace()
            .map(str::to_owned)
            .collect::<Vec<_>>()
            .try_into()
            .unwrap()
    }

    /// Asserts that a job of `user` can access neither `secret`, its starter, nor another user's running job.
    fn assert_isolation(&self, user: &str, [_, neighbour, scratch]: &[String; 3], secret: &str) {
        let actions = [
            ("read a secret", format!("cat {secret}")),
            ("read another sandbox", format!("cat {scratch}/work")),
            ("write to another sandbox", format!("touch {scratch}/mark")),
            ("list the sandboxes", "ls $TMPDIR/..".into()),
            ("signal another job", format!("kill -0 {neighbour}")),
            ("signal its starter", "kill -0 $PPID".into()),
            ("read its starter's environment", "cat /proc/$PPID/environ".into()),
            ("reach its starter's socket", "readlink /proc/$PPID/fd/0".into()),
            ("gain privileges", "grep NoNewPrivs:.0 /proc/self/status".into()),
        ];
        let script: String =
            actions.iter().map(|(action, command)| format!("try \"{action}\" \"{command}\"\n")).collect();
        let expected: String = actions.iter().map(|(action, _)| format!("cannot {action}\n")).collect();
        let script = format!("try work 'echo > ~/file && cat /etc/passwd'\n{script}");
        assert_eq!(self.run(user, &script, TRANSFER), format!("can work\n{expected}"));

        let as_input = self.run(user, "cat", &format!("{TRANSFER}\n+In = \"{secret}\"\n+TransferIn = false"));
        assert_contains(&as_input, "8 13 cannot read the input file");
        let linked =
            self.run(user, &format!("ln -s {secret} link"), &format!("{TRANSFER}\ntransfer_output_files = link"));
        assert!(linked.starts_with("12 ") && !self.directory.path(format!("{user}/link")).exists(), "{linked}");
    }

    fn assert_no_scratch_files(&self, execute: &str) {
        self.directory.wait_until(&format!("find {execute} -mindepth 2 -maxdepth 2"), "");
    }
}

impl Drop for SharedPoolFixture {
    /// Stops the daemons with SIGTERM, because a killed startd does not release its uids.
    fn drop(&mut self) {
        for daemon in self.daemons.drain(..).rev() {
            daemon.stop(Signal::SIGTERM);
        }
    }
}

fn wrap_as_user(user: &str, command: &str) -> String {
    format!("setpriv --reuid {user} --regid {user} --init-groups {command}")
}

/// Returns the first uid of a small range that no other test uses.
fn pick_uid_range() -> u32 {
    2_110_000_000 + SystemTime::UNIX_EPOCH.elapsed().unwrap().subsec_micros() * 10
}

#[test]
#[ignore = "needs root"]
fn a_job_runs_as_its_submitter_and_with_no_other_rights() {
    let mut pool = SharedPoolFixture::start();
    pool.add_startd("own", "");
    let expected = pool.directory.run_ok(&format!("id {ANA}; getent passwd {ANA} | cut -d: -f6; echo {ANA} 700 unset"));
    let script = "id; echo $HOME; echo $(stat -c '%U %a' $TMPDIR) ${PRIVATE:-unset}";
    for universe in ["vanilla", "local"] {
        assert_eq!(pool.run(ANA, script, &format!("universe = {universe}")), expected);
        assert_eq!(pool.directory.run_ok(&format!("stat -c %U {ANA}/out")).trim(), ANA);
    }
    pool.assert_isolation(ANA, &pool.start_blocking_job(BEN, ""), &pool.path("pool/pool.key"));

    pool.directory.run_ok(
        "install -m 700 /bin/true closed; mkdir -m 700 shut; mkdir -m 777 shut/inner; echo true > text; chmod 755 text",
    );
    for (attribute, path, expected_codes) in [
        ("Cmd", "closed", "6 13"),
        ("Cmd", "text", "6 8"),
        ("Out", "pool/made", "7 13"),
        ("In", "closed", "8 13"),
        ("RemoteIwd", "shut/inner", "14 13"),
    ] {
        let hold_reason = pool.run(ANA, "", &format!("+{attribute} = \"{}\"", pool.path(path)));
        assert!(hold_reason.starts_with(expected_codes), "{attribute}: {hold_reason}");
    }
    assert!(!pool.directory.path("pool/made").exists());
}

#[test]
#[ignore = "needs root"]
fn a_system_account_runs_no_job() {
    let mut pool = SharedPoolFixture::start();
    let uid: u32 = pool.directory.run_ok(&format!("id -u {ANA}")).trim().parse().unwrap();
    pool.add_startd("strict", &format!("MIN_USER_UID = {}", uid + 1));
    assert!(pool.run(ANA, "id -u", TRANSFER).trim().parse::<u32>().unwrap() >= 2_100_000_000);
}

#[test]
#[ignore = "needs root"]
fn a_job_from_another_uid_domain_has_an_exclusive_uid() {
    let mut pool = SharedPoolFixture::start();
    let first = pick_uid_range();
    for name in ["one", "two"] {
        pool.add_startd(name, &format!("{OTHER_UID_DOMAIN}\nNUM_CPUS = 1\nFIRST_JOB_UID = {first}\nNUM_JOB_UIDS = 2"));
    }
    let neighbour = pool.start_blocking_job(BEN, "");
    pool.assert_isolation(ANA, &neighbour, &pool.path("pool/pool.key"));
    let other = first + (first + 1 - neighbour[0].parse::<u32>().unwrap());
    assert_eq!(pool.run(ANA, "echo $(id -u) $(id -G)", TRANSFER), format!("{other} {other}\n"));
    assert_contains(
        &pool.run(ANA, "", ""),
        "does not run the job under your account, so try should_transfer_files = YES",
    );
}

#[test]
#[ignore = "needs root"]
fn nothing_of_a_job_is_left_under_its_uid() {
    let mut pool = SharedPoolFixture::start();
    let uid = pick_uid_range();
    pool.add_startd("one", &format!("{OTHER_UID_DOMAIN}\nFIRST_JOB_UID = {uid}\nNUM_JOB_UIDS = 1"));
    pool.directory.write("open/kept", "kept");
    let creation_script = format!(
        "for subdir in /tmp /var/tmp /dev/shm; do mkdir $subdir/kuntur-{uid}; touch $subdir/kuntur-{uid}/file; done
         ipcmk -M 1024 -Q -S 1 > /dev/null; setsid env -i sleep 60 &
         ln -s {open} link; mkdir -p deep/$(printf 'subdir/%.0s' $(seq 2000)); chmod 0 deep/subdir; echo created",
        open = pool.path("open")
    );
    assert_eq!(pool.run(ANA, &creation_script, TRANSFER), "created\n");
    let listing_script = format!(
        "id -u; ls -d /tmp/kuntur-{uid} /var/tmp/kuntur-{uid} /dev/shm/kuntur-{uid}; grep {uid} /proc/sysvipc/*; pgrep -u {uid} sleep; true"
    );
    assert_eq!(pool.run(BEN, &listing_script, TRANSFER), format!("{uid}\n"));
    pool.assert_no_scratch_files("pool/execute");
    assert_eq!(pool.directory.read("open/kept"), "kept");
}

#[test]
#[ignore = "needs root"]
fn a_new_startd_reclaims_the_uids_of_one_that_was_killed_with_its_starters() {
    let mut pool = SharedPoolFixture::start();
    let config = format!("{OTHER_UID_DOMAIN}\nFIRST_JOB_UID = {}\nNUM_JOB_UIDS = 1", pick_uid_range());
    pool.add_startd("one", &config);
    let script = format!("cd {}; echo $PPID > worker; exec env -i /bin/sh -c '{AWAIT_GO}'", pool.path("open"));
    let cluster = pool.submit(ANA, &script, TRANSFER);
    pool.directory.wait_until("cat open/pids | wc -l", "1\n");
    let parent = |child: &str| pool.directory.run_ok(&format!("cut -d' ' -f4 /proc/{child}/stat")).trim().to_owned();
    let worker = pool.directory.read("open/worker").trim().to_owned();
    let all = format!("{worker} {} {}", parent(&worker), parent(&parent(&worker)));
    pool.directory
        .run_ok(&format!("kill -STOP {all}; kill -KILL {all}; kuntur rm -forcex {cluster} || kuntur rm {cluster}"));
    let mut dead = pool.daemons.pop().unwrap();
    dead.wait_for_exit();

    pool.daemons.push(pool.directory.start("kuntur startd --config one --log-level error"));
    assert_eq!(pool.run(BEN, "echo free", TRANSFER), "free\n");
    assert!(
        fs::read(format!("/proc/{}/cmdline", pool.directory.read("open/pids").trim())).unwrap_or_default().is_empty()
    );
}

/// Serves `body` to one request, and returns the URL.
fn serve_once(body: &'static str) -> String {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/fetched", server.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut client = server.accept().unwrap().0;
        _ = client.read(&mut [0; 4096]).and_then(|_| write!(client, "HTTP/1.0 200 OK\r\n\r\n{body}"));
    });
    url
}

#[test]
#[ignore = "needs root"]
fn a_jobs_user_owns_its_inputs() {
    let mut pool = SharedPoolFixture::start();
    pool.add_startd("own", "");
    let lines = format!("{TRANSFER}, {}", serve_once("body\n"));
    assert_eq!(pool.run(ANA, "cat fetched; stat -c %U . .job.ad * | uniq", &lines), format!("body\n{ANA}\n"));
}

#[test]
#[ignore = "needs root, Landlock and curl"]
fn no_job_can_read_the_proxy_credentials_that_fetch_its_urls() {
    for is_pilot in [false, true] {
        let mut pool = SharedPoolFixture::start();
        let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = proxy.local_addr().unwrap();
        let variables =
            format!("http_proxy=http://ana:hunter2@{address} ftp_proxy=http://ana:hunter2@127.0.0.1:invalid");
        let command = match is_pilot {
            true => wrap_as_user(PILOT, "kuntur join --pilot"),
            false => "kuntur startd".to_owned(),
        };
        let join_line = pool.directory.run_ok("kuntur invite machine");
        pool.start_worker(&format!(
            "env KUNTUR_JOIN='{}' {variables} {command} --config pool.conf 2> /dev/null",
            join_line.trim()
        ));

        let download = pool.submit(ANA, "cat fetched", &format!("{TRANSFER}, http://{address}/fetched"));
        let connection = proxy.accept().unwrap().0;
        let headers: Vec<_> =
            BufReader::new(&connection).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        assert!(headers.contains(&"Proxy-Authorization: Basic YW5hOmh1bnRlcjI=".to_owned()), "{headers:?}");
        // While `curl` waits for the response, another job of the same user reads every process that it can.
        let script = "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline .*.ad 2> /dev/null | grep -ac 'hunter[2]'";
        assert_eq!(pool.run(ANA, script, TRANSFER), "0\n");
        write!(&connection, "HTTP/1.0 200 OK\r\nContent-Length: 5\r\n\r\nbody\n").unwrap();
        pool.directory.wait_until(&format!("kuntur history {download} -af ExitCode; cat {ANA}/out"), "0\nbody\n");

        // The error message of `curl` quotes an invalid proxy URL.
        let cluster = pool.submit(ANA, "", &format!("{TRANSFER}, ftp://{address}/fetched"));
        let query = format!("kuntur q {cluster} -af LastFailedStartReason");
        pool.directory.wait_until(&format!("{query} | grep -c 127.0.0.1:invalid"), "1\n");
        assert!(!pool.directory.run_ok(&query).contains("hunter2"));
    }
}

#[test]
#[ignore = "needs root and Landlock"]
fn an_unprivileged_pilot_confines_other_users_jobs_with_landlock() {
    let mut pool = SharedPoolFixture::start();
    pool.add_pilot(&format!("JOB_FOLDERS = {}", pool.path("open")));
    assert_eq!(pool.directory.run_ok("kuntur status -af Confinement"), "Landlock\n");
    let token = pool.directory.run_ok("find tmp/kuntur-pilot-* -maxdepth 1 -type f -perm 600 -size +0 | head -n 1");
    pool.assert_isolation(ANA, &pool.start_blocking_job(BEN, ""), &pool.path(token.trim()));

    pool.directory.run_ok(&format!("install -o {PILOT} pool.conf {PILOT}/private"));
    let script = format!("id -un; cat fetched; try 'read its home' 'cat {}/private'", pool.path(PILOT));
    let lines = format!("{TRANSFER}, {}", serve_once("body\n"));
    assert_eq!(pool.run(ANA, &script, &lines), format!("{PILOT}\nbody\ncannot read its home\n"));
    for path in ["/proc/self/environ", "/dev/stderr"] {
        let hold_reason = pool.run(ANA, "cat", &format!("{TRANSFER}\n+In = \"{path}\"\n+TransferIn = false"));
        assert_contains(&hold_reason, "cannot read the input file");
    }
}

#[test]
#[ignore = "needs root, Landlock and Perl"]
fn a_confined_job_cannot_connect_to_the_accounts_sockets() {
    for (config, create_result) in [("", None), ("JOB_UNIX_SOCKETS = false", Some("cannot make one\n"))] {
        let mut pool = SharedPoolFixture::start();
        pool.add_pilot(config);
        assert_eq!(pool.directory.run_ok("kuntur status -af Confinement"), "Landlock\n");
        let _service = UnixListener::bind(pool.directory.path("service")).unwrap();
        pool.directory.run_ok("chmod 777 service");
        let perl = |action, code: &str| format!("try '{action}' 'perl -MSocket -e \"{code} or die\"'\n");
        let socket_call = "socket(S, AF_UNIX, SOCK_STREAM, 0)";
        let script = perl("pair", "socketpair(A, B, AF_UNIX, SOCK_STREAM, 0)")
            + &perl("connect", &format!("{socket_call} and connect(S, pack_sockaddr_un(q({})))", pool.path("service")))
            + &create_result.map_or_default(|_| perl("make one", socket_call));
        assert_eq!(
            pool.run(ANA, &script, TRANSFER),
            format!("can pair\ncannot connect\n{}", create_result.unwrap_or_default())
        );
    }
}

#[test]
#[ignore = "needs root"]
fn tail_follows_no_link_out_of_a_sandbox() {
    let mut pool = SharedPoolFixture::start();
    pool.add_startd("own", "");
    pool.directory.run_ok("echo secret > secret; chmod 600 secret");
    let secret = pool.path("secret");
    let open = pool.path("open");
    let script = format!("echo public; ln -sf {secret} $(readlink /proc/$$/fd/2); cd {open}; {AWAIT_GO}");
    let cluster = pool.submit(ANA, &script, TRANSFER);
    pool.directory.wait_until("cat open/pids | wc -l", "1\n");
    pool.directory.wait_until(&wrap_as_user(ANA, &format!("kuntur tail -stderr {cluster}.0")), "public\n");
}

#[test]
#[ignore = "needs root"]
fn a_pilot_with_own_jobs_only_rejects_other_users_and_runs_cron_jobs() {
    let mut pool = SharedPoolFixture::start();
    pool.add_pilot("OWN_JOBS_ONLY = true\nuse FEATURE : StartdCronOneShot(who, /bin/echo, Heard = true)");
    pool.directory
        .wait_until("kuntur status -af Confinement OnlyUser Heard", &format!("OwnJobsOnly {PILOT}@pool true\n"));
    let other_users_cluster = pool.submit(ANA, "", TRANSFER);
    assert_eq!(pool.run(PILOT, "id -un", ""), format!("{PILOT}\n"));
    pool.directory
        .wait_until(&format!("kuntur q {other_users_cluster} -af WaitingReason | grep -c 'do not admit it'"), "1\n");
}

#[test]
#[ignore = "needs root"]
fn a_shared_pool_holds_a_job_that_exceeds_its_slot() {
    let mut pool = SharedPoolFixture::start();
    pool.add_startd("one", OTHER_UID_DOMAIN);
    let hold_reason = pool.run(ANA, "echo so far; dd if=/dev/zero bs=200M count=1 | sleep 60", TRANSFER);
    assert!(hold_reason.starts_with("34 102 ") && hold_reason.contains("try request_memory = "), "{hold_reason}");
    assert_eq!(pool.directory.read(&format!("{ANA}/out")), "so far\n");
    let hold_reason = pool.run(ANA, "mkdir subdir; head -c 3M /dev/urandom > subdir/file; sleep 60", TRANSFER);
    assert!(
        hold_reason.starts_with("34 104 ")
            && hold_reason.ends_with("its slot has 1024 KiB; try request_disk = 128M or more\n"),
        "{hold_reason}"
    );
    pool.assert_no_scratch_files("pool/execute");
}

/// Either the file or the array would exceed the limit if it were counted once for each of the five processes.
#[test]
#[ignore = "needs Python"]
fn file_backed_and_shared_pages_get_no_job_held() {
    let directory = TestDirectory::new();
    directory.configure("ENFORCE_MEMORY = true");
    let _pool = directory.start_pool();
    File::create(directory.path("large")).unwrap().set_len(200 << 20).unwrap();
    directory.write(
        "workers.py",
        "import mmap, os, time
file = open('large', 'rb'); pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ); array = b'x' * (60 << 20)
for _ in range(4):
    if os.fork() == 0: break
sum(pages[::4096]); print('ready', flush=True)
while not os.path.exists('go'): time.sleep(0.05)",
    );
    directory.write_submit_file("python3 workers.py > ready", "getenv = true\nqueue");
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("cat ready | wc -l", "5\n");
    // Once a later job has been measured, this one has been measured too.
    directory.write_submit_file("dd if=/dev/zero bs=200M count=1 | sleep 60", "queue");
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("kuntur q -af JobStatus 'MemoryUsage >= 60'", "2 true\n5 true\n");
}

#[test]
#[ignore = "needs root, Apptainer, Podman and BusyBox"]
fn only_apptainer_runs_a_shared_pools_containers_and_never_as_root() {
    let [apptainer, podman, busybox] = crate::devices::find_programs(["apptainer", "podman", "busybox"]);
    let mut pool = SharedPoolFixture::start();
    pool.directory
        .run_ok(&format!("mkdir -p image/bin image/dev image/proc image/sys image/tmp && cp {busybox} image/bin/sh"));
    let runtimes = format!("SINGULARITY = {apptainer}\nPODMAN = {podman}\nDOCKER = /bin/true");
    pool.add_startd("own", &runtimes);
    pool.add_startd("far", &format!("{runtimes}\n{OTHER_UID_DOMAIN}\nFIRST_JOB_UID = 2109000000\nNUM_JOB_UIDS = 1000"));
    pool.directory.wait_until("kuntur status -af HasSingularity SingularityProblem | uniq", "true undefined\n");
    assert_eq!(
        pool.directory.run_ok("kuntur status -af PodmanProblem DockerProblem").matches("use Apptainer").count(),
        4
    );
    let run_in_domain = |domain| {
        let lines =
            format!("{TRANSFER}\ncontainer_image = {}\nrequirements = UidDomain == \"{domain}\"", pool.path("image"));
        pool.run(
            ANA,
            "while read name uid rest; do [ $name = Uid: ] && echo $uid; done < /proc/self/status; true",
            &lines,
        )
    };
    assert_eq!(run_in_domain("pool"), pool.directory.run_ok(&format!("id -u {ANA}")));
    assert!(run_in_domain("elsewhere").starts_with("2109000"));
    pool.assert_no_scratch_files("pool/execute");
}

/// Runs its arguments with a `/dev` in which copies of `/dev/zero` replace the NVIDIA device files.
const WITH_DEVICES: &str = "mkdir dev; mount -t tmpfs -o nosuid none dev; cp -a /dev/null /dev/zero /dev/urandom dev
    for name in 0 1 3 ctl; do cp -a /dev/zero dev/nvidia$name; done; mount --bind dev /dev; exec \"$@\"";

/// Runs a job without GPUs in a personal pool, and returns whether it could open one.
fn try_to_open_gpu(launcher: &str, config: &str, universe: &str) -> String {
    let directory = TestDirectory::new();
    directory.configure(&format!("PODMAN =\nSINGULARITY =\n{config}"));
    directory.write("with-devices.sh", WITH_DEVICES);
    directory.write_submit_file(
        &format!("PATH=/usr/bin:/bin; {TRY}\ntry open 'head -c 1 /dev/nvidia0'"),
        &format!("universe = {universe}\noutput = out\nqueue"),
    );
    directory.run_ok(&format!("unshare --mount sh with-devices.sh {launcher} kuntur run --config pool.conf job.sub"));
    directory.read("out")
}

#[test]
#[ignore = "needs root and user namespaces"]
fn gpus_are_hidden_in_a_user_namespace() {
    assert_eq!(try_to_open_gpu("unshare --map-root-user --mount", "", "vanilla"), "cannot open\n");
}

#[test]
#[ignore = "needs root"]
fn the_local_universe_obeys_starter_hide_gpu_devices() {
    for (config, expected) in [("", "cannot open\n"), ("STARTER_HIDE_GPU_DEVICES = false", "can open\n")] {
        assert_eq!(try_to_open_gpu("", config, "local"), expected);
    }
}

#[test]
#[ignore = "needs root and Landlock"]
fn a_job_can_open_only_its_own_gpus_and_can_name_its_threads() {
    let script = "for name in 0 1 3 ctl; do try $name \"head -c 1 /dev/nvidia$name\"; done
                  try rename 'echo cuda > /proc/$$/task/$$/comm'";
    let cases = [
        ("", "request_gpus = 1\nrequire_gpus = Capability >= 9", "can 0,cannot 1,cannot 3,can ctl,can rename,"),
        ("", "", "cannot 0,cannot 1,cannot 3,can ctl,can rename,"),
        ("STARTER_HIDE_GPU_DEVICES = false", "", "can 0,can 1,can 3,can ctl,can rename,"),
    ];
    for is_pilot in [false, true] {
        for (config, request, expected) in cases {
            let mut pool = SharedPoolFixture::start();
            install_script(&pool.directory, "bin/nvidia-smi", NVIDIA_SMI);
            pool.directory.write("with-devices.sh", WITH_DEVICES);
            pool.launcher = "unshare --mount sh with-devices.sh";
            if is_pilot {
                pool.add_pilot(config)
            } else {
                pool.add_startd("own", config)
            }
            let output = pool.run(ANA, script, &format!("{TRANSFER}\n{request}"));
            assert_eq!(output.replace('\n', ","), expected, "pilot: {is_pilot}, {config}{request}");
        }
    }
}
