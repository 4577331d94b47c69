//! GPUs, with a mock `nvidia-smi`, and containers, with each real runtime.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;

use crate::harness::{AWAIT_GO, Process, TestDirectory, assert_contains, wait_until};

/// A small GPU, a large one, one that reports few properties, and one in MIG mode.
pub const NVIDIA_SMI: &str = r#"
case "$1" in
*compute_cap) printf '%s\n' 'GPU-aaaaaaaa-1, 7.5' 'GPU-bbbbbbbb-2, 9.0' 'GPU-cccccccc-3, [N/A]' 'GPU-dddddddd-4, 8.0' ;;
--query-gpu=*) printf '%s\n' \
    'GPU-aaaaaaaa-1, 00000000:3B:00.0, 550.54.15, 15360, Enabled, [N/A], Tesla T4' \
    'GPU-bbbbbbbb-2, 00000000:5E:00.0, 550.54.15, 81559, Enabled, Disabled, NVIDIA H100, 80GB' \
    'GPU-cccccccc-3, 00000000:86:00.0, 550.54.15, [N/A], [N/A], [N/A], NVIDIA GB10' \
    'GPU-dddddddd-4, 00000000:AF:00.0, 550.54.15, 40960, Enabled, Enabled, NVIDIA A100' ;;
-L) printf '%s\n' 'GPU 0: Tesla T4 (UUID: GPU-aaaaaaaa-1)' 'GPU 3: NVIDIA A100 (UUID: GPU-dddddddd-4)' \
    '  MIG 3g.20gb     Device  0: (UUID: MIG-eeeeeeee-5)' '  MIG 1g.5gb+me   Device  1: (UUID: MIG-ffffffff-6)' ;;
-q) printf '    GPU UUID  : %s\n    Minor Number  : %s\n' GPU-aaaaaaaa-1 1 GPU-bbbbbbbb-2 0 GPU-cccccccc-3 N/A GPU-dddddddd-4 3 ;;
*) echo '| NVIDIA-SMI 550.54.15    Driver Version: 550.54.15    CUDA Version: 12.4     |' ;;
esac"#;
const REQUEST_LARGE_GPU: &str = "request_gpus = 1\nrequire_gpus = Capability >= 9";

pub fn install_script(directory: &TestDirectory, name: &str, script: &str) {
    // `cp` avoids ETXTBSY: a file that this process wrote may still be open in a child that another thread is spawning.
    directory.write("script", &format!("#!/bin/sh\n{script}\n"));
    directory.run_ok(&format!("cp script {name}"));
    fs::set_permissions(directory.path(name), fs::Permissions::from_mode(0o755)).unwrap();
}

fn start_pool_with_env(directory: &TestDirectory, variables: &str) -> Process {
    let pool = directory.start(&format!("env {variables} kuntur pool --config pool.conf --log-level error"));
    directory.wait_until_ready();
    pool
}

fn create_gpu_directory(script: &str) -> TestDirectory {
    let directory = TestDirectory::new();
    install_script(&directory, "bin/nvidia-smi", script);
    directory.configure("NUM_CPUS = 4\nPODMAN =\nSINGULARITY =");
    directory
}

#[test]
fn gpus_are_discovered_and_advertised() {
    let directory = create_gpu_directory(NVIDIA_SMI);
    let _pool = directory.start_pool();
    let evaluate = |expression: &str| directory.run_ok(&format!("kuntur status -af '{expression}'")).trim().to_owned();
    #[rustfmt::skip]
    let cases = [
        ("Id", "GPU-cccccccc;MIG-ffffffff-6;GPU-aaaaaaaa;MIG-eeeeeeee-5;GPU-bbbbbbbb"),
        ("GlobalMemoryMb ?: 0", "0;4768;15360;19073;81559"),
        ("int(10 * (Capability ?: 0))", "0;80;75;80;90"),
        ("DeviceName", "NVIDIA GB10;NVIDIA A100 MIG 1g.5gb+me;Tesla T4;NVIDIA A100 MIG 3g.20gb;NVIDIA H100, 80GB"),
    ];
    for (property, expected) in cases {
        assert_eq!(evaluate(&format!("join(\";\", evalInEachContext({property}, AvailableGPUs))")), expected);
    }
    let common = "GPUs GPUs_DriverVersion GPUs_MaxSupportedVersion GPUs_Capability GPUs_GPU_aaaaaaaa.DevicePciBusId";
    assert_eq!(directory.run_ok(&format!("kuntur status -af {common}")), "5 12.4 12040 undefined 0000:3B:00.0\n");
}

#[test]
fn only_visible_gpus_are_advertised() {
    let old_driver = format!("case $1 in *compute_cap) exit 2;; esac{NVIDIA_SMI}");
    #[rustfmt::skip]
    let cases = [
        (NVIDIA_SMI, "CUDA_VISIBLE_DEVICES=1,MIG-ff,9,0", "", "2 MIG-ffffffff-6,GPU-bbbbbbbb"),
        (NVIDIA_SMI, "CUDA_VISIBLE_DEVICES=", "", "0 undefined"),
        (NVIDIA_SMI, "SLURM_JOB_ID=7", "", "0 undefined"),
        (NVIDIA_SMI, "SLURM_JOB_ID=7 CUDA_VISIBLE_DEVICES=1", "", "1 GPU-bbbbbbbb"),
        (NVIDIA_SMI, "SLURM_JOB_ID=7 SLURM_JOB_GPUS=0,1 SLURM_STEP_GPUS=0", "", "1 GPU-aaaaaaaa"),
        (&old_driver, "CUDA_VISIBLE_DEVICES=GPU-aaaaaaaa-1", "", "1 GPU-aaaaaaaa"),
        ("echo 'NVIDIA-SMI has failed'; exit 9", "", "", "0 undefined"),
        ("exec sleep 600", "", "DISCOVERY_TIMEOUT = 0.1", "0 undefined"),
    ];
    for (script, variables, config, expected) in cases {
        let directory = create_gpu_directory(script);
        directory.configure(config);
        let _pool = start_pool_with_env(&directory, variables);
        assert_eq!(directory.run_ok("kuntur status -af GPUs AssignedGPUs").trim(), expected, "{variables}");
    }
}

#[test]
fn jobs_on_mixed_gpus_each_get_one_that_meets_require_gpus() {
    let directory = create_gpu_directory(NVIDIA_SMI);
    directory.configure("MACHINE_RESOURCE_GPUs = GPU-aaaaaaaa, GPU-bbbbbbbb\nRANK = TARGET.JobPrio > 5");
    let _pool = directory.start_pool();
    let script = format!("echo \"$1 $CUDA_VISIBLE_DEVICES.\" >> assignments; {AWAIT_GO}");
    let no_gpus = "request_gpus = 0\nenvironment = CUDA_VISIBLE_DEVICES=0";
    directory
        .write_submit_file(&script, &format!("{no_gpus}\nqueue\n{REQUEST_LARGE_GPU}\nqueue 2\nrequire_gpus =\nqueue"));
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("sort assignments", "0 .\n1 GPU-bbbbbbbb.\n3 GPU-aaaaaaaa.\n");
    directory.wait_until("kuntur q 1.2 -af WaitingCode", "busy\n");

    // Only one of the three jobs has the large GPU, and it is not the newest.
    directory
        .write_submit_file(&script, &format!("{REQUEST_LARGE_GPU}\npriority = 9\narguments = job.sh urgent\nqueue"));
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("tail -n 1 assignments", "urgent GPU-bbbbbbbb.\n");
    assert_eq!(directory.run_ok("kuntur q 1 -af NumVacates"), "0\n1\n0\n0\n");
    directory.write("go", "");
    directory.wait_until("kuntur q -af ProcId", "");
    assert_eq!(directory.run_ok("tail -n 2 assignments"), "1 GPU-bbbbbbbb.\n2 GPU-bbbbbbbb.\n");
}

#[test]
fn compute_instances_split_the_memory_that_they_share() {
    let directory =
        create_gpu_directory(&NVIDIA_SMI.replace("MIG 3g.20gb", "MIG 2c.3g.20gb").replace("1g.5gb+me", "1c.3g.20gb"));
    directory.configure("MACHINE_RESOURCE_GPUs = MIG-e, MIG-f");
    let _pool = directory.start_pool();
    assert_eq!(
        directory.run_ok("kuntur status -af 'evalInEachContext(GlobalMemoryMb, AvailableGPUs)'"),
        "{ 6357,12715 }\n"
    );
}

#[test]
fn a_job_with_several_gpus_gets_no_mig_instance() {
    let directory = create_gpu_directory(NVIDIA_SMI);
    let _pool = directory.start_pool();
    // Four devices meet the first job's condition, and two of those are whole GPUs. The machine has three whole GPUs.
    let jobs = "request_gpus = 3\nrequire_gpus = Capability > 7\nqueue\nrequest_gpus = 2\nqueue\nrequire_gpus =\nqueue\n\
        request_gpus = 1\nqueue 2";
    directory.write_submit_file(&format!("echo $1 $CUDA_VISIBLE_DEVICES >> assignments; {AWAIT_GO}"), jobs);
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("sort assignments", "1 GPU-aaaaaaaa,GPU-bbbbbbbb\n3 GPU-cccccccc\n4 MIG-ffffffff-6\n");
    directory.write("go", "");
    directory.wait_until("kuntur q -af ProcId WaitingCode", "0 not-admitted\n");
    directory.wait_until("grep ^2 assignments | grep -c MIG", "0\n");
}

#[test]
fn a_job_that_is_stopped_for_memory_still_returns_its_output() {
    let directory = TestDirectory::new();
    directory.configure("use POLICY : Hold_If_Memory_Exceeded");
    let _pool = directory.start_pool();
    let transfer = "should_transfer_files = YES\ntransfer_input_files = job.sh\noutput = out\nerror = err";
    directory.write_submit_file(
        "echo so far; echo alas >&2; dd if=/dev/zero bs=200M count=1 | sleep 60",
        &format!("{transfer}\nqueue"),
    );
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("kuntur q -af HoldReasonCode HoldReasonSubCode", "34 102\n");
    assert_contains(
        &directory.run_ok("kuntur q -af HoldReason"),
        "MiB of memory, but it requested 128 MiB; try request_memory = ",
    );
    assert_eq!([directory.read("out"), directory.read("err")], ["so far\n", "alas\n"]);
}

#[test]
fn a_job_without_transfer_runs_in_its_remote_iwd() {
    let directory = TestDirectory::new();
    let remote_iwd = directory.path("tmp").display().to_string();
    directory.write_submit_file(
        "",
        &format!("executable = /bin/pwd\narguments =\noutput = out\n+RemoteIwd = \"{remote_iwd}\"\nqueue"),
    );
    directory.run_ok("kuntur run job.sub");
    assert_eq!(directory.read("out").trim(), remote_iwd);
}

/// A test directory with one container runtime configured, and a BusyBox root file system in `image`.
struct ContainerFixture {
    directory: TestDirectory,
    /// The submit command that names the image.
    image: String,
    /// A submit command that names a nonexistent image.
    missing_image: String,
    /// The shell command that lists remaining containers.
    listing_command: &'static str,
}

/// Returns the paths of `programs`. Panics if one is not installed.
pub fn find_programs<const N: usize>(programs: [&str; N]) -> [String; N] {
    let directory = TestDirectory::new();
    programs
        .map(|name| directory.run_ok(&format!("PATH=$PATH:/opt/apptainer/bin; command -v {name}")).trim().to_owned())
}

fn create_image_directory(busybox: &str, config: &str) -> TestDirectory {
    let directory = TestDirectory::new();
    directory.configure(&format!("PODMAN =\nSINGULARITY =\n{config}"));
    directory.run_ok(&format!(
        "mkdir -p image/bin image/dev image/proc image/sys image/tmp && cp {busybox} image/bin && echo inside > image/mark && cd image/bin && \
         for name in sh cat sleep seq echo; do ln -s busybox $name; done"
    ));
    directory
}

/// Sets up Podman with a private image store that has the image, and a mock registry that has none.
fn create_podman_fixture(podman: &str, busybox: &str, config: &str) -> ContainerFixture {
    let directory = create_image_directory(busybox, config);
    let store = directory.path("store").display().to_string();
    install_script(
        &directory,
        "bin/podman",
        &format!(
            "echo \"$@\" >> {store}.log; exec {podman} --root {store} --runroot {store}-run --storage-driver vfs \"$@\""
        ),
    );
    directory.run_ok("tar -C image -c . | podman import --quiet --change 'ENTRYPOINT [\"cat\"]' - localhost/box");
    let registry = TcpListener::bind("127.0.0.1:0").unwrap();
    let missing_image = format!("docker_image = {}/missing", registry.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in registry.incoming().flatten() {
            let _ = client.read(&mut [0; 4096]).and_then(|_| client.write_all(b"HTTP/1.0 404 Not Found\r\n\r\n"));
        }
    });
    ContainerFixture {
        directory,
        image: "container_image = docker://localhost/box".into(),
        missing_image,
        listing_command: "podman ps --all --quiet",
    }
}

#[test]
#[ignore = "needs root, Apptainer and BusyBox"]
fn apptainer_runs_jobs() {
    let [apptainer, busybox] = find_programs(["apptainer", "busybox"]);
    let directory = create_image_directory(&busybox, &format!("SINGULARITY = {apptainer}"));
    directory.run_ok(&format!("{apptainer} --silent build box.sif image"));
    let [image, missing_image] =
        ["box.sif", "missing.sif"].map(|name| format!("container_image = {}", directory.path(name).display()));
    // Apptainer keeps no list of containers, so list the processes that mount the test directory or have the image open.
    let listing_command = r#"grep -ls "$PWD" /proc/[0-9]*/mountinfo; find /proc/[0-9]*/fd -lname "$PWD/box.sif""#;
    let fixture = ContainerFixture { directory, image, missing_image, listing_command };
    fixture.assert_runs_directory_image();
    fixture.assert_all_features("true true true true true\n", "undefined 10");
}

#[test]
#[ignore = "needs root, Apptainer and BusyBox"]
fn the_machine_chooses_an_apptainer_container() {
    let [apptainer, busybox] = find_programs(["apptainer", "busybox"]);
    let directory = create_image_directory(&busybox, &format!("SINGULARITY = {apptainer}"));
    install_script(&directory, "wrapper", "echo $1 >> $(dirname $0)/wrapped; exec \"$@\"");
    directory.configure(&format!("USER_JOB_WRAPPER = {}", directory.path("wrapper").display()));
    assert_machine_chooses_container(&directory);
    assert_contains(&directory.read("wrapped"), &apptainer);
}

#[test]
#[ignore = "needs root, Podman and BusyBox"]
fn the_machine_chooses_a_podman_container() {
    let [podman, busybox] = find_programs(["podman", "busybox"]);
    assert_machine_chooses_container(&create_podman_fixture(&podman, &busybox, "PODMAN = podman").directory);
}

fn assert_machine_chooses_container(directory: &TestDirectory) {
    let root = directory.path("").display().to_string();
    directory.run_ok("mkdir site && echo bound > site/mark && cp -a image other && echo other > other/mark");
    directory.configure(&format!(
        "SINGULARITY_JOB = TARGET.Native =!= true\nSINGULARITY_TARGET_DIR = /srv
         SINGULARITY_IMAGE_EXPR = TARGET.SingularityImage ?: \"{root}default\"
         SINGULARITY_BIND_EXPR = \"{root}site:/site:ro, {root}absent\""
    ));
    let _pool = directory.start_pool();
    directory.wait_until("kuntur status -af HasContainer", "true\n");
    let script = "#!/bin/sh\ncat /mark /site/mark; echo $TMPDIR; echo > /site/written; exit 0";
    install_script(directory, "job.sh", script);
    let jobs =
        format!("queue\n+SingularityImage = \"{root}other\"\nqueue\n+SingularityImage = \"{root}absent\"\nqueue");
    let lines = "executable = job.sh\nshould_transfer_files = YES\nrequest_disk = 1M\noutput = out.$(Process)";
    directory.write("job.sub", &format!("{lines}\n{jobs}\n+Native = true\nqueue"));
    directory.run_ok("kuntur submit job.sub");

    // An image that the job named holds the job, and one that the machine lacks for every job does not.
    directory.wait_until("kuntur q 1.2 -af HoldReasonCode", "6\n");
    directory.wait_until("kuntur q 1.0 -af LastFailedStartReason | cut -c -33", "cannot use SINGULARITY_IMAGE_EXPR\n");
    directory.run_ok("mv image default");
    directory.wait_until("kuntur q -af ProcId", "2\n");
    assert_eq!(directory.run_ok("cat out.0 out.1; ls site"), "inside\nbound\n/srv\nother\nbound\n/srv\nmark\n");
    assert_contains(&directory.read("out.3"), "/execute/");
}

#[test]
#[ignore = "needs root, Podman and BusyBox"]
fn docker_volumes_are_mounted_if_their_conditions_are_true() {
    let [podman, busybox] = find_programs(["podman", "busybox"]);
    let directory = create_podman_fixture(&podman, &busybox, "PODMAN = podman").directory;
    let site = directory.path("site").display().to_string();
    directory.run_ok("mkdir site && echo bound > site/mark");
    directory.configure(&format!(
        "DOCKER_MOUNT_VOLUMES = A, B\nDOCKER_VOLUME_DIR_A = {site}:/a:ro,slave\nDOCKER_VOLUME_DIR_B = {site}:/b
         DOCKER_VOLUME_DIR_B_MOUNT_IF = ProcId == 1"
    ));
    let lines = "docker_image = localhost/box\narguments = /a/mark /b/mark\nrequest_disk = 1M\noutput = out.$(Process)";
    directory.write("job.sub", &format!("{lines}\nqueue 2"));
    directory.run_ok("KUNTUR_CONFIG=pool.conf kuntur run job.sub || true");
    assert_eq!([directory.read("out.0"), directory.read("out.1")], ["bound\n", "bound\nbound\n"]);
    assert_contains(&directory.read("store.log"), "\"destination=/a\",readonly,bind-propagation=rslave");
}

#[test]
#[ignore = "needs root, Podman and BusyBox"]
fn podman_runs_jobs() {
    let [podman, busybox] = find_programs(["podman", "busybox"]);
    let fixture = create_podman_fixture(&podman, &busybox, "PODMAN = podman");
    fixture.assert_runs_directory_image();
    for program in ["executable = /mark\ntransfer_executable = false", "arguments = /mark"] {
        let lines = format!("docker_image = localhost/box\n{program}\nrequest_disk = 1M\noutput = own\nqueue");
        fixture.directory.write("own.sub", &lines);
        fixture.directory.run_ok("rm -f own; KUNTUR_CONFIG=pool.conf kuntur run own.sub");
        assert_eq!(fixture.directory.read("own"), "inside\n", "{program}");
    }
    fixture.assert_all_features("true true true undefined undefined\n", "138 undefined");
}

/// The pool gets its own cgroup in the host's v2 hierarchy. Plain files mock the memory controller, which the host may
/// have bound to v1.
#[test]
#[ignore = "needs root, Podman and BusyBox"]
fn podmans_containers_are_in_the_jobs_cgroup() {
    let [podman, busybox] = find_programs(["podman", "busybox"]);
    let fixture = create_podman_fixture(&podman, &busybox, "PODMAN = podman\nENFORCE_MEMORY = false");
    let cgroup = format!("kuntur-test-{}", fastrand::u64(..));
    let script = format!(
        "set -e; mount -t cgroup2 none /sys/fs/cgroup; own=/sys/fs/cgroup/{cgroup}; mkdir $own
         echo memory > controllers; mount --bind controllers $own/cgroup.controllers
         touch subtree; mount --bind subtree $own/cgroup.subtree_control
         trap 'find $own -depth -type d -exec rmdir {{}} +' EXIT
         sh -c \"echo 0 > $own/cgroup.procs; exec kuntur run --config pool.conf job.sub\""
    );
    fixture.directory.write("run.sh", &script);
    install_script(&fixture.directory, "job", "while [ ! -e go ]; do echo $$ > pid; sleep 0.1; done");
    let lines = "executable = job\nrequest_disk = 1M\nshould_transfer_files = NO";
    fixture.directory.write("job.sub", &format!("{lines}\n{}\nqueue", fixture.image));
    let mut run = fixture.directory.start("timeout 120 unshare --mount sh run.sh");
    fixture.directory.wait_until(&format!("grep -c '^0::/{cgroup}/job_.*/container' /proc/$(cat pid)/cgroup"), "1\n");
    fixture.directory.write("go", "");
    assert_eq!(run.wait_for_exit(), Some(0));
}

/// The engine is Podman's emulation of the Docker API.
#[test]
#[ignore = "needs root, Docker's client, Podman and BusyBox"]
fn dockers_client_runs_jobs_once_it_has_an_engine() {
    let [docker, podman, busybox] = find_programs(["docker", "podman", "busybox"]);
    let fixture = create_podman_fixture(&podman, &busybox, "DOCKER = docker");
    let directory = &fixture.directory;
    let socket = format!("unix://{}", fixture.directory.path("engine").display());
    // The emulation enforces a memory limit but never sets OOMKilled, so the wrapper tests for SIGKILL's exit code
    // instead.
    let rewrite = r#"[ "$2" = inspect ] && set -- "$1" "$2" "$(echo "$3" | sed 's/.State.OOMKilled/eq .State.ExitCode 137/')" "$4""#;
    install_script(directory, "bin/docker", &format!("{rewrite}\nexec {docker} --host {socket} \"$@\""));
    let pool = directory.start_pool();
    directory.wait_until(
        "kuntur status -af 'isString(DockerProblem)' HasDocker HasContainer DockerVersion",
        "true undefined undefined undefined\n",
    );
    pool.stop(Signal::SIGTERM);

    let _engine = directory.start(&format!("podman system service --time 0 {socket} 2> /dev/null"));
    wait_until(|| directory.run_unchecked("docker ps").status.success(), true);
    fixture.assert_all_features("true true undefined undefined undefined\n", "138 undefined");

    let _pool = directory.start_pool();
    fixture.submit("busybox dd if=/dev/zero of=/dev/null bs=400M count=1", "request_memory = 100M");
    directory.wait_until("kuntur q -constraint 'JobStatus == 5' -af HoldReasonCode HoldReasonSubCode", "34 102\n");
}

impl ContainerFixture {
    /// Podman's Docker emulation accepts no comma or quote in a path, and does not report why a start failed.
    fn uses_docker_emulation(&self) -> bool {
        self.directory.path("engine").exists()
    }

    fn submit(&self, script: &str, lines: &str) {
        install_script(&self.directory, "job", script);
        let head = format!("executable = job\n{}\nrequest_disk = 1M\nshould_transfer_files = NO", self.image);
        self.directory.write("job.sub", &format!("{head}\noutput = out\nerror = err\n{lines}\nqueue"));
        self.directory.run_ok("KEY='first\nhush' kuntur submit job.sub");
    }

    /// Runs a job and returns its `ExitCode` and `ExitSignal`.
    fn run(&self, script: &str, lines: &str) -> String {
        self.submit(script, lines);
        self.directory.wait_until("kuntur q -constraint 'JobStatus != 5' -af JobStatus", "");
        assert_eq!(self.directory.run_ok("kuntur q -af HoldReason"), "");
        self.directory.run_ok("kuntur history -limit 1 -af ExitCode ExitSignal").trim().to_owned()
    }

    /// `kuntur run` starts a temporary pool, so the job has to wait for the runtime probe.
    fn assert_runs_directory_image(&self) {
        let image = format!("container_image = {}/\nrequest_disk = 1M", self.directory.path("image").display());
        let program = "executable = cat\ntransfer_executable = false\narguments = /mark\noutput = out";
        self.directory.write("job.sub", &format!("{image}\n{program}\nqueue"));
        self.directory.run_ok("KUNTUR_CONFIG=pool.conf kuntur run job.sub");
        assert_eq!(self.directory.read("out"), "inside\n");
    }

    fn assert_all_features(&self, expected_capabilities: &str, expected_signal_exit: &str) {
        let pool = self.directory.start_pool();
        self.directory.wait_until(
            "kuntur status -af HasContainer HasDocker HasSandboxImage HasSIF HasSingularity",
            expected_capabilities,
        );
        self.assert_runs_without_transfer();
        self.assert_runs_with_transfer();
        self.assert_variables_are_not_on_command_lines();
        assert_eq!(self.run("kill -USR1 $$; sleep 60", ""), expected_signal_exit);
        assert_eq!([125, 255].map(|code| self.run(&format!("exit {code}"), "")), ["125 undefined", "255 undefined"]);
        self.assert_failed_start_holds_job();
        self.assert_cleans_up(pool);
    }

    fn assert_runs_without_transfer(&self) {
        let initial_directory = self.directory.path(if self.uses_docker_emulation() { "a b" } else { "a,\"b\":c" });
        fs::create_dir(&initial_directory).unwrap();
        fs::write(initial_directory.join("in"), "fed\n").unwrap();
        let variables =
            "environment = \"A='$(DOLLAR)(id) \"\"x' APPTAINER_BIND=/nowhere DOCKER_HOST=x CONTAINER_CONNECTION=x\"";
        let lines =
            format!("initialdir = {}\ninput = in\narguments = --help\n{variables}", initial_directory.display());
        let script = r#"cat /mark -; echo "$A $1 $OMP_NUM_THREADS"; echo warning >&2; test -s "$_CONDOR_JOB_AD" && echo > made; exit 3"#;
        assert_eq!(self.run(script, &lines), "3 undefined");
        let read = |name| fs::read_to_string(initial_directory.join(name)).unwrap();
        assert_eq!(["out", "err", "made"].map(read), ["inside\nfed\n$(id) \"x --help 1\n", "warning\n", "\n"]);
    }

    fn assert_runs_with_transfer(&self) {
        let lines = "should_transfer_files = YES\ntransfer_input_files = pool.conf\ncontainer_target_dir = /srv";
        let script = "test -s pool.conf && echo $0 $PWD $HOME $TMPDIR $_CONDOR_MACHINE_AD > result";
        assert_eq!(self.run(script, lines), "0 undefined");
        assert_eq!(self.directory.read("result"), "/srv/job /srv /srv /srv /srv/.machine.ad\n");
    }

    fn assert_variables_are_not_on_command_lines(&self) {
        assert_eq!(self.run(r#"echo "$KEY""#, "getenv = KEY"), "0 undefined");
        assert_eq!(self.directory.read("out"), "first\nhush\n");
        assert!(!self.directory.read("store.log").contains("hush"));
    }

    fn assert_failed_start_holds_job(&self) {
        let cases = [
            (format!("container_image =\n{}\nerror = /dev/null", self.missing_image), "missing"),
            (
                "executable = absent\ntransfer_executable = false".to_owned(),
                if self.uses_docker_emulation() { "Docker" } else { "absent" },
            ),
            ("+ContainerImage = \"docker://--privileged\"".to_owned(), "it is not a valid image name"),
        ];
        for (lines, expected) in cases {
            self.submit("", &lines);
            self.directory.wait_until("kuntur q -af HoldReasonCode", "6\n");
            assert_contains(&self.directory.run_ok("kuntur q -af HoldReason"), expected);
            self.directory.run_ok("kuntur rm -all");
            self.directory.wait_until("kuntur q -af ProcId", "");
        }
    }

    fn assert_cleans_up(&self, pool: Process) {
        let start = |lines| {
            self.directory.write("pids", "");
            self.submit("trap 'echo warned > last' TERM; sleep 600 & echo $! >> pids; echo $$ >> pids; wait", lines);
            wait_until(|| self.directory.count_live_jobs(), 2);
            assert!(
                !self.directory.run_unchecked(self.listing_command).stdout.is_empty(),
                "the running container is not listed"
            );
        };
        let wait_until_cleaned_up = || {
            wait_until(|| self.directory.count_live_jobs(), 0);
            self.directory.wait_until(self.listing_command, "");
        };
        for lines in ["", "kill_sig = SIGKILL"] {
            start(lines);
            self.directory.run_ok("kuntur rm -all");
            wait_until_cleaned_up();
            self.directory.wait_until("kuntur q -af ProcId", "");
            assert_eq!(
                self.directory.run_ok("cat last 2> /dev/null; rm -f last"),
                if lines.is_empty() { "warned\n" } else { "" }
            );
        }
        start("");
        pool.stop(Signal::SIGKILL);
        wait_until_cleaned_up();
    }
}
