//! Checks that no acknowledged job is lost, and that none leaves the queue twice.

use std::collections::{BTreeMap, BTreeSet};

use kuntur_schedd::Schedd;

use super::GlobalJobId;
use crate::Host;

#[derive(Default)]
pub struct QueueAudit {
    /// For each schedd and cluster, the procs that must be in the queue.
    expected_procs: BTreeMap<(Host, u32), BTreeSet<u32>>,
    removed: BTreeSet<GlobalJobId>,
    archived: BTreeSet<GlobalJobId>,
}

impl QueueAudit {
    pub fn acknowledge(&mut self, schedd: Host, cluster: u32, size: u32) {
        let is_kept = |proc: &u32| {
            !self.removed.contains(&GlobalJobId { schedd, id: kuntur_model::JobId { cluster, proc: *proc } })
        };
        let previous = self.expected_procs.insert((schedd, cluster), (0..size).filter(is_kept).collect());
        assert!(previous.is_none(), "{schedd} has acknowledged two clusters as {cluster}");
    }

    pub fn record_removal(&mut self, job: GlobalJobId) {
        self.removed.insert(job);
        self.remove_expected(job);
    }

    pub fn record_archival(&mut self, job: GlobalJobId, has_terminated: bool) {
        assert!(self.archived.insert(job), "{job} leaves the queue twice");
        assert!(
            has_terminated || self.removed.contains(&job),
            "{job} leaves the queue, but it neither terminated nor was removed"
        );
        self.remove_expected(job);
    }

    fn remove_expected(&mut self, job: GlobalJobId) {
        self.expected_procs
            .entry((job.schedd, job.id.cluster))
            .and_modify(|expected_procs| _ = expected_procs.remove(&job.id.proc));
    }

    pub fn check_no_job_is_lost(&self, host: Host, schedd: &Schedd) {
        for ((_, cluster), expected_procs) in self
            .expected_procs
            .range((host, 0)..=(host, u32::MAX))
            .filter(|(_, expected_procs)| !expected_procs.is_empty())
        {
            let queued =
                schedd.get_progress(*cluster).map_or(0, |jobs| jobs.idle + jobs.running + jobs.suspended + jobs.held);
            assert!(
                queued as usize >= expected_procs.len(),
                "{host} has {queued} of cluster {cluster}'s jobs {expected_procs:?}"
            );
        }
    }
}
