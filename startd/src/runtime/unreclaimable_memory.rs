//! Measures a job's anonymous and shared memory. File-backed pages are excluded, because the kernel can reclaim them.

use std::fs;
use std::time::Instant;

use procfs::FromRead;
use procfs::process::SmapsRollup;

use crate::starter::process_tree::{Process, read_status};
use crate::starter::scratch::run_as_owner;

/// A measurement is cached for this multiple of its duration, because the kernel walks every page to produce it.
const CACHE_TTL_TO_SCAN_RATIO: u32 = 20;

#[derive(Clone, Copy)]
pub struct UnreclaimableMemory {
    pub kib: u64,
    /// The largest resident file-backed size of any one process, which `ru_maxrss` includes.
    pub file_kib: u64,
    expires_at: Instant,
}

impl UnreclaimableMemory {
    pub fn measure(processes: &[&Process], previous: Option<UnreclaimableMemory>) -> UnreclaimableMemory {
        let start_time = Instant::now();
        if let Some(cached) = previous.filter(|previous| start_time < previous.expires_at) {
            return cached;
        }
        // Between `vfork` and `exec`, a child reports all of its parent's memory as its own.
        let get_size = |process: &Process| (process.image_bytes, process.resident_pages);
        let is_vfork_child = |child: &Process| {
            processes.iter().any(|parent| parent.pid == child.parent_pid && get_size(parent) == get_size(child))
        };
        let sum_kib = || match processes {
            [process] => read_resident_kib(process),
            _ => processes
                .iter()
                .filter(|process| !is_vfork_child(process))
                .map(|process| read_proportional_kib(process).unwrap_or_else(|| read_resident_kib(process)))
                .sum(),
        };
        // Proportional sizes change as processes exit, so one pass can count a page twice. A second pass confirms an
        // increase.
        let kib = sum_kib();
        let kib = if previous.is_none_or(|previous| kib > previous.kib) { kib.min(sum_kib()) } else { kib };
        let file_kib = processes.iter().filter_map(|process| read_status(process.pid)?.rssfile).max().unwrap_or(0);
        UnreclaimableMemory { kib, file_kib, expires_at: start_time + start_time.elapsed() * CACHE_TTL_TO_SCAN_RATIO }
    }
}

fn read_resident_kib(process: &Process) -> u64 {
    read_status(process.pid).and_then(|status| Some(status.rssanon? + status.rssshmem?)).unwrap_or(0)
}

/// Returns the proportional set size, or `None` if the process denies access to `smaps_rollup`.
fn read_proportional_kib(process: &Process) -> Option<u64> {
    let path = format!("/proc/{}/smaps_rollup", process.pid);
    // In a container, root may lack `CAP_SYS_PTRACE`, so retry as the process's owner.
    let text = fs::read(&path).or_else(|_| run_as_owner(&fs::metadata(&path)?, || fs::read(&path))).ok()?;
    let rollup = SmapsRollup::from_read(text.as_slice()).ok()?;
    let byte_counts = &rollup.memory_map_rollup.0.first()?.extension.map;
    Some((byte_counts.get("Pss_Anon")? + byte_counts.get("Pss_Shmem")?) / 1024)
}
