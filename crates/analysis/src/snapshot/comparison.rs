//! Runs one cycle under each of two policies and compares the results.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use anyhow::Result;
use kuntur_classad::Ad;
use kuntur_config::{Config, knobs};
use kuntur_matchmaker::{Match, Policy, PriorityPolicy};
use kuntur_model::format::round_to_thousandths;
use kuntur_model::{JobId, attr};
use serde::Serialize;

use super::Snapshot;

/// Name prefixes of the negotiator knobs that do not affect a single cycle.
const NON_CYCLE_KNOB_PREFIXES: [&str; 5] =
    ["PRIORITY_HALFLIFE", "NEGOTIATOR_INTERVAL", "CLASSAD_LIFETIME", "MATCH_TIMEOUT", "REBALANCE_"];

/// `before` values are for the snapshot's policy, and `after` values for the other policy.
#[derive(Debug, Serialize)]
pub struct Comparison {
    /// The knobs that differ and that affect a cycle.
    #[serde(rename = "changed")]
    pub changed_knobs: Vec<String>,
    /// The knobs that differ but whose effect a snapshot cannot show.
    #[serde(rename = "unseen")]
    pub unobservable_knobs: Vec<String>,
    /// Sorted by weight gain, in descending order.
    pub submitters: Vec<SubmitterComparison>,
    pub evictions: BeforeAfter<Vec<Eviction>>,
    /// The number of jobs that start under both policies, but in different slots.
    #[serde(rename = "placed_elsewhere")]
    pub relocated_count: usize,
}

#[derive(Debug, Default, Serialize)]
pub struct BeforeAfter<T> {
    pub before: T,
    pub after: T,
}

#[derive(Debug, Serialize)]
pub struct SubmitterComparison {
    pub name: String,
    #[serde(flatten)]
    pub allocations: BeforeAfter<SubmitterAllocation>,
}

/// A submitter's result under one policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct SubmitterAllocation {
    /// The slot weight in use after the cycle's matches and evictions.
    pub weight: f64,
    /// The slot weight that fair share converges to as jobs end. Unschedulable jobs are excluded.
    #[serde(rename = "due")]
    pub fair_share: f64,
    pub started: usize,
    pub evicted: usize,
}

#[derive(Debug, Serialize)]
pub struct Eviction {
    pub slot: String,
    pub submitter: String,
    /// The victim's job id, if its slot ad has one.
    pub job: Option<String>,
    #[serde(rename = "for_job")]
    pub preempting_job: String,
    #[serde(rename = "for_submitter")]
    pub preempting_submitter: String,
    #[serde(rename = "ground")]
    pub reason: &'static str,
}

/// The result of one cycle under one policy.
struct CycleResult {
    allocations: BTreeMap<String, SubmitterAllocation>,
    /// The matched slots by schedd and job id. A gang has several.
    slots: HashMap<(Rc<str>, JobId), Vec<Rc<str>>>,
    evictions: Vec<Eviction>,
}

impl Snapshot {
    pub fn compare(self, other: &Config, now: i64, seed: u64) -> Result<Comparison> {
        let snapshot_policy = self.build_policy()?;
        // Keep the snapshot's `UID_DOMAIN`, or the accounts would no longer match their jobs.
        let other_policy = Policy { uid_domain: snapshot_policy.uid_domain.clone(), ..Policy::new(other)? };
        let mut knobs = self.config.find_changed_knobs(other);
        knobs.retain(|knob| other.is_set(knob) || !knob.eq_ignore_ascii_case("UID_DOMAIN"));
        let (changed_knobs, unobservable_knobs) = knobs.into_iter().partition(|knob| self.is_observable(knob, other));
        let users = self
            .users
            .iter()
            .map(|user| apply_new_factor(user, &snapshot_policy.priorities, &other_policy.priorities))
            .collect();
        let after = Snapshot { users, ..self.clone() }.run_cycle(other_policy, now, seed)?;
        let before = self.run_cycle(snapshot_policy, now, seed)?;

        let is_relocated = |(job, slots): &(&_, &Vec<_>)| after.slots.get(*job).is_some_and(|other| other != *slots);
        Ok(Comparison {
            changed_knobs,
            unobservable_knobs,
            submitters: compare_submitters(&before, &after),
            relocated_count: before.slots.iter().filter(is_relocated).count(),
            evictions: BeforeAfter { before: before.evictions, after: after.evictions },
        })
    }

    /// Returns true if a change to `knob` can affect a cycle over this snapshot.
    fn is_observable(&self, knob: &str, other: &Config) -> bool {
        let has_reservation_delay =
            |config: &Config| config.for_daemon("NEGOTIATOR").get_number("RESERVATION_WAIT") != Ok(Some(0.0));
        match knob.to_ascii_uppercase().as_str() {
            "SLOT_WEIGHT" => self.slots.iter().all(|slot| !slot.contains(&*attr::SLOT_WEIGHT)),
            name if name.starts_with("RESERVATION_") => {
                !(has_reservation_delay(&self.config) && has_reservation_delay(other))
            }
            name => {
                knobs::is_negotiator_policy(name)
                    && !NON_CYCLE_KNOB_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            }
        }
    }

    fn run_cycle(self, policy: Policy, now: i64, seed: u64) -> Result<CycleResult> {
        let running = |slot: &Ad| slot.string(&*attr::NAME).zip(slot.string("JobId"));
        let running: HashMap<_, _> = self.slots.iter().filter_map(running).collect();
        let (mut matchmaker, priorities, _) = self.load(policy, now)?;
        let get_priority = |submitter: &str| priorities.get(submitter);
        let matches = matchmaker.run_cycle(now, seed, &get_priority);
        matchmaker.take_reason_updates(now, seed);
        let mut evicted_weights = HashMap::<&str, f64>::new();
        for victim in matches.iter().flat_map(|planned| &planned.victims) {
            *evicted_weights.entry(&victim.submitter).or_default() +=
                matchmaker.get_claim_info(victim.claim).map_or(0.0, |claim| claim.weight);
        }
        let accounts = matchmaker.usage_tracker().accounts.iter();
        let requeued: Vec<_> =
            accounts.map(|account| evicted_weights.get(&*account.name).copied().unwrap_or(0.0)).collect();
        let fair_shares = matchmaker.compute_fair_shares(&get_priority, |account| requeued[account]);

        let mut allocations = BTreeMap::new();
        let mut slots = HashMap::<_, Vec<_>>::new();
        let mut evictions = Vec::new();
        for (account, fair_share) in matchmaker.usage_tracker().accounts.iter().zip(fair_shares) {
            let weight = account.usage.to_f64();
            let fair_share = round_to_thousandths(fair_share);
            allocations.insert(
                account.name.to_string(),
                SubmitterAllocation { weight, fair_share, ..SubmitterAllocation::default() },
            );
        }
        for Match { schedd, job, submitter, slot, victims, .. } in matches {
            let job_slots = slots.entry((schedd, job)).or_default();
            allocations.entry(submitter.to_string()).or_default().started += usize::from(job_slots.is_empty());
            job_slots.push(slot);
            for victim in victims {
                allocations.entry(victim.submitter.to_string()).or_default().evicted += 1;
                evictions.push(Eviction {
                    job: running.get(&victim.slot).cloned(),
                    slot: victim.slot,
                    submitter: victim.submitter.to_string(),
                    preempting_job: job.to_string(),
                    preempting_submitter: submitter.to_string(),
                    reason: victim.reason.name(),
                });
            }
        }
        Ok(CycleResult { allocations, slots, evictions })
    }
}

/// Returns `user` with the `new` policy's factor if its factor equals the `old` policy's default, which implies that it
/// was not set explicitly.
fn apply_new_factor(user: &Ad, old: &PriorityPolicy, new: &PriorityPolicy) -> Ad {
    let name = user.string(&*attr::NAME).unwrap_or_default();
    let old = old.get_factor(&name);
    let new = new.get_factor(&name);
    let mut user = user.clone();
    if new != old && user.number("PriorityFactor").is_none_or(|factor| factor == old) {
        user.extend(user.number("Priority").map(|priority| ("Priority", priority / old * new)));
        user.set("PriorityFactor", new);
    }
    user
}

fn compare_submitters(before: &CycleResult, after: &CycleResult) -> Vec<SubmitterComparison> {
    let names: BTreeSet<_> = before.allocations.keys().chain(after.allocations.keys()).collect();
    let submitter = |name: &String| {
        let [before, after] = [before, after].map(|result| result.allocations.get(name).copied().unwrap_or_default());
        SubmitterComparison { name: name.clone(), allocations: BeforeAfter { before, after } }
    };
    let mut comparisons: Vec<_> = names.into_iter().map(submitter).collect();
    comparisons.sort_by(|left, right| {
        right
            .get_weight_gain()
            .total_cmp(&left.get_weight_gain())
            .then(right.get_fair_share_gain().total_cmp(&left.get_fair_share_gain()))
    });
    comparisons
}

impl SubmitterComparison {
    pub fn get_weight_gain(&self) -> f64 {
        self.allocations.after.weight - self.allocations.before.weight
    }

    pub fn get_fair_share_gain(&self) -> f64 {
        self.allocations.after.fair_share - self.allocations.before.fair_share
    }
}
