//! The schedd's own ad, which `status -schedd` prints.

use kuntur_classad::Ad;
use kuntur_model::{JobStatus, Now, attr, version};
use kuntur_protocol::credentials::get_host_name;
use kuntur_protocol::messages::LOCAL_STARTD;

use crate::state::Schedd;

impl Schedd {
    pub fn build_schedd_ad(&self, now: Now) -> Ad {
        let count_jobs = |status| self.queue.owners().map(|(_, counts)| counts.get(status)).sum::<usize>();
        let owner_count = self.queue.owners().filter(|(_, counts)| counts.total() > 0).count();
        let scheduler_count = self.iter_local_runs().filter(|id| self.queue.get_job(*id).is_scheduler_universe).count();
        let counts = [
            ("TotalJobAds", self.queue.owners().map(|(_, counts)| counts.total()).sum()),
            ("TotalIdleJobs", count_jobs(JobStatus::Idle)),
            ("TotalRunningJobs", count_jobs(JobStatus::Running) + count_jobs(JobStatus::Suspended)),
            ("TotalHeldJobs", count_jobs(JobStatus::Held)),
            ("TotalRemovedJobs", count_jobs(JobStatus::Removed)),
            ("TotalLocalJobsIdle", self.queue.runnable_local_jobs.len()),
            ("TotalLocalJobsRunning", self.claims.count_startd_claims(LOCAL_STARTD) - scheduler_count),
            ("TotalSchedulerJobsIdle", self.queue.runnable_scheduler_jobs.values().map(|ids| ids.len()).sum()),
            ("TotalSchedulerJobsRunning", scheduler_count),
            ("NumOwners", owner_count),
            ("NumUsers", owner_count),
            ("TransferQueueMaxUploading", self.settings.transfer_limits.max_input_transfers),
            ("TransferQueueMaxDownloading", self.settings.transfer_limits.max_output_transfers),
        ];
        let address = format!("<{}>", self.identity.address);
        let mut ad = version::get_attributes()
            .with("MyType", "Scheduler")
            .with(&*attr::NAME, self.identity.name.as_str())
            .with(&*attr::MACHINE, get_host_name(&self.identity.name))
            .with("MyAddress", address.as_str())
            .with("ScheddIpAddr", address)
            .with("MyCurrentTime", now.unix())
            .with("DaemonStartTime", self.epoch.as_secs() as i64)
            .with("MaxJobsRunning", self.settings.start_limits.max_running_jobs.unwrap_or(i32::MAX as u32));
        ad.extend(counts.map(|(name, count)| (name, count as i64)));
        ad.extend(self.outcome_counts.list_attributes());
        ad.set("JobsStarted", ["JobsExited", "TotalRunningJobs"].iter().filter_map(|name| ad.int(*name)).sum::<i64>());
        ad
    }
}
