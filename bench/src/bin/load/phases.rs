//! Fills the queue and the pool, and measures the daemons' CPU and memory use.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::Pool;
use crate::machines::{EXITS_IMMEDIATELY, Mode};
use crate::units::{get_percentile, to_milliseconds, to_seconds};

const RACK_COUNT: u32 = 50;
const SINGLE_JOB_INTERVAL: Duration = Duration::from_millis(20);
const PING_INTERVAL: Duration = Duration::from_millis(5);

pub fn format_user_name(number: u32) -> String {
    format!("user{number}")
}

pub fn format_machine_name(number: u32) -> String {
    format!("node{number}.example")
}

/// Returns the cluster sizes for `jobs` jobs in clusters of at most `size`.
fn split_into_clusters(jobs: u32, size: u32) -> impl Iterator<Item = u32> {
    (0..jobs).step_by(size as usize).map(move |first| size.min(jobs - first))
}

impl Pool {
    /// Submits all jobs. They stay idle because no machine has started yet.
    pub async fn queue_jobs(&self) -> Result<Value> {
        let jobs = self.options.jobs;
        let schedd = &self.daemons.schedd;
        let baseline_bytes = schedd.get_resident_bytes()?;
        let cpu = self.daemons.get_cpu_times()?;
        let started = Instant::now();
        for (number, size) in (0..).zip(split_into_clusters(jobs, self.options.cluster_size)) {
            let memory = 512 * (1 + number % 7);
            let rack = number % RACK_COUNT;
            let lines = format!("request_memory = {memory}\nrank = TARGET.Rack == {rack}\noutput = out.$(Process)");
            self.users.submit(&format_user_name(number % self.options.users), &lines, size).await?;
        }
        Ok(json!({
            "seconds": to_seconds(started.elapsed()),
            "cpu_ms": self.daemons.get_cpu_report(cpu, 1)?,
            "schedd_bytes_per_waiting_job": schedd.get_resident_bytes()?.saturating_sub(baseline_bytes) / u64::from(jobs),
        }))
    }

    /// Starts the machines. The measured time includes their connecting to the negotiator.
    pub async fn fill(&mut self) -> Result<Value> {
        let machines = self.options.machines;
        let cores = self.options.cores;
        let slots = self.options.jobs.min(machines * cores);
        let cpu = self.daemons.get_cpu_times()?;
        let started = Instant::now();
        for number in 0..machines.div_ceil(100) {
            self.fleet.add(
                &format!("spare{number}.example"),
                cores,
                &format!("START = TARGET.{EXITS_IMMEDIATELY} =?= true"),
            )?;
        }
        let layout = if self.options.static_slots { format!("NUM_SLOTS = {cores}") } else { String::new() };
        for number in 0..machines {
            let settings = format!("Rack = {}\nSTARTD_ATTRS = Rack\n{layout}", number % RACK_COUNT);
            self.fleet.add(&format_machine_name(number), cores, &settings)?;
        }
        let stats = self.fleet.wait_for_starts(slots).await?;
        let all_started = started.elapsed();
        self.daemons.wait_until_idle().await?;
        Ok(json!({
            "matches": stats.match_count,
            "matches_per_second": (f64::from(stats.match_count) / (stats.last_match - started).as_secs_f64()).round(),
            "seconds_until_all_run": to_seconds(all_started),
            "cpu_ms": self.daemons.get_cpu_report(cpu, 1)?,
        }))
    }

    pub async fn time_single_jobs(&self) -> Result<Value> {
        let mut delays = Vec::new();
        let cpu = self.daemons.get_cpu_times()?;
        for _ in 0..self.options.singles {
            delays.push(self.run_single_job().await?);
            sleep(SINGLE_JOB_INTERVAL).await;
        }
        Ok(json!({
            "median_ms": get_percentile(&mut delays, 50),
            "p99_ms": get_percentile(&mut delays, 99),
            "cpu_ms_per_job": self.daemons.get_cpu_report(cpu, self.options.singles)?,
        }))
    }

    /// Returns the latency from submitting a job until a machine receives its match. Each job has a unique priority, so
    /// that the matchmaker has nothing cached for it.
    pub async fn run_single_job(&self) -> Result<Duration> {
        loop {
            let before = self.fleet.get_stats();
            let submit = self
                .users
                .build_submit_request(
                    "single",
                    &format!("+{EXITS_IMMEDIATELY} = true\npriority = {}", before.start_count),
                    1,
                )
                .await?;
            let sent = Instant::now();
            self.users.call("single", &submit).await?;
            let after = self.fleet.wait_for_starts(before.start_count + 1).await?;
            // A job that reuses the previous job's claim has no match to time.
            if after.match_count > before.match_count {
                return Ok(after.last_match - sent);
            }
            sleep(SINGLE_JOB_INTERVAL).await;
        }
    }

    pub async fn measure_idle(&self) -> Result<Value> {
        self.daemons.wait_until_idle().await?;
        self.sample_daemons().await
    }

    /// Measures the daemons while machines report load changes and no job starts or ends.
    pub async fn measure_with_load_updates(&self) -> Result<Value> {
        self.fleet.set_mode(Mode::Measuring);
        let mut measurements = self.sample_daemons().await?;
        measurements["submit_to_match"] = self.time_single_jobs().await?;
        self.fleet.set_mode(Mode::Idle);
        Ok(measurements)
    }

    async fn sample_daemons(&self) -> Result<Value> {
        let cpu = self.daemons.get_cpu_times()?;
        let duration_seconds = self.options.idle_seconds;
        sleep(Duration::from_secs(duration_seconds)).await;
        let cpu = self.daemons.get_cpu_report(cpu, duration_seconds.try_into()?)?;
        Ok(json!({ "cpu_ms_per_second": cpu, "memory_mib": self.daemons.get_memory_report()? }))
    }

    /// Fills the history with one `rm`. A tenth of the jobs are in one large cluster. Returns the id of a normal
    /// cluster, and the measurements.
    pub async fn end_jobs(&self) -> Result<(u32, Value)> {
        let user = "removed";
        let lines = "requirements = false\noutput = out.$(Process)";
        let jobs = self.options.jobs;
        let large = self.options.jobs.div_ceil(10);
        let submit = self.users.build_submit_request(user, lines, large).await?;
        let submit_measurements = self.time_with_concurrent_pings(large, self.users.call(user, &submit)).await?.1;
        let mut ids = vec![submit.clusters[0].id];
        for size in split_into_clusters(jobs - large, self.options.cluster_size) {
            ids.push(self.users.submit(user, lines, size).await?);
        }
        let (removed, rm_measurements) = self.time_with_concurrent_pings(jobs, self.users.remove_all(user)).await?;
        ensure!(removed == jobs as usize, "{removed} of {jobs} jobs were removed");
        Ok((ids[ids.len() / 2], json!({ "submit": submit_measurements, "rm": rm_measurements })))
    }

    /// Times `command`, and records the maximum latency of another user's requests while it runs.
    async fn time_with_concurrent_pings<T>(
        &self,
        jobs: u32,
        command: impl Future<Output = Result<T>>,
    ) -> Result<(T, Value)> {
        let cpu = self.daemons.get_cpu_times()?;
        let started = Instant::now();
        let ended = std::cell::OnceCell::new();
        let command = async { command.await.inspect(|_| _ = ended.set(started.elapsed())) };
        let pinger = async {
            let mut max_latency = Duration::ZERO;
            while ended.get().is_none() {
                max_latency = max_latency.max(self.users.ping().await?);
                sleep(PING_INTERVAL).await;
            }
            Ok(max_latency)
        };
        let (outcome, max_latency) = tokio::try_join!(command, pinger)?;
        let measurements = json!({
            "jobs": jobs,
            "seconds": ended.get().copied().map(to_seconds),
            "longest_wait_of_others_ms": to_milliseconds(max_latency),
            "cpu_ms": self.daemons.get_cpu_report(cpu, 1)?,
        });
        Ok((outcome, measurements))
    }

    /// Kills the schedd with SIGKILL, and times its recovery.
    pub async fn restart_schedd(&mut self) -> Result<Value> {
        self.daemons.schedd.kill();
        let started = Instant::now();
        self.daemons.start_schedd().await?;
        self.users.ping().await?;
        let time_to_respond = started.elapsed();
        let [_, cpu] = self.daemons.get_cpu_times()?;
        self.run_single_job().await?;
        let time_to_run = started.elapsed();
        self.daemons.wait_until_idle().await?;
        Ok(json!({
            "seconds_until_first_response": to_seconds(time_to_respond),
            "cpu_seconds_until_first_response": to_seconds(cpu),
            "seconds_until_a_new_job_runs": to_seconds(time_to_run),
            "memory_mib": self.daemons.get_memory_report()?,
        }))
    }
}
