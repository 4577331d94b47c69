//! The process tree, read from `/proc`.

use std::collections::{HashMap, HashSet};
use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid};
use procfs::FromRead;
use procfs::process::{Stat, Status, all_processes};

const MAX_ROUNDS: usize = 100;

pub struct Process {
    pub pid: Pid,
    pub parent_pid: Pid,
    /// The CPU times of the process and of the children that it has reaped.
    pub user_ticks: u64,
    pub system_ticks: u64,
    pub image_bytes: u64,
    pub resident_pages: u64,
}

impl From<Stat> for Process {
    fn from(stat: Stat) -> Process {
        Process {
            pid: Pid::from_raw(stat.pid),
            parent_pid: Pid::from_raw(stat.ppid),
            user_ticks: stat.utime.saturating_add_signed(stat.cutime),
            system_ticks: stat.stime.saturating_add_signed(stat.cstime),
            image_bytes: stat.vsize,
            resident_pages: stat.rss,
        }
    }
}

/// Returns every process on the machine, except those that exit during the scan.
pub fn list_processes() -> impl Iterator<Item = procfs::process::Process> {
    all_processes().into_iter().flatten().flatten()
}

/// Reads `/proc/PID/status`. `procfs` alone fails on a process name that is not UTF-8, which would let a job hide.
pub fn read_status(pid: Pid) -> Option<Status> {
    let text = String::from_utf8_lossy_owned(fs::read(format!("/proc/{pid}/status")).ok()?);
    Status::from_read(text.as_bytes()).ok()
}

/// All processes, grouped by parent pid.
pub struct ProcessTree(HashMap<Pid, Vec<Process>>);

impl ProcessTree {
    pub fn read() -> ProcessTree {
        let mut children: HashMap<_, Vec<_>> = HashMap::new();
        for process in list_processes().flat_map(|process| process.stat()).map(Process::from) {
            children.entry(process.parent_pid).or_default().push(process);
        }
        ProcessTree(children)
    }

    /// Removes and returns the descendants of `root`. Parents precede their children.
    pub fn take_descendants(&mut self, root: Pid) -> Vec<Process> {
        let mut descendants = self.0.remove(&root).unwrap_or_default();
        let mut next_index = 0;
        while let Some(pid) = descendants.get(next_index).map(|process| process.pid) {
            descendants.extend(self.0.remove(&pid).into_iter().flatten());
            next_index += 1;
        }
        descendants
    }
}

/// Sends `SIGSTOP` to all descendants of this process, and rescans for any that were forked meanwhile.
pub fn stop_descendants() {
    let mut stopped = HashSet::new();
    for _ in 0..MAX_ROUNDS {
        let previous_count = stopped.len();
        for process in
            ProcessTree::read().take_descendants(getpid()).iter().filter(|process| stopped.insert(process.pid))
        {
            let _ = kill(process.pid, Signal::SIGSTOP);
        }
        if stopped.len() == previous_count {
            return;
        }
    }
}

/// Sends `SIGCONT` to children before their parents, so that no parent observes a stopped child.
pub fn continue_descendants() {
    for process in ProcessTree::read().take_descendants(getpid()).iter().rev() {
        let _ = kill(process.pid, Signal::SIGCONT);
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::prctl;
    use nix::unistd::gettid;

    use super::*;

    #[test]
    fn the_status_of_a_process_whose_name_is_not_utf8_is_readable() {
        let read_own_status = || {
            prctl::set_name(c"\xff:)").unwrap();
            read_status(gettid())
        };
        let status = std::thread::spawn(read_own_status).join().unwrap().unwrap();
        assert_eq!(status.tgid, getpid().as_raw());
        assert!(status.rssanon.is_some_and(|kib| kib > 0));
    }
}
