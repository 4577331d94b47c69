//! Runs one negotiation cycle over a snapshot of a pool. `files` and `live` obtain a snapshot, and `comparison`
//! compares two policies on it.

mod ad_file;
mod comparison;
mod files;
mod live;
mod loading;
mod priorities;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kuntur_classad::Ad;
use kuntur_config::Config;
use kuntur_matchmaker::{Match, Matchmaker, Policy, ReasonUpdate};
use kuntur_model::{ClaimId, LOCAL_UNIVERSE, attr};

pub use self::comparison::{BeforeAfter, Comparison, Eviction, SubmitterAllocation, SubmitterComparison};
pub use self::files::split_accounts;
use self::loading::{add_jobs, add_slots};
pub use self::priorities::PriorityTable;
pub(crate) use self::priorities::read_factor;

/// The universes whose jobs use no slot: scheduler, grid and local.
const SLOTLESS_UNIVERSES: [i64; 3] = [7, 9, LOCAL_UNIVERSE];

/// A pool's slots, jobs and submitters, as `status -long`, `q -long` and `userprio -long` print them.
#[derive(Clone)]
pub struct Snapshot {
    pub config: Config,
    pub slots: Vec<Ad>,
    pub jobs: Vec<Ad>,
    pub users: Vec<Ad>,
}

pub struct NegotiationResult {
    pub matches: Vec<Match>,
    /// The requests that still have idle jobs.
    pub pending: Vec<ReasonUpdate>,
    /// The time from parsed ads to the finished plan, including grouping, compilation and indexing.
    pub cycle_duration: Duration,
    /// The job ads if a rebalancing strategy is enabled. Otherwise they are freed before the cycle.
    pub(crate) jobs: Vec<Ad>,
    /// The matchmaker after the cycle.
    pub matchmaker: Matchmaker,
    pub priorities: PriorityTable,
}

impl Snapshot {
    pub fn negotiate(self, now: i64, seed: u64) -> Result<NegotiationResult> {
        let policy = self.build_policy()?;
        let started = Instant::now();
        let (mut matchmaker, priorities, mut jobs) = self.load(policy, now)?;
        if matchmaker.policy().rebalancing.is_none() {
            jobs = Vec::new();
        }
        let matches = matchmaker.run_cycle(now, seed, &|submitter| priorities.get(submitter));
        let cycle_duration = started.elapsed();
        let mut pending = matchmaker.take_reason_updates(now, seed);
        pending.retain(|reason| reason.pending_reason.is_some());

        Ok(NegotiationResult { matches, pending, cycle_duration, jobs, matchmaker, priorities })
    }

    /// Builds the policy. If `UID_DOMAIN` is not set, it is inferred from the ads instead of defaulting to the local
    /// host name.
    pub(crate) fn build_policy(&self) -> Result<Policy> {
        let mut policy = Policy::new(&self.config)?;
        if !self.config.for_daemon("NEGOTIATOR").is_set("UID_DOMAIN") {
            let sources = [(&self.users, "Name"), (&self.slots, "RemoteUser"), (&self.jobs, "User")];
            let domain = sources.into_iter().find_map(|(ads, name)| find_most_common_domain(ads, name));
            policy.uid_domain = domain.unwrap_or(policy.uid_domain);
        }
        Ok(policy)
    }

    /// Loads the snapshot into a new matchmaker. Also returns the priorities and the job ads.
    fn load(mut self, policy: Policy, now: i64) -> Result<(Matchmaker, PriorityTable, Vec<Ad>)> {
        let priorities = PriorityTable::new(&self.users, policy.priorities.clone()).context("in users.ads")?;
        policy.constraints.remove_excluded_jobs(&mut self.jobs, &policy.uid_domain, get_schedd_name);
        // A snapshot has no starvation timers.
        let reservation_wait = policy.reservation_wait.filter(|wait| wait.as_secs() == 0);
        let mut matchmaker = Matchmaker::new(Policy { reservation_wait, ..policy }, ClaimId(0));
        add_slots(&mut matchmaker, self.slots, now).context("in slots.ads")?;
        add_jobs(&mut matchmaker, &self.jobs).context("in jobs.ads")?;
        Ok((matchmaker, priorities, self.jobs))
    }
}

fn find_most_common_domain(ads: &[Ad], attribute: &str) -> Option<String> {
    let mut counts = BTreeMap::<String, usize>::new();
    let domains = ads.iter().filter_map(|ad| Some(ad.string(attribute)?.rsplit_once('@')?.1.to_owned()));
    for domain in domains {
        *counts.entry(domain).or_default() += 1;
    }
    counts.into_iter().max_by_key(|(_, count)| *count).map(|(domain, _)| domain)
}

/// Returns the parent of a dynamic slot. HTCondor has no `ParentSlot` attribute, but names the children of `slot1@host`
/// like `slot1_2@host`.
pub(crate) fn get_parent_name(name: &str, slot: &Ad) -> Option<String> {
    slot.holds(&*attr::DYNAMIC_SLOT).then(|| slot.string(&*attr::PARENT_SLOT).or_else(|| derive_parent_name(name)))?
}

pub(crate) fn derive_parent_name(name: &str) -> Option<String> {
    name.split_once('@').and_then(|(slot, host)| Some(format!("{}@{host}", slot.rsplit_once('_')?.0)))
}

pub(crate) fn is_slotless(job: &Ad) -> bool {
    job.int(&*attr::JOB_UNIVERSE).is_some_and(|universe| SLOTLESS_UNIVERSES.contains(&universe))
}

pub(crate) fn get_schedd_name(job: &Ad) -> Option<String> {
    job.value(&*attr::GLOBAL_JOB_ID).as_str()?.split('#').next().map(str::to_owned)
}
