//! Selects the job for a claim: first the matched job, and then equivalent jobs (claim reuse).

use kuntur_classad::{Ad, Context};
use kuntur_model::{
    Affinities, ConcurrencyLimits, Gang, JobId, Now, Resources, attr, get_submitter, meets_requirements,
};
use kuntur_protocol::credentials::Ticket;

use super::local::is_local_claim;
use crate::state::Schedd;
use crate::store::{ClaimRecord, ReuseKey};

/// The selected job, or the reason for the `ReleaseClaim` message.
pub type SelectedJob = Result<JobId, &'static str>;

impl Schedd {
    /// Returns the matched job, or an equivalent one if that can no longer run. `ticket` already gives the slot to the
    /// submitter, so this needs no reuse permission.
    pub(in crate::state) fn select_first_job(
        &self,
        ticket: &Ticket,
        slot: &Ad,
        offered_slot: &Ad,
        now: Now,
    ) -> SelectedJob {
        if is_local_claim(ticket.claim) {
            return self
                .queue
                .is_runnable_locally(ticket.job)
                .then_some(ticket.job)
                .ok_or("the job is no longer runnable");
        }
        self.check_start_allowance()?;
        let matched =
            self.queue.get(ticket.job).filter(|job| is_match_still_valid(&job.ad, ticket, slot, offered_slot, now));
        if matched.is_some_and(|job| job.is_runnable() && can_run(&job.ad, ticket, offered_slot, now)) {
            return Ok(ticket.job);
        }
        let reuse_key = matched
            .map_or_else(|| ReuseKey::from_claimed_slot(slot), |job| ReuseKey::from_job(&job.ad, offered_slot, now));
        self.select_equivalent_job(&reuse_key, ticket, offered_slot, now)
    }

    pub(in crate::state) fn select_next_job(
        &self,
        ClaimRecord { ticket, offered_slot, reuse_key, .. }: &ClaimRecord,
        now: Now,
    ) -> SelectedJob {
        if is_local_claim(ticket.claim) || !self.negotiator.permits_reuse(&ticket.submitter, now.monotonic) {
            return Err("the negotiator has not permitted claim reuse");
        }
        self.do_limits_allow_reuse().ok_or("MAX_JOBS_RUNNING or JOB_START_DELAY does not allow claim reuse")?;
        self.select_equivalent_job(reuse_key, ticket, offered_slot, now)
    }

    /// Returns the submitter's first job if it fits the claim. Later jobs are not considered, or they could starve a
    /// job of higher priority.
    fn select_equivalent_job(&self, first_job_key: &ReuseKey, ticket: &Ticket, slot: &Ad, now: Now) -> SelectedJob {
        let id = self.queue.requests.find_next_job(&ticket.submitter).ok_or("the submitter has no runnable job")?;
        let job = &self.queue.get_job(id).ad;
        if Affinities::from_ad(job) != Ok(None) {
            return Err("the submitter's next job has affinity rules, so the negotiator must place it");
        }
        let reuse_key = ReuseKey::from_job(job, slot, now);
        let is_suitable = reuse_key.machine_rank >= first_job_key.machine_rank
            && reuse_key.size == first_job_key.size
            && can_run(job, ticket, slot, now);
        if is_suitable { Ok(id) } else { Err("the submitter's next job does not match this slot") }
    }
}

/// Returns true if a member of gang `job` may run on the claim of `record`.
pub fn can_member_run(job: &Ad, record: &ClaimRecord, now: Now) -> bool {
    let ClaimRecord { ticket, offered_slot, .. } = record;
    is_match_still_valid(job, ticket, &record.build_slot_ad(), offered_slot, now)
        && can_run(job, ticket, offered_slot, now)
}

/// Returns false if `job` has been edited since the match, to have another submitter or to request more than `slot`
/// has.
fn is_match_still_valid(job: &Ad, ticket: &Ticket, slot: &Ad, offered_slot: &Ad, now: Now) -> bool {
    let domain = ticket.submitter.rsplit('@').next().unwrap_or_default();
    let request = Context::new(job).target(offered_slot).at(now.unix());
    let required = collect_resource_amounts(offered_slot, |resource| {
        resource.get_allocated(request, offered_slot.int(&resource.name).unwrap_or(0))
    });
    get_submitter(job, domain).as_ref() == Some(&ticket.submitter)
        && required
            .iter()
            .zip(ReuseKey::from_claimed_slot(slot).size)
            .all(|(required, allocated)| *required <= allocated)
}

fn can_run(job: &Ad, ticket: &Ticket, slot: &Ad, now: Now) -> bool {
    Gang::is_gang_job(job) == ticket.gang_position.is_some()
        && ConcurrencyLimits::from_ad(job) == ticket.limits
        && meets_requirements(job, slot, now)
        && meets_requirements(slot, job, now)
}

impl ReuseKey {
    pub(in crate::state) fn from_job(job: &Ad, slot: &Ad, now: Now) -> ReuseKey {
        let rank = Context::new(slot).target(job).at(now.unix()).attribute(&*attr::RANK).as_number();
        let size = collect_resource_amounts(slot, |resource| {
            resource.get_requested(Context::new(job).target(slot).at(now.unix()))
        });
        ReuseKey { machine_rank: to_finite_rank(rank), size }
    }

    /// Returns the key of the job that `slot` was claimed for, as far as the slot ad shows it.
    fn from_claimed_slot(slot: &Ad) -> ReuseKey {
        let size = collect_resource_amounts(slot, |resource| slot.int(&resource.name).unwrap_or(0));
        ReuseKey { machine_rank: to_finite_rank(slot.number(&*attr::CURRENT_RANK)), size }
    }
}

fn collect_resource_amounts(slot: &Ad, get_amount: impl Fn(&kuntur_model::Resource) -> i64) -> Vec<i64> {
    let is_partitioned = slot.holds(&*attr::DYNAMIC_SLOT) || slot.holds(&*attr::PARTITIONABLE_SLOT);
    if is_partitioned { Resources::from_ad(slot).iter().map(get_amount).collect() } else { Vec::new() }
}

/// Maps a missing or NaN rank to zero and clamps infinities, which the store's JSON cannot represent.
fn to_finite_rank(rank: Option<f64>) -> f64 {
    rank.filter(|rank| !rank.is_nan()).unwrap_or(0.0).clamp(f64::MIN, f64::MAX)
}
