//! The pool of uids for jobs whose submitters have no account on the machine.
//!
//! A lease is a symlink in `LEASE_DIRECTORY` from the uid to the job's scratch directory. It reserves the uid across
//! all startds on the host until the job's processes and files are removed. If a startd dies, its successor releases
//! its leases.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use kuntur_config::Config;
use kuntur_model::UnixUser;
use kuntur_server::run_on_thread;
use nix::unistd::{Group, User};

use super::cleanup;
use super::identity::NOBODY_UID;
use crate::starter::{orphans, scratch};

const LEASE_DIRECTORY: &str = "/run/kuntur-uids";

pub struct UidPool {
    first_uid: u64,
    uid_count: u64,
    /// Uids are leased round-robin, which maximises the time before one is reused.
    next_index: AtomicU64,
}

impl UidPool {
    /// Releases the stale leases whose scratch directories are in `execute_directory`.
    pub fn acquire(config: &Config, execute_directory: &Path) -> Result<UidPool> {
        let uids = UidPool {
            first_uid: config.get_required::<i64>("FIRST_JOB_UID")? as u64,
            uid_count: config.get_required::<i64>("NUM_JOB_UIDS")? as u64,
            next_index: fastrand::u64(..1 << 32).into(),
        };
        let last_uid = uids.first_uid + uids.uid_count - 1;
        let is_usable = |uid: u64| u32::try_from(uid).is_ok_and(|uid| build_anonymous_user(uid).run_as(|| ()).is_ok());
        let message =
            format!("this host or container cannot run processes as the uids {} to {last_uid}", uids.first_uid);
        ensure!(is_usable(uids.first_uid) && is_usable(last_uid), config.error("FIRST_JOB_UID", message));
        let leases = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(LEASE_DIRECTORY)
            .and_then(|()| fs::read_dir(LEASE_DIRECTORY));
        for entry in leases.with_context(|| format!("cannot record uid leases in {LEASE_DIRECTORY}"))?.flatten() {
            if let Some(uid) = entry.file_name().to_str().and_then(|name| name.parse().ok())
                && fs::read_link(entry.path()).is_ok_and(|scratch| scratch.starts_with(execute_directory))
            {
                orphans::kill_by_uid(uid);
                release_uid(uid);
            }
        }
        Ok(uids)
    }

    pub fn contains(&self, id: u32) -> bool {
        (self.first_uid..self.first_uid + self.uid_count).contains(&id.into())
    }

    pub fn lease_uid(&self, scratch: &Path) -> io::Result<LeasedUid> {
        for _ in 0..self.uid_count {
            let uid = (self.first_uid + self.next_index.fetch_add(1, Ordering::Relaxed) % self.uid_count) as u32;
            if uid == NOBODY_UID || User::from_uid(uid.into())?.is_some() || Group::from_gid(uid.into())?.is_some() {
                continue;
            }
            match symlink(scratch, get_lease_path(uid)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                result => return result.map(|()| LeasedUid(uid)),
            }
        }
        Err(io::Error::other("all uids in the pool are leased; raise NUM_JOB_UIDS"))
    }
}

/// A leased uid. Drop it only after all of the job's processes have exited.
pub struct LeasedUid(u32);

impl LeasedUid {
    pub fn to_user(&self) -> UnixUser {
        build_anonymous_user(self.0)
    }
}

impl Drop for LeasedUid {
    fn drop(&mut self) {
        let uid = self.0;
        drop(run_on_thread(move || release_uid(uid)));
    }
}

/// Returns a user whose gid equals `uid` and that has no supplementary groups.
pub fn build_anonymous_user(uid: u32) -> UnixUser {
    UnixUser { uid, gid: uid, groups: Vec::new() }
}

fn get_lease_path(uid: u32) -> PathBuf {
    Path::new(LEASE_DIRECTORY).join(uid.to_string())
}

fn release_uid(uid: u32) {
    let clean_up = || {
        scratch::remove(&fs::read_link(get_lease_path(uid))?)?;
        cleanup::remove_user_files(&build_anonymous_user(uid))?;
        fs::remove_file(get_lease_path(uid))
    };
    if let Err(error) = clean_up() {
        tracing::warn!("uid {uid} is not returned to the pool, because its job's files cannot be deleted: {error}");
    }
}
