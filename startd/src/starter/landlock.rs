//! Landlock rules, with which a non-root startd restricts a job to the directories that it needs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{io, thread};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr,
    RulesetError, RulesetStatus, Scope, path_beneath_rules,
};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::stat::Mode;
use seccompiler::BpfProgram;
use serde::{Deserialize, Serialize};

use super::seccomp;

/// With earlier ABIs, a job could truncate any file that the account can write.
const MIN_ABI: ABI = ABI::V3;
const MAX_ABI: ABI = ABI::V9;
/// `resolv.conf` is listed because it is often a symlink to a file outside `/etc`.
const SYSTEM_PATHS: &str = "/bin /sbin /lib /lib32 /lib64 /usr /etc /etc/resolv.conf /opt /cvmfs /proc /sys";
/// The name prefixes of the files in `/dev` that a job may use.
const DEVICE_PREFIXES: [&str; 9] = ["null", "zero", "full", "random", "urandom", "shm", "nvidia", "dri", "kfd"];

/// An allowlist of paths. Paths that do not exist are ignored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LandlockRules {
    readable: Vec<PathBuf>,
    writable: Vec<PathBuf>,
    allows_sockets: bool,
}

impl LandlockRules {
    /// Returns rules that allow the system's programs and safe devices, or `None` if the kernel lacks `MIN_ABI`. If
    /// `allows_sockets` is `None`, Unix sockets are allowed only if Landlock can restrict them.
    pub fn with_system_paths(allows_sockets: Option<bool>) -> Option<LandlockRules> {
        let is_allowed = |name: &str| DEVICE_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        let devices = fs::read_dir("/dev").into_iter().flatten().flatten();
        let devices = devices.filter(|device| device.file_name().to_str().is_some_and(is_allowed));
        is_abi_supported(MIN_ABI).then(|| LandlockRules {
            readable: SYSTEM_PATHS.split(' ').map(PathBuf::from).collect(),
            allows_sockets: allows_sockets.unwrap_or_else(|| is_abi_supported(MAX_ABI)),
            writable: devices.map(|device| device.path()).collect(),
        })
    }

    pub fn can_scope_signals() -> bool {
        is_abi_supported(ABI::V6)
    }

    pub fn build_socket_filter(&self) -> io::Result<Option<BpfProgram>> {
        (!self.allows_sockets).then(seccomp::build_unix_socket_filter).transpose().map_err(io::Error::other)
    }

    pub fn with_path(mut self, path: &Path, is_writable: bool) -> LandlockRules {
        if is_writable { &mut self.writable } else { &mut self.readable }.push(path.to_owned());
        self
    }

    pub fn exclude_devices(&mut self, device_files: &[PathBuf]) {
        self.writable.retain(|path| !device_files.contains(path));
    }

    /// Returns the allowed directory that contains `path`, if any.
    pub fn find_allowed_ancestor(&self, path: &Path) -> Option<&Path> {
        let path = path.canonicalize().ok()?;
        let mut allowed = self.readable.iter().chain(&self.writable).map(PathBuf::as_path);
        allowed.find(|directory| directory.canonicalize().is_ok_and(|directory| path.starts_with(directory)))
    }

    /// Creates the ruleset for a job's process, which may also write existing files in `/proc`.
    ///
    /// Naming a thread writes `/proc/self/task/TID/comm`, and CUDA does not start if that fails. A rule refers to an
    /// inode, so it cannot be limited to processes that do not exist yet. Landlock itself protects other processes'
    /// memory.
    pub fn create_job_ruleset(&self) -> io::Result<RulesetCreated> {
        let proc_rules = path_beneath_rules(["/proc"], AccessFs::WriteFile | AccessFs::Truncate);
        self.create_ruleset()?.add_rules(proc_rules).map_err(io::Error::other)
    }

    fn create_ruleset(&self) -> io::Result<RulesetCreated> {
        let build = || -> Result<RulesetCreated, RulesetError> {
            let deny_all =
                Ruleset::default().handle_access(AccessFs::from_all(MAX_ABI))?.scope(Scope::from_all(MAX_ABI))?;
            let readable = path_beneath_rules(&self.readable, AccessFs::from_read(MAX_ABI));
            deny_all
                .create()?
                .add_rules(readable)?
                .add_rules(path_beneath_rules(&self.writable, AccessFs::from_all(MAX_ABI)))
        };
        build().map_err(io::Error::other)
    }

    /// Applies `ruleset` to this thread and its future children. It does not allocate.
    pub fn restrict_self(ruleset: RulesetCreated) -> io::Result<()> {
        let is_enforced = ruleset.restrict_self().is_ok_and(|status| status.ruleset != RulesetStatus::NotEnforced);
        is_enforced.ok_or(Errno::EPERM.into())
    }

    /// Opens `path` under these rules. It uses a temporary thread, because the restriction is irreversible.
    pub fn open(&self, path: &Path, flags: OFlag, mode: Mode) -> io::Result<File> {
        let open_restricted = || {
            LandlockRules::restrict_self(self.create_ruleset()?)?;
            // `/dev/stderr` would resolve to the startd's log, and Landlock does not restrict pipes.
            let how = OpenHow::new().flags(flags).mode(mode).resolve(ResolveFlag::RESOLVE_NO_MAGICLINKS);
            Ok(openat2(AT_FDCWD, path, how)?.into())
        };
        thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, open_restricted)?.join().expect("open_restricted does not panic")
        })
    }
}

fn is_abi_supported(abi: ABI) -> bool {
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let ruleset = strict.handle_access(AccessFs::from_all(abi));
    ruleset.and_then(|ruleset| if abi < ABI::V6 { Ok(ruleset) } else { ruleset.scope(Scope::from_all(abi)) }).is_ok()
}
