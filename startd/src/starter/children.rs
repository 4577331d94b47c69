//! Reaps and kills this process's children, which include a job's orphaned processes.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::thread;
use std::time::Duration;

use kuntur_protocol::messages::ResourceUsage;
use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid};

use super::process_tree::list_processes;

pub enum ReapResult {
    Child(Pid, ExitStatus),
    AllRunning,
    NoChildren,
}

/// Reaps one exited child without blocking, and adds its resource usage to `usage`.
#[allow(unsafe_code)]
pub fn reap_child(usage: &mut ResourceUsage) -> ReapResult {
    let mut status = 0;
    // SAFETY: `rusage` is all integers, and both pointers are to live values. No safe call gives one child's usage.
    let (pid, rusage) = unsafe {
        let mut rusage = std::mem::zeroed::<libc::rusage>();
        (libc::wait4(-1, &mut status, libc::WNOHANG | libc::__WALL, &mut rusage), rusage)
    };
    match pid {
        ..0 => ReapResult::NoChildren,
        0 => ReapResult::AllRunning,
        _ => {
            let to_duration = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
            usage.user_cpu += to_duration(rusage.ru_utime);
            usage.system_cpu += to_duration(rusage.ru_stime);
            usage.peak_memory_kib = usage.peak_memory_kib.max(rusage.ru_maxrss as u64);
            ReapResult::Child(Pid::from_raw(pid), ExitStatus::from_raw(status))
        }
    }
}

/// Kills children repeatedly until no descendant is left. With no children it costs one system call.
pub fn kill_all(usage: &mut ResourceUsage) {
    let mut backoff = Duration::from_micros(200);
    loop {
        match reap_child(usage) {
            ReapResult::NoChildren => return,
            ReapResult::Child(..) => backoff = Duration::from_micros(200),
            ReapResult::AllRunning => {
                // Only this process can reap its children, so their pids cannot be reused meanwhile.
                let own_pid = getpid().as_raw();
                for child in list_processes().flat_map(|process| process.stat()).filter(|stat| stat.ppid == own_pid) {
                    kill_with_group(Pid::from_raw(child.pid));
                }
                thread::sleep(backoff);
                backoff = Duration::from_secs(1).min(backoff * 2);
            }
        }
    }
}

/// Sends `SIGKILL` to `pid` and to the process group that it leads, if any.
pub fn kill_with_group(pid: Pid) {
    for target in [-pid.as_raw(), pid.as_raw()] {
        let _ = kill(Pid::from_raw(target), Signal::SIGKILL);
    }
}
