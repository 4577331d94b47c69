//! Measures whether memory use levels off when no submitter, machine or attribute name ever repeats.

use anyhow::Result;
use serde_json::{Value, json};

use crate::Pool;
use crate::machines::EXITS_IMMEDIATELY;

/// Memory use is sampled after each stage.
const STAGE_COUNT: u32 = 10;
/// Each machine has a unique name, attribute and policy, and stops after this many jobs.
const JOBS_PER_MACHINE: u32 = 10;

impl Pool {
    pub async fn measure_churn(&mut self) -> Result<Value> {
        let rounds = self.options.novelties.div_ceil(STAGE_COUNT * JOBS_PER_MACHINE);
        let mut stages = Vec::new();
        for stage in 0..STAGE_COUNT {
            let cpu = self.daemons.get_cpu_times()?;
            for round in stage * rounds..(stage + 1) * rounds {
                self.run_churn_round(round).await?;
            }
            let jobs = self.fleet.get_stats().start_count;
            let memory = self.daemons.get_memory_report()?;
            let cpu = self.daemons.get_cpu_report(cpu, (rounds * JOBS_PER_MACHINE).max(1))?;
            stages.push(json!({ "jobs": jobs, "memory_mib": memory, "cpu_ms_per_job": cpu }));
        }
        Ok(stages.into())
    }

    async fn run_churn_round(&mut self, round: u32) -> Result<()> {
        let policy = format!("Has{round} = {round}\nSTARTD_ATTRS = Has{round}\nSTART = TARGET.Bans{round} =!= true");
        self.fleet.add(&format!("visitor{round}.example"), JOBS_PER_MACHINE, &policy)?;
        let jobs = round * JOBS_PER_MACHINE..(round + 1) * JOBS_PER_MACHINE;
        for job in jobs.clone() {
            let lines = format!(
                "+{EXITS_IMMEDIATELY} = true\n+Needs{job} = {job}\nconcurrency_limits = licence{job}\n\
                 requirements = TARGET.Has{round} <= Needs{job} && TARGET.Lacks{job} =?= undefined\n\
                 rank = TARGET.Memory * {job}"
            );
            self.users.submit(&format!("visitor{job}"), &lines, 1).await?;
        }
        self.fleet.wait_for_starts(jobs.end).await?;
        self.fleet.stop_all().await;
        Ok(())
    }
}
