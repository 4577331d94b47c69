//! The local and the scheduler universe. Their jobs run on a startd inside the schedd's process, for which the schedd makes the matches.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kuntur_classad::{Ad, Name};
use kuntur_model::{ClaimId, ConcurrencyLimits, JobId, Now, attr, get_submitter};
use kuntur_protocol::credentials::Ticket;
use kuntur_protocol::messages::{LOCAL_STARTD, Match, NegotiatorToStartd};

use crate::state::Schedd;
use crate::state::job::completion::mark_failed_start;
use crate::state::job::edits::strip_prefix_ignore_case;
use crate::state::queue::Queue;

const MATCH_TTL: Duration = Duration::from_secs(30);
/// The memory and disk of each local slot, large enough that no job reaches the limit.
const UNLIMITED_MIB: i64 = 1 << 22;
/// The negotiator's claim ids start at the Unix time in microseconds, which is far below this.
const FIRST_LOCAL_CLAIM_ID: u64 = 1 << 62;

#[derive(Default)]
pub struct LocalMatches {
    /// The expiry time of the match of each job that has been matched and not fetched.
    deadlines: BTreeMap<JobId, Duration>,
    last_claim_id: u64,
}

/// Returns true if the schedd made the match. Such claims are not reported to the negotiator.
pub fn is_local_claim(claim: ClaimId) -> bool {
    claim.0 >= FIRST_LOCAL_CLAIM_ID
}

/// Returns the ad to send to the local startd: without file transfer, and without resource limits.
pub fn to_local_job_ad(job: Ad) -> Ad {
    let is_resource_request =
        |name: &&Name| strip_prefix_ignore_case(name, "Request").is_some() && **name != *attr::REQUEST_CPUS;
    let request_names: Vec<Name> = job.iter().map(|(name, _)| name).filter(is_resource_request).cloned().collect();
    request_names.into_iter().fold(job.with(&*attr::SHOULD_TRANSFER_FILES, "NO"), |job, name| job.with(name, 0))
}

impl LocalMatches {
    pub fn next_deadline(&self) -> Option<Duration> {
        self.deadlines.values().min().copied()
    }

    pub fn remove_match(&mut self, job: JobId) {
        self.deadlines.remove(&job);
    }
}

impl Schedd {
    /// Requeues the running local jobs. Call it at process startup, because the local startd ended with the previous
    /// process.
    pub fn requeue_local_runs(&mut self, now: Now) {
        for claim in self.claims.get_startd_claims(LOCAL_STARTD) {
            self.handle_claim_loss(claim, "the schedd restarted", now);
        }
    }

    pub(in crate::state) fn match_local_jobs(&mut self, now: Now) {
        let expired: Vec<_> =
            self.local_matches.deadlines.extract_if(.., |_, deadline| *deadline <= now.monotonic).collect();
        for (id, _) in expired {
            if self.queue.is_runnable_locally(id) {
                let reason = "the local startd did not fetch the job; see the schedd's log";
                self.edit_job(id, |job| mark_failed_start(job.ad_mut(), LOCAL_STARTD, reason, now));
            }
        }
        for id in self.select_local_jobs() {
            self.match_local_job(id, now);
        }
    }

    /// Iterates over the jobs that run on the local startd.
    pub(in crate::state) fn iter_local_runs(&self) -> impl Iterator<Item = JobId> {
        let claims = self.claims.get_startd_claims(LOCAL_STARTD);
        claims.into_iter().filter_map(|claim| Some(self.claims.get(claim)?.run.id.job))
    }

    /// Returns the unmatched jobs that the limits of their universe allow to start.
    fn select_local_jobs(&self) -> Vec<JobId> {
        let Queue { runnable_local_jobs, runnable_scheduler_jobs, .. } = &self.queue;
        if runnable_local_jobs.is_empty() && runnable_scheduler_jobs.is_empty() {
            return Vec::new();
        }
        let mut local_count = 0;
        let mut scheduler_counts = BTreeMap::<&str, usize>::new();
        for id in self.iter_local_runs().chain(self.local_matches.deadlines.keys().copied()) {
            match self.queue.get(id).is_some_and(|job| job.is_scheduler_universe) {
                true => *scheduler_counts.entry(self.queue.get_owner(id)).or_default() += 1,
                false => local_count += 1,
            }
        }
        let select = |ids: &BTreeSet<JobId>, capacity| {
            let unmatched = ids.iter().filter(|id| !self.local_matches.deadlines.contains_key(id));
            unmatched.take(capacity).copied().collect::<Vec<_>>()
        };
        let mut selected = Vec::new();
        for (owner, ids) in runnable_scheduler_jobs {
            let running_count = scheduler_counts.get(owner.as_str()).copied().unwrap_or(0);
            selected.extend(select(ids, self.settings.max_scheduler_jobs_per_owner.saturating_sub(running_count)));
        }
        selected.sort_unstable();
        selected.truncate(self.settings.max_scheduler_jobs.saturating_sub(scheduler_counts.values().sum()));
        selected.extend(select(runnable_local_jobs, self.settings.max_local_jobs.saturating_sub(local_count)));
        selected
    }

    fn match_local_job(&mut self, id: JobId, now: Now) {
        self.local_matches.deadlines.insert(id, now.monotonic + MATCH_TTL);
        self.local_matches.last_claim_id =
            (self.local_matches.last_claim_id + 1).max(FIRST_LOCAL_CLAIM_ID + now.wall.as_micros() as u64);
        let claim = ClaimId(self.local_matches.last_claim_id);
        let job = &self.queue.get_job(id).ad;
        let schedd = self.identity.name.clone();
        let submitter = get_submitter(job, &self.identity.uid_domain).unwrap_or_default();
        let ticket = self.identity.key.sign_ticket(&Ticket {
            claim,
            startd: LOCAL_STARTD.into(),
            schedd: schedd.clone(),
            submitter: submitter.clone(),
            job: id,
            limits: ConcurrencyLimits::default(),
            expires: self.get_ticket_time(now) + MATCH_TTL.as_secs() as i64,
            term: u64::MAX,
            gang_position: None,
        });
        let local_match = Match {
            claim,
            schedd: schedd.clone(),
            submitter,
            slot: format!("slot1@{LOCAL_STARTD}"),
            job_id: id,
            job: Ad::new()
                .with(&*attr::REQUEST_CPUS, job.int(&*attr::REQUEST_CPUS).unwrap_or(1))
                .with(&*attr::REQUEST_MEMORY, UNLIMITED_MIB)
                .with(&*attr::REQUEST_DISK, UNLIMITED_MIB * 1024),
            waits: false,
            victims: Vec::new(),
            ticket,
            valid_for: MATCH_TTL,
            gang_position: None,
        };
        let address = NegotiatorToStartd::ScheddAddress { name: schedd, address: self.identity.address.clone() };
        self.effects.to_local_startd.extend([address, NegotiatorToStartd::Match(Box::new(local_match))]);
    }
}
