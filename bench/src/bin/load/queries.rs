//! Times user commands, from spawning `kuntur` until it exits.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kuntur_protocol::api::{DashboardRequest, HistoryQuery, JobsQuery, SlotsQuery};
use serde_json::{Value, json};

use crate::Pool;
use crate::phases::{format_machine_name, format_user_name};
use crate::units::{get_percentile, to_mebibytes};

const REPEAT_COUNT: u32 = 5;
/// The number of stalled readers for each of the three large queries.
const SLOW_READER_COUNT: usize = 8;

impl Pool {
    pub async fn time_queries(&self, ended_cluster: u32) -> Result<Value> {
        self.daemons.wait_until_idle().await?;
        let last_cluster = self.options.jobs.div_ceil(self.options.cluster_size);
        Ok(json!({
            "why": self.time_command(&["why", &format!("{last_cluster}.0")]).await?,
            "q_one_user": self.time_command(&["q", "-nobatch", &format_user_name(0)]).await?,
            "status": self.time_command(&["status"]).await?,
            "status_one_machine": self.time_command(&["status", &format_machine_name(0)]).await?,
            "userprio": self.time_command(&["userprio"]).await?,
            "history_one_cluster": self.time_command(&["history", &ended_cluster.to_string()]).await?,
        }))
    }

    /// Times each dashboard page, from the request until its HTML is received.
    pub async fn time_dashboard(&self) -> Result<Value> {
        self.daemons.wait_until_idle().await?;
        let waiting = self.fetch_page("queue?status=Idle").await?;
        let job = waiting.split("job?id=").nth(1).and_then(|rest| rest.split('&').next()).context("no job waits")?;
        let cluster = job.split('.').next().unwrap_or_default();
        let machine = format_machine_name(0);
        let pages = [
            ("pool", String::new()),
            ("users", "users".into()),
            ("machines", "machines".into()),
            ("machine", format!("slot?name={machine}")),
            ("queue", "queue".into()),
            ("queue_held", "queue?status=Held".into()),
            ("cluster", format!("queue?cluster={cluster}")),
            ("job", format!("job?id={job}")),
        ];
        let mut measurements = json!({});
        for (name, path) in pages {
            let mut times = Vec::new();
            let mut bytes = 0;
            for _ in 0..REPEAT_COUNT {
                let started = Instant::now();
                bytes = self.fetch_page(&path).await?.len();
                times.push(started.elapsed());
            }
            measurements[name] = json!({ "bytes": bytes, "median_ms": get_percentile(&mut times, 50) });
        }
        Ok(measurements)
    }

    async fn fetch_page(&self, path: &str) -> Result<String> {
        let page = self.users.call("viewer", &DashboardRequest { path: path.into(), form_error: None }).await?;
        ensure!(page.status == 200, "the page {path:?} failed: {}", page.body);
        Ok(page.body)
    }

    /// Times user commands while other clients have requested all jobs, all slots and the whole history, and read
    /// nothing.
    pub async fn time_with_slow_readers(&self, ended_cluster: u32) -> Result<Value> {
        let memory =
            || anyhow::Ok(self.daemons.negotiator.get_resident_bytes()? + self.daemons.schedd.get_resident_bytes()?);
        let before = memory()?;
        let mut stalled = Vec::new();
        for _ in 0..SLOW_READER_COUNT {
            stalled.push(self.users.post("slow", &JobsQuery::default()).await?);
            stalled.push(self.users.post("slow", &HistoryQuery::default()).await?);
            stalled.push(self.users.post("slow", &SlotsQuery::default()).await?);
        }
        self.daemons.wait_until_idle().await?;
        let memory_growth = memory()?.saturating_sub(before);
        let mut measurements = self.time_queries(ended_cluster).await?;
        measurements["readers"] = stalled.len().into();
        measurements["memory_growth_mib"] = to_mebibytes(memory_growth).into();
        measurements["submit_to_match"] = self.time_single_jobs().await?;
        Ok(measurements)
    }

    async fn time_command(&self, arguments: &[&str]) -> Result<Value> {
        let mut times = Vec::new();
        let mut lines = 0;
        let cpu = self.daemons.get_cpu_times()?;
        for _ in 0..REPEAT_COUNT {
            let started = Instant::now();
            let output = tokio::process::Command::from(self.daemons.create_client_command())
                .args(arguments)
                .kill_on_drop(true)
                .output()
                .await?;
            times.push(started.elapsed());
            ensure!(output.status.success(), "{arguments:?} failed: {}", String::from_utf8_lossy(&output.stderr));
            lines = output.stdout.iter().filter(|byte| **byte == b'\n').count();
        }
        let cpu = self.daemons.get_cpu_report(cpu, REPEAT_COUNT)?;
        Ok(json!({ "lines": lines, "median_ms": get_percentile(&mut times, 50), "cpu_ms": cpu }))
    }
}
