//! Command lines for the container runtimes. Text from a job appears only as an option's value or after the image name.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::Signal;
use nix::unistd::{getegid, geteuid};
use serde::{Deserialize, Serialize};

use super::{Launch, Privileges, cgroup};
use crate::limits::ResourceLimits;

/// The subdirectory of the scratch directory that backs Apptainer's `/tmp`.
pub const APPTAINER_WORK_DIRECTORY: &str = ".container";
/// The mount point for a program that is outside the working directory.
const PROGRAM_MOUNT_DIRECTORY: &str = "/.kuntur";
/// Docker and Podman reject an environment file with a line of 64 KiB or more.
const MAX_ENV_FILE_LINE: usize = 60 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ContainerRuntime {
    Apptainer,
    Podman,
    Docker,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Image {
    /// The image name, without `docker://`.
    Registry(String),
    Sif(String),
    Directory(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Container {
    pub runtime: ContainerRuntime,
    pub tool: PathBuf,
    pub image: Image,
    /// Whether the machine chose the image for all jobs, so that its absence is not the job's fault.
    pub is_machine_image: bool,
    /// The scratch directory on the host. `inner_scratch` is its path in the container.
    pub scratch: PathBuf,
    pub inner_scratch: PathBuf,
    /// Additional bind mounts.
    pub binds: Vec<Mount>,
    /// Bind mounts that are skipped if their source does not exist.
    pub optional_binds: Vec<Mount>,
    /// Whether the program is a host file that must be mounted, rather than a file in the image.
    pub mounts_program: bool,
    pub keeps_entrypoint: bool,
    /// The UUIDs of its GPUs, or `all`.
    pub gpus: Vec<String>,

    /// The size of `/dev/shm`, for runtimes whose default is small.
    pub shared_memory_mib: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    source: PathBuf,
    destination: PathBuf,
    is_writable: bool,
    /// Whether file systems that the host later mounts below `source` appear in the container.
    receives_mounts: bool,
}

impl Mount {
    pub fn at_same_path(path: &Path, is_writable: bool) -> Mount {
        Mount { source: path.into(), destination: path.into(), is_writable, receives_mounts: false }
    }

    /// Parses `SOURCE[:DESTINATION[:OPTIONS]]`, with absolute paths. The options are `ro`, `rw`, `slave` and `rslave`.
    pub fn parse(text: &str) -> Option<Mount> {
        let mut fields = text.splitn(3, ':');
        let mut mount = Mount::at_same_path(Path::new(fields.next()?), true);
        mount.destination = fields.next().map_or(mount.destination, PathBuf::from);
        for option in fields.flat_map(|options| options.split(',')) {
            match option {
                "ro" | "rw" => mount.is_writable = option == "rw",
                "slave" | "rslave" => mount.receives_mounts = true,
                _ => return None,
            }
        }
        (mount.source.is_absolute() && mount.destination.is_absolute()).then_some(mount)
    }

    /// Formats the `--mount` option, whose value all three runtimes parse as CSV.
    fn to_option(&self, runtime: ContainerRuntime) -> String {
        let [source, destination] =
            [&self.source, &self.destination].map(|path| format_path(path).replace('"', "\"\""));
        let mode = if self.is_writable { "" } else { ",readonly" };
        // Apptainer rejects the option, and sets the propagation of all mounts in its own configuration.
        let sets_propagation = self.receives_mounts && runtime != ContainerRuntime::Apptainer;
        let propagation = if sets_propagation { ",bind-propagation=rslave" } else { "" };
        format!("--mount=type=bind,\"source={source}\",\"destination={destination}\"{mode}{propagation}")
    }
}

impl Container {
    /// Builds a runtime command. It does not get the job's environment, because runtimes read options from variables.
    fn build_command(
        &self,
        program: &OsStr,
        privileges: &Privileges,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Command {
        let mut command = privileges.build_tool_command(program);
        command.envs(privileges.is_confined().then_some(("HOME", &self.scratch)));
        // With systemd's manager, Podman moves itself and the container to scopes of their own.
        command.args((self.runtime == ContainerRuntime::Podman).then_some("--cgroup-manager=cgroupfs"));
        command.args(arguments).env(super::scratch::ENVIRONMENT_VARIABLE, &self.scratch).current_dir("/");
        command.stdin(Stdio::null()).stdout(Stdio::null());
        command
    }

    /// Builds a Podman or Docker command that applies `subcommand` to this container.
    pub fn build_engine_command(&self, subcommand: &[&str]) -> Command {
        self.build_command(
            self.tool.as_os_str(),
            &Privileges::Daemon,
            subcommand.iter().copied().chain([format_container_name(&self.scratch).as_str()]),
        )
    }

    /// Sends `signal` through Podman or Docker, and returns true on success. Signalling the attached client could kill
    /// the client instead.
    pub fn send_signal(&self, signal: Signal) -> bool {
        let subcommand: &[&str] = match (signal, self.runtime) {
            (Signal::SIGSTOP, ContainerRuntime::Docker) => &["pause"],
            (Signal::SIGCONT, ContainerRuntime::Docker) => &["unpause"],
            // Podman's processes are the starter's own descendants.
            (Signal::SIGSTOP | Signal::SIGCONT, _) => return false,
            _ => &["kill", "--signal", signal.as_str()],
        };
        self.build_engine_command(subcommand).output().is_ok_and(|output| output.status.success())
    }

    /// Removes the container. Docker's processes are not the starter's descendants, so killing those does not stop it.
    pub fn remove(&self) {
        if self.runtime != ContainerRuntime::Apptainer {
            let _ = self.build_engine_command(&["rm", "--force", "--volumes"]).output();
        }
    }

    /// Builds the command that runs the job with Apptainer.
    pub fn build_apptainer_command(&self, launch: &Launch) -> Command {
        let subcommand = if self.keeps_entrypoint { "run" } else { "exec" };
        let create_command = |program: &OsStr| self.build_command(program, &launch.privileges, None::<&str>);
        let mut command = launch.wrap_program(self.tool.as_os_str(), create_command);
        command.args(["--silent", "--nocolor", subcommand, "--contain", "--cleanenv", "--no-eval", "--no-privs"]);
        // Apptainer's home mount would be hidden by its `/tmp` mount if the scratch directory is under `/tmp`.
        command.args([
            &format!("--home={}:{}", format_path(&self.scratch), format_path(&self.inner_scratch)),
            "--no-mount=home",
        ]);
        let work_directory = self.scratch.join(APPTAINER_WORK_DIRECTORY);
        command.arg(format!("--workdir={}", format_path(&work_directory)));
        if launch.privileges.is_confined() {
            // Keep downloaded and unpacked images private to the job, and delete them with its scratch directory.
            command.envs(["APPTAINER_CACHEDIR", "APPTAINER_TMPDIR"].map(|name| (name, &work_directory)));
        }
        command
            .arg(format!("--pwd={}", format_path(&self.to_container_path(&launch.iwd))))
            .args((!self.gpus.is_empty()).then_some("--nv"));
        let variables = get_variables(launch).filter(|(name, _)| name != "HOME");
        command.envs(variables.map(|(name, value)| (format!("APPTAINERENV_{name}"), value)));
        command.args(self.format_mounts_and_program(launch));
        command
    }

    /// Builds the Podman or Docker `create` command and its stdin. Variables are passed on stdin because every user can
    /// read a command line. A multi-line or oversized value is passed through the runtime's own environment.
    pub fn build_create_command(&self, launch: &Launch) -> (Command, String) {
        let mut command = self.build_command(
            self.tool.as_os_str(),
            &launch.privileges,
            ["create", "--interactive", "--log-driver=none", "--env-file=/dev/stdin"],
        );
        command.arg(format!("--name={}", format_container_name(&self.scratch)));
        command.arg(format!("--label={}", format_label(self.scratch.parent().unwrap_or(&self.scratch))));
        // As PID 1 of its own namespace, the program would ignore most signals.
        command.args([
            "--pid=host",
            "--network=host",
            "--cap-drop=all",
            &format!("--shm-size={}m", self.shared_memory_mib),
        ]);
        command.args(["--security-opt=no-new-privileges", "--security-opt=label=disable"]).args(format_ulimits());
        command.arg(format!("--workdir={}", format_path(&self.to_container_path(&launch.iwd))));
        command.args((!self.keeps_entrypoint).then_some("--entrypoint="));
        if self.runtime == ContainerRuntime::Podman {
            // Root in a rootless Podman container maps to the invoking user.
            command.args(["--user=0:0", "--http-proxy=false"]);
            command.args(launch.umask.get_bits().map(|bits| format!("--umask={bits:04o}")));
            command.args(self.gpus.iter().map(|gpu| format!("--device=nvidia.com/gpu={gpu}")));
            // Its default limit on processes would need a controller that the job's cgroup lacks.
            command.args(["--cgroups=no-conmon", "--pids-limit=-1"]);
            let parent = launch.cgroup.as_ref().map(|path| cgroup::get_hierarchy_path(path).join("container"));
            command.args(parent.map(|parent| format!("--cgroup-parent={}", format_path(&parent))));
            command.args(matches!(self.image, Image::Directory(_)).then_some("--rootfs"));
        } else {
            command.arg(format!("--user={}:{}", geteuid(), getegid()));
            command.args(self.format_docker_limits(launch.limits));
        }
        let mut input = String::new();
        for (name, value) in get_variables(launch) {
            if value.contains(['\n', '\r']) || name.len() + value.len() > MAX_ENV_FILE_LINE {
                command.arg(format!("--env={name}")).env(name, value);
            } else {
                input.push_str(&format!("{name}={value}\n"));
            }
        }
        command.args(self.format_mounts_and_program(launch));
        (command, input)
    }

    fn format_docker_limits(&self, limits: ResourceLimits) -> Vec<String> {
        let mut options = match &self.gpus[..] {
            [] => Vec::new(),
            [all] if all == "all" => vec!["--gpus=all".to_owned()],
            // The value is a line of CSV.
            uuids => vec![format!("--gpus=\"device={}\"", uuids.join(","))],
        };
        if let Some(mib) = limits.memory_mib {
            // `--memory-swap` counts memory too, so an equal value allows no swap.
            options.extend([format!("--memory={mib}m"), format!("--memory-swap={mib}m")]);
        }
        if limits.has_cpu_quota {
            options.push(format!("--cpu-quota={}", limits.cores.max(1) * cgroup::PERIOD_MICROSECONDS));
        }
        options
    }

    /// Returns the trailing arguments for all runtimes: the mounts, the image, the program and its arguments.
    fn format_mounts_and_program(&self, launch: &Launch) -> Vec<String> {
        let mut mounts = Vec::from_iter((!launch.uses_file_transfer).then(|| Mount::at_same_path(&launch.iwd, true)));
        mounts.push(Mount { destination: self.inner_scratch.clone(), ..Mount::at_same_path(&self.scratch, true) });
        let exists = |bind: &&Mount| launch.privileges.run_as_user(|| bind.source.exists()).unwrap_or(false);
        for bind in self.binds.iter().chain(self.optional_binds.iter().filter(exists)) {
            if mounts.iter().all(|mount| mount.destination != bind.destination) {
                mounts.push(bind.clone());
            }
        }
        let mut program = self.to_container_path(&launch.program);
        if self.mounts_program
            && !launch.privileges.run_as_user(|| is_inside(&launch.program, &launch.iwd)).unwrap_or(false)
        {
            program = Path::new(PROGRAM_MOUNT_DIRECTORY).join(launch.program.file_name().unwrap_or_default());
            mounts.push(Mount { destination: program.clone(), ..Mount::at_same_path(&launch.program, false) });
        }
        // Mount parents first, because a parent would hide a child that was mounted before it.
        mounts.sort_by(|left, right| left.destination.cmp(&right.destination));
        let image = match (&self.image, self.runtime) {
            (Image::Registry(name), ContainerRuntime::Docker) => name.clone(),
            (Image::Registry(name), _) => format!("docker://{name}"),
            // An overlay keeps the job's changes out of the image directory.
            (Image::Directory(path), ContainerRuntime::Podman) => format!("{path}:O"),
            (Image::Directory(path) | Image::Sif(path), _) => path.clone(),
        };
        let program = Some(format_path(&program)).filter(|program| !program.is_empty());
        let options = mounts.iter().map(|mount| mount.to_option(self.runtime));
        options.chain(["--".to_owned(), image]).chain(program).chain(launch.arguments.iter().cloned()).collect()
    }

    fn to_container_path(&self, path: &Path) -> PathBuf {
        let rebase = |rest: &Path| self.inner_scratch.components().chain(rest.components()).collect();
        path.strip_prefix(&self.scratch).map_or_else(|_| path.to_owned(), rebase)
    }
}

/// Returns the label for the containers of the startd that uses `execute_directory`.
pub fn format_label(execute_directory: &Path) -> String {
    format!("kuntur={}", format_container_name(execute_directory))
}

fn format_container_name(directory: &Path) -> String {
    format!("kuntur{}", format_path(directory).replace(|c: char| !c.is_ascii_alphanumeric(), "-"))
}

/// Returns the last value of each variable. Names that are not shell identifiers are omitted, because runtimes parse
/// them as syntax.
fn get_variables(launch: &Launch) -> impl Iterator<Item = (String, String)> {
    let is_valid_name =
        |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') && !name.starts_with(char::is_numeric);
    let valid_variables = launch.environment.iter().filter(|(name, _)| is_valid_name(name)).cloned();
    valid_variables.collect::<std::collections::BTreeMap<_, _>>().into_iter()
}

/// Returns `--ulimit` options with the limits of a non-container job. Podman's defaults may exceed the hard limits, and
/// it caps `nproc` at `pid_max`.
fn format_ulimits() -> impl Iterator<Item = String> {
    let pid_max = procfs::sys::kernel::pid_max().ok().map(|pid_max| pid_max as u64);
    let limits = [("nofile", Resource::RLIMIT_NOFILE, None), ("nproc", Resource::RLIMIT_NPROC, pid_max)];
    limits.into_iter().filter_map(|(name, resource, maximum)| {
        let (soft, hard) = getrlimit(resource).ok()?;
        let [soft, hard] = [soft, hard].map(|limit| limit.min(maximum.unwrap_or(i32::MAX as u64)));
        Some(format!("--ulimit={name}={soft}:{hard}"))
    })
}

/// Returns true if `file` is reachable with only `directory` mounted.
fn is_inside(file: &Path, directory: &Path) -> bool {
    let resolved = file.canonicalize().ok().zip(directory.canonicalize().ok());
    file.starts_with(directory) && resolved.is_none_or(|(file, directory)| file.starts_with(directory))
}

fn format_path(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
