//! Measures the load average, jobs' resource usage, and the time of the last keyboard or mouse input.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::Duration;

use kuntur_model::{ClaimId, Now, RunId};
use nix::libc::O_NONBLOCK;
use nix::unistd::Pid;
use sysinfo::System;

use super::unreclaimable_memory::UnreclaimableMemory;
use crate::starter::process_tree::ProcessTree;
use crate::{JobMeasurement, Measurements};

/// The time constant of the kernel's load average. Job loads use the same decay, or the difference would count as owner
/// load.
const LOAD_AVERAGE_SECONDS: f64 = 60.0;

/// A starter's pid and its current run, if any.
pub type MonitoredStarter = (Pid, Option<(ClaimId, RunId)>);

#[derive(Default)]
pub struct ResourceMonitor {
    last_measured_at: Now,
    /// Each starter's CPU seconds and load at the last measurement.
    starters: HashMap<Pid, (f64, f64)>,
    memory: HashMap<(ClaimId, RunId), UnreclaimableMemory>,
    jobs_load: f64,
    last_keyboard_activity: i64,
    last_console_activity: i64,
    /// The keyboard and mouse devices that the startd can read.
    devices: HashMap<PathBuf, File>,
}

impl ResourceMonitor {
    pub fn measure(&mut self, starters: &[MonitoredStarter], now: Now) -> Measurements {
        let jobs = self.measure_jobs(starters, now);
        self.update_input_activity(now);
        self.last_measured_at = now;
        Measurements {
            load: System::load_average().map_or(0.0, |load| load.one),
            jobs_load: self.jobs_load,
            last_keyboard_activity: self.last_keyboard_activity,
            last_console_activity: self.last_console_activity,
            utc_offset: jiff::ZonedDateTime::now().offset().seconds().into(),
            jobs,
        }
    }

    fn measure_jobs(&mut self, starters: &[MonitoredStarter], now: Now) -> Vec<JobMeasurement> {
        let elapsed = (now.monotonic - self.last_measured_at.monotonic).as_secs_f64().max(0.001);
        let decay = (-elapsed / LOAD_AVERAGE_SECONDS).exp();
        let previous_starters = std::mem::take(&mut self.starters);
        let mut tree = None;
        let mut jobs = Vec::new();
        let previous_memory = std::mem::take(&mut self.memory);
        let ticks_per_second = procfs::ticks_per_second() as f64;
        let to_duration = |ticks: u64| Duration::from_secs_f64(ticks as f64 / ticks_per_second);
        self.jobs_load *= decay;
        for &(starter, run) in starters {
            let descendants = tree.get_or_insert_with(ProcessTree::read).take_descendants(starter);
            // The worker's child CPU time includes jobs that started and ended between two measurements.
            let ticks = descendants.iter().map(|process| process.user_ticks + process.system_ticks).sum();
            let cpu_seconds = to_duration(ticks).as_secs_f64();
            let (previous_cpu_seconds, previous_load) = previous_starters.get(&starter).copied().unwrap_or_default();
            let load_increment = (cpu_seconds - previous_cpu_seconds).max(0.0) / elapsed * (1.0 - decay);
            let load = previous_load * decay + load_increment;
            self.jobs_load += load_increment;
            self.starters.insert(starter, (cpu_seconds, load));
            let Some((claim, run)) = run else { continue };
            let job_processes: Vec<_> = descendants.iter().filter(|process| process.parent_pid != starter).collect();
            let memory = UnreclaimableMemory::measure(&job_processes, previous_memory.get(&(claim, run)).copied());
            self.memory.insert((claim, run), memory);
            let image_kib = job_processes.iter().map(|process| process.image_bytes / 1024).sum();
            jobs.push(JobMeasurement {
                claim,
                run,
                load,
                resident_kib: memory.kib,
                file_kib: memory.file_kib,
                image_kib,
                user_cpu: to_duration(job_processes.iter().map(|process| process.user_ticks).sum()),
                system_cpu: to_duration(job_processes.iter().map(|process| process.system_ticks).sum()),
            });
        }
        jobs
    }

    /// The kernel sets a terminal's access time when there is input from it.
    fn update_input_activity(&mut self, now: Now) {
        let get_last_input_time = |directory, prefix: &str| {
            let terminals = list_entries(directory, |name| {
                name.strip_prefix(prefix).is_some_and(|rest| rest.parse::<u32>().is_ok())
            });
            terminals.iter().filter_map(|path| Some(path.metadata().ok()?.atime())).max().unwrap_or(0)
        };
        let device_input_time = if self.poll_input_devices() { now.unix() } else { 0 };
        if self.last_console_activity == 0 {
            self.last_console_activity = System::boot_time().map_or(0, |time| time as i64);
        }
        self.last_console_activity =
            self.last_console_activity.max(get_last_input_time("/dev", "tty")).max(device_input_time).min(now.unix());
        let terminal_input_time = self.last_keyboard_activity.max(get_last_input_time("/dev/pts", ""));
        self.last_keyboard_activity = terminal_input_time.max(self.last_console_activity).min(now.unix());
    }

    /// Returns true if any input device has pending events. The events are discarded.
    fn poll_input_devices(&mut self) -> bool {
        for path in
            list_entries("/dev/input/by-path", |name| name.ends_with("-event-kbd") || name.ends_with("-event-mouse"))
        {
            if !self.devices.contains_key(&path)
                && let Ok(file) = File::options().read(true).custom_flags(O_NONBLOCK).open(&path)
            {
                self.devices.insert(path, file);
            }
        }
        let mut has_input = false;
        self.devices.retain(|_, device| {
            loop {
                match device.read(&mut [0; 4096]) {
                    Ok(1..) => has_input = true,
                    result => break result.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock),
                }
            }
        });
        has_input
    }
}

fn list_entries(directory: &str, name_filter: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_str().is_some_and(&name_filter)).map(|entry| entry.path()).collect()
}
