//! Kills a job's orphaned processes after both processes of its starter were killed. They can then be identified only
//! by their environment or by a leased uid.

use std::ffi::OsStr;
use std::path::Path;
use std::thread;
use std::time::Duration;

use nix::unistd::Pid;
use procfs::process::Process;

use super::{children, process_tree, scratch};

const MAX_ROUNDS: usize = 100;

/// Kills the processes whose `_CONDOR_SCRATCH_DIR` is `directory` or inside it.
pub fn kill_by_scratch_directory(directory: &Path) {
    if directory.exists() {
        kill_matching(|process| {
            let environment = process.environ().unwrap_or_default();
            let scratch = environment.get(OsStr::new(scratch::ENVIRONMENT_VARIABLE));
            scratch.is_some_and(|scratch| Path::new(scratch).starts_with(directory))
        });
    }
}

pub fn kill_by_uid(uid: u32) {
    kill_matching(|process| {
        let Some(status) = process_tree::read_status(Pid::from_raw(process.pid)) else { return false };
        // A process whose main thread has exited is also in state Z, although its other threads still run.
        let is_dead = status.state.starts_with('Z') && status.threads == 1;
        status.ruid == uid && !is_dead
    });
}

fn kill_matching(is_orphan: impl Fn(&Process) -> bool) {
    for _ in 0..MAX_ROUNDS {
        let orphans: Vec<i32> = process_tree::list_processes().filter(&is_orphan).map(|process| process.pid).collect();
        if orphans.is_empty() {
            break;
        }
        for pid in orphans {
            children::kill_with_group(Pid::from_raw(pid));
        }
        thread::sleep(Duration::from_millis(10));
    }
}
