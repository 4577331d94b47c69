//! The predefined macros that describe this machine. They come from system calls and small files, never the network.

use std::net::IpAddr;
use std::sync::LazyLock;

use nix::sys::utsname::{UtsName, uname};
use nix::unistd::{User, getgid, gethostname, getppid, getuid};
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::macros::{Definition, Macros};
use crate::{Origin, list_interfaces};

/// HTCondor's `OpSysName` for each distribution whose name is not its capitalised `ID`.
const DISTRIBUTION_NAMES: [(&str, &str); 6] = [
    ("almalinux", "AlmaLinux"),
    ("amzn", "AmazonLinux"),
    ("centos", "CentOS"),
    ("opensuse-leap", "openSUSE"),
    ("rhel", "RedHat"),
    ("sles", "SLES"),
];

/// The macros that few configurations read, each detected at its first use.
static ON_DEMAND_MACROS: [(&str, LazyLock<String>); 20] = [
    ("IP_ADDRESS", LazyLock::new(|| find_address(|_| true))),
    ("IPV4_ADDRESS", LazyLock::new(|| find_address(IpAddr::is_ipv4))),
    ("IPV6_ADDRESS", LazyLock::new(|| find_address(IpAddr::is_ipv6))),
    ("IP_ADDRESS_IS_IPV6", LazyLock::new(|| find_address(|_| true).contains(':').to_string())),
    ("DETECTED_PHYSICAL_CPUS", LazyLock::new(|| count_physical_cores().to_string())),
    ("OPSYSNAME", LazyLock::new(|| get_distribution_name(&System::distribution_id()))),
    ("OPSYSLONGNAME", LazyLock::new(get_os_long_name)),
    ("OPSYSMAJORVER", LazyLock::new(|| format_os_version(|major, _| major))),
    ("OPSYSVER", LazyLock::new(|| format_os_version(|major, minor| major * 100 + minor))),
    ("UTSNAME_SYSNAME", LazyLock::new(|| get_uname_field(UtsName::sysname))),
    ("UTSNAME_NODENAME", LazyLock::new(|| get_uname_field(UtsName::nodename))),
    ("UTSNAME_RELEASE", LazyLock::new(|| get_uname_field(UtsName::release))),
    ("UTSNAME_VERSION", LazyLock::new(|| get_uname_field(UtsName::version))),
    ("UTSNAME_MACHINE", LazyLock::new(|| get_uname_field(UtsName::machine))),
    ("PID", LazyLock::new(|| std::process::id().to_string())),
    ("PPID", LazyLock::new(|| getppid().to_string())),
    ("REAL_UID", LazyLock::new(|| getuid().to_string())),
    ("REAL_GID", LazyLock::new(|| getgid().to_string())),
    ("CondorIsAdmin", LazyLock::new(|| getuid().is_root().to_string())),
    ("TILDE", LazyLock::new(find_condor_home)),
];

pub(crate) static DETECTED_MACROS: LazyLock<Macros> = LazyLock::new(|| {
    let host = gethostname().map_or_else(|_| "localhost".into(), |name| name.to_string_lossy().into_owned());
    let user = User::from_uid(getuid()).ok().flatten().map_or_else(|| getuid().to_string(), |user| user.name);
    // This count respects both the affinity mask and the cgroup's quota.
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let (slurm_cpus, slurm_memory) = get_slurm_allocation();
    let cpus = slurm_cpus.into_iter().fold(cpus as u64, u64::min);
    let memory = get_memory_bytes().map(|bytes| bytes >> 20).into_iter().chain(slurm_memory).min();
    let values = [
        ("HOSTNAME", host.split('.').next().unwrap_or_default().to_owned()),
        ("FULL_HOSTNAME", host),
        ("USERNAME", user),
        ("ARCH", std::env::consts::ARCH.replace("x86_64", "X86_64")),
        ("OPSYS", std::env::consts::OS.to_ascii_uppercase()),
        ("DETECTED_CPUS", cpus.to_string()),
        ("DETECTED_CORES", cpus.to_string()),
        ("DETECTED_MEMORY", memory.map_or_default(|mib| mib.to_string())),
    ];
    let mut macros = Macros::default();
    for (name, text) in values {
        macros.insert(create_definition(name, text));
    }
    macros
});

pub(crate) fn create_definition(name: &str, text: String) -> Definition {
    Definition { name: name.into(), text, origin: Origin::new("<detected>") }
}

/// Returns the value of `name` if it is one of [`ON_DEMAND_MACROS`].
pub(crate) fn detect_on_demand(name: &str) -> Option<&'static str> {
    ON_DEMAND_MACROS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, text)| text.as_str())
}

/// Returns HTCondor's `OpSysName` for the `ID` of `/etc/os-release`.
pub fn get_distribution_name(id: &str) -> String {
    let known_name = DISTRIBUTION_NAMES.iter().find(|(known, _)| *known == id).map(|(_, name)| name.to_string());
    let (first, rest) = id.split_at_checked(1).unwrap_or_default();
    known_name.unwrap_or_else(|| first.to_ascii_uppercase() + rest)
}

/// Returns the major and minor numbers of the `VERSION_ID` of `/etc/os-release`.
pub fn parse_os_version(version: &str) -> (i64, i64) {
    let mut parts = version.split('.').map(|part| i64::from(part.parse::<u32>().unwrap_or(0)));
    (parts.next().unwrap_or(0), parts.next().unwrap_or(0))
}

fn get_os_long_name() -> String {
    format!("{} {}", System::name().unwrap_or_default(), System::os_version().unwrap_or_default())
}

fn format_os_version(combine: fn(i64, i64) -> i64) -> String {
    let (major, minor) = parse_os_version(&System::os_version().unwrap_or_default());
    combine(major, minor).to_string()
}

fn get_uname_field(get_field: fn(&UtsName) -> &std::ffi::OsStr) -> String {
    uname().map_or_default(|names| get_field(&names).to_string_lossy().into_owned())
}

fn find_address(has_family: fn(&IpAddr) -> bool) -> String {
    list_interfaces().into_iter().map(|(_, ip)| ip).find(has_family).map_or_default(|ip| ip.to_string())
}

/// Returns the machine's cores without hyper-threads, but at most the CPUs that this process may use.
fn count_physical_cores() -> usize {
    let usable_count = DETECTED_MACROS.get("DETECTED_CPUS").and_then(|definition| definition.text.parse().ok());
    System::physical_core_count().into_iter().chain(usable_count).min().unwrap_or(1)
}

/// Returns the home directory of the account `condor`. Without that account it is `.`, as `LOCAL_DIR` is.
fn find_condor_home() -> String {
    User::from_name("condor").ok().flatten().map_or_else(|| ".".into(), |user| user.dir.display().to_string())
}

/// Returns the cores and the MiB that Slurm has allocated to this task. Slurm need not enforce them.
fn get_slurm_allocation() -> (Option<u64>, Option<u64>) {
    // `--mem=0` requests all of the node's memory.
    let parse_variable = |name| std::env::var(name).ok()?.parse::<u64>().ok().filter(|number| *number > 0);
    let cpus_on_node = parse_variable("SLURM_CPUS_ON_NODE");
    // Only `srun` starts several tasks, which then share the job's allocation on the node.
    let cpus_per_task = parse_variable("SLURM_STEP_NUM_TASKS")
        .filter(|tasks| *tasks > 1)
        .map(|_| parse_variable("SLURM_CPUS_PER_TASK"));
    let cpus = cpus_per_task.map_or(cpus_on_node, |cpus| cpus.or(Some(1)));
    let get_memory_share = || Some(parse_variable("SLURM_MEM_PER_NODE")?.saturating_mul(cpus?) / cpus_on_node?);
    (cpus, get_memory_share().or_else(|| Some(parse_variable("SLURM_MEM_PER_CPU")?.saturating_mul(cpus?))))
}

/// Returns the machine's memory, or the limit of this process's cgroup if that is less.
fn get_memory_bytes() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let own_pids = [sysinfo::Pid::from_u32(std::process::id())];
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&own_pids),
        false,
        ProcessRefreshKind::nothing().without_tasks(),
    );
    let limits = system.process(own_pids[0]).and_then(sysinfo::Process::cgroup_limits);
    Some(limits.map_or(u64::MAX, |limits| limits.total_memory).min(system.total_memory()))
}
