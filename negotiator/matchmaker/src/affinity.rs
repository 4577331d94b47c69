//! Affinity, anti-affinity and spread: where a job may run, given where its submitter's labelled jobs are. No job is
//! evicted to satisfy these rules.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use kuntur_classad::{Meter, Name};
use kuntur_model::{Affinities, AffinityKind, AffinityRule, PendingReason};
use rustc_hash::FxHashMap;

use crate::index::{Row, RowSet};
use crate::pool::{Allocation, CountsByDomain, Domain, Pool, TopologyDomains};
use crate::shares::AccountId;

/// The steps charged for assigning one slot to its topology domain.
const STEPS_PER_SLOT: usize = 10;

/// Returns whether the job could run on a parent slot if that were empty. Only the domains of such slots count for a
/// spread.
pub type FeasibilityCheck<'a> = &'a dyn Fn(Row) -> bool;

/// A job's own rules, and the anti-affinity rules of other jobs against its labels.
pub struct AffinityConstraints {
    account: AccountId,
    rules: Vec<AffinityConstraint>,
}

pub struct AffinityConstraint {
    affinity: AffinityRule,
    is_own: bool,
    /// 1 if the job itself has the rule's label, and otherwise 0.
    own_count: i64,
    counts: Rc<RefCell<CountsByDomain>>,
    min_domain: Cell<MinDomain>,
    eligible: RefCell<FxHashMap<Domain, bool>>,
}

/// An eligible domain with the minimum job count, as of `removal_count` removals.
#[derive(Clone, Copy, Default)]
struct MinDomain {
    domain: Domain,
    count: i64,
    removal_count: u64,
}

impl AffinityConstraints {
    /// Collects the constraints of a job with `affinities`. The result is incomplete if `meter` is exhausted.
    pub fn new(pool: &Pool, account: AccountId, affinities: &Affinities, meter: &Meter) -> AffinityConstraints {
        let mut constraints = AffinityConstraints::from_own_rules(pool, account, affinities, meter);
        let mut label_index = pool.label_index.borrow_mut();
        for label in &affinities.labels {
            let anti_affinity_jobs = label_index.get_label_counts(account, label).anti_affinity_jobs.iter_mut();
            for (topology_key, slot_counts) in anti_affinity_jobs.take_while(|_| !meter.is_spent()) {
                let foreign_rule = AffinityRule {
                    kind: AffinityKind::AntiAffinity,
                    label: label.clone(),
                    topology_key: topology_key.clone(),
                };
                constraints.rules.push(AffinityConstraint::new(
                    foreign_rule,
                    false,
                    affinities,
                    slot_counts.get_domain_counts(get_metered_domains(pool, topology_key, meter)),
                ));
            }
        }
        constraints
    }

    fn from_own_rules(pool: &Pool, account: AccountId, affinities: &Affinities, meter: &Meter) -> AffinityConstraints {
        let mut label_index = pool.label_index.borrow_mut();
        let to_constraint = |rule: &AffinityRule| {
            let label = label_index.get_label_counts(account, &rule.label);
            let slot_counts =
                if rule.kind == AffinityKind::Affinity { &mut label.active_jobs } else { &mut label.labelled_jobs };
            AffinityConstraint::new(
                rule.clone(),
                true,
                affinities,
                slot_counts.get_domain_counts(get_metered_domains(pool, &rule.topology_key, meter)),
            )
        };
        AffinityConstraints { account, rules: affinities.rules.iter().map(to_constraint).collect() }
    }

    /// Returns the first constraint that excludes the job from `row`.
    pub fn find_violated_rule(&self, row: Row, is_feasible: FeasibilityCheck) -> Option<&AffinityConstraint> {
        self.rules.iter().find(|rule| !rule.allows_row(row, 0, is_feasible))
    }

    /// Returns the pending reason if a rule excludes the job from every slot, regardless of capacity.
    pub fn find_unsatisfiable_rule(&self) -> Option<PendingReason> {
        self.rules.iter().find_map(|rule| {
            let AffinityRule { kind, label, topology_key } = &rule.affinity;
            let counts = rule.counts.borrow();
            if *kind != AffinityKind::AntiAffinity
                && (0..counts.domains.len()).all(|domain| counts.domains.get_rows(domain).is_empty())
            {
                return Some(PendingReason::NoDomains(topology_key.to_string()));
            }
            (*kind == AffinityKind::Affinity && rule.own_count == 0 && counts.count_occupied_domains() == 0)
                .then(|| PendingReason::NoLabelledJob(label.clone()))
        })
    }

    /// Adds to `excluded` the rows that the domain counts alone rule out. Other rows may still violate a rule.
    pub fn add_excluded_rows(&self, all_rows: &RowSet, excluded: &mut RowSet, is_feasible: FeasibilityCheck) {
        for rule in &self.rules {
            let counts = rule.counts.borrow();
            match rule.affinity.kind {
                AffinityKind::Affinity if rule.own_count > 0 && counts.count_occupied_domains() == 0 => {}
                AffinityKind::Affinity => {
                    let mut rows_without_label = all_rows.clone();
                    rows_without_label.difference_with(&counts.rows);
                    excluded.union_with(&rows_without_label);
                }
                AffinityKind::Spread(skew)
                    if rule.get_min_count(&counts, is_feasible) + i64::from(skew) > rule.own_count => {}
                AffinityKind::AntiAffinity | AffinityKind::Spread(_) => excluded.union_with(&counts.rows),
            }
        }
    }

    /// Returns a version that changes whenever an excluded slot may have become allowed.
    pub fn get_exclusion_version(&self, is_feasible: FeasibilityCheck) -> u64 {
        let get_rule_version = |rule: &AffinityConstraint| {
            let counts = rule.counts.borrow();
            let progress = match rule.affinity.kind {
                AffinityKind::Affinity => counts.count_occupied_domains() as u64,
                AffinityKind::AntiAffinity => 0,
                AffinityKind::Spread(_) => rule.get_min_count(&counts, is_feasible) as u64,
            };
            (counts.removal_count << 32) + progress
        };
        self.rules.iter().map(get_rule_version).fold(0, u64::wrapping_add)
    }

    /// Returns whether evicting `victims` from `row` would remove the domain's last job with a label that this job has
    /// affinity to.
    pub fn would_lose_affinity<'a>(&self, row: Row, victims: impl Iterator<Item = &'a Allocation> + Clone) -> bool {
        self.rules.iter().filter(|rule| rule.affinity.kind == AffinityKind::Affinity).any(|rule| {
            let has_label = |victim: &&Allocation| {
                let labels = victim.claim_info.placement.affinities.as_ref();
                victim.account == self.account && labels.is_some_and(|labels| labels.has_label(&rule.affinity.label))
            };
            let counts = rule.counts.borrow();
            let lost_count = victims.clone().filter(has_label).count() as i64;
            lost_count > 0
                && counts.domains.get_domain(row).is_some_and(|domain| counts.get_count(domain) <= lost_count)
        })
    }

    /// Returns the topologies in which each member of a gang needs a domain of its own.
    pub fn list_self_anti_affinity_domains(&self) -> impl Iterator<Item = Rc<TopologyDomains>> {
        self.list_self_referencing_rules(AffinityKind::AntiAffinity).map(|rule| rule.counts.borrow().domains.clone())
    }

    /// Returns the topologies in which all members must share a domain, if no other job has their label.
    pub fn list_self_affinity_domains(&self) -> Vec<Rc<TopologyDomains>> {
        self.list_self_referencing_rules(AffinityKind::Affinity)
            .map(|rule| rule.counts.borrow().domains.clone())
            .collect()
    }

    /// Returns whether a gang's other members must be placed in the domain of its first member.
    pub fn must_follow_first_member(&self) -> bool {
        self.list_self_referencing_rules(AffinityKind::Affinity)
            .map(|rule| rule.counts.borrow().count_occupied_domains())
            .max()
            == Some(0)
    }

    fn list_self_referencing_rules(&self, kind: AffinityKind) -> impl Iterator<Item = &AffinityConstraint> {
        self.rules.iter().filter(move |rule| rule.is_own && rule.own_count > 0 && rule.affinity.kind == kind)
    }
}

fn get_metered_domains(pool: &Pool, topology_key: &Name, meter: &Meter) -> Rc<TopologyDomains> {
    meter.spend(if pool.has_domains(topology_key) { 1 } else { STEPS_PER_SLOT * pool.parent_slots.len() });
    pool.get_domains(topology_key)
}

impl AffinityConstraint {
    fn new(
        affinity: AffinityRule,
        is_own: bool,
        affinities: &Affinities,
        counts: Rc<RefCell<CountsByDomain>>,
    ) -> AffinityConstraint {
        let own_count = affinities.has_label(&affinity.label).into();
        AffinityConstraint {
            affinity,
            is_own,
            own_count,
            counts,
            min_domain: Cell::default(),
            eligible: RefCell::default(),
        }
    }

    /// Returns whether the rule allows `row`. `present_count` is 1 if the counts already include the job there.
    fn allows_row(&self, row: Row, present_count: i64, is_feasible: FeasibilityCheck) -> bool {
        let counts = self.counts.borrow();
        let Some(domain) = counts.domains.get_domain(row) else {
            return self.affinity.kind == AffinityKind::AntiAffinity;
        };
        let other_count = counts.get_count(domain) - present_count;
        match self.affinity.kind {
            AffinityKind::AntiAffinity => other_count == 0,
            // Without the second condition, the first of several jobs with affinity to each other could never start.
            AffinityKind::Affinity => {
                other_count > 0 || (self.own_count > 0 && counts.count_occupied_domains() as i64 == present_count)
            }
            AffinityKind::Spread(skew) => {
                other_count + self.own_count - self.get_min_count(&counts, is_feasible) <= skew.into()
            }
        }
    }

    /// Returns the minimum job count among the eligible domains. Without removals it never decreases, so the search
    /// resumes from the last result.
    fn get_min_count(&self, counts: &CountsByDomain, is_feasible: FeasibilityCheck) -> i64 {
        let last = self.min_domain.get();
        let domains = &counts.domains;
        let lower_bound = if last.removal_count == counts.removal_count { last.count } else { 0 };
        let mut eligible = self.eligible.borrow_mut();
        let mut best: Option<MinDomain> = None;
        for domain in (last.domain..domains.len()).chain(0..last.domain) {
            let count = counts.get_count(domain);
            if best.is_none_or(|best| count < best.count)
                && *eligible
                    .entry(domain)
                    .or_insert_with(|| domains.get_rows(domain).iter().any(|row| is_feasible(*row)))
            {
                best = Some(MinDomain { domain, count, removal_count: counts.removal_count });
                if count == lower_bound {
                    break;
                }
            }
        }
        self.min_domain.set(best.unwrap_or_default());
        self.min_domain.get().count
    }

    /// Adds all rows in the domain of `row` to `excluded`.
    pub fn add_domain_rows(&self, row: Row, excluded: &mut RowSet) {
        let domains = &self.counts.borrow().domains;
        if let Some(domain) = domains.get_domain(row) {
            domains.add_rows_to(domain, excluded);
        }
    }

    pub fn get_pending_reason(&self) -> PendingReason {
        let rule = Box::new(self.affinity.clone());
        if self.is_own { PendingReason::Affinity(rule) } else { PendingReason::AntiAffinity(rule) }
    }
}

/// Returns the first of the own rules of `allocation` that its location, `row`, violates. A spread counts every domain
/// that is in service.
pub fn find_violated_own_rule(pool: &Pool, row: Row, allocation: &Allocation) -> Option<AffinityRule> {
    let affinities = allocation.claim_info.placement.affinities.as_ref().filter(|_| allocation.is_active())?;
    let constraints =
        AffinityConstraints::from_own_rules(pool, allocation.account, affinities, &Meter::new(usize::MAX));
    let is_in_service = &|row: Row| pool.parent_slots[row].is_in_service();
    let violated = constraints.rules.into_iter().find(|rule| !rule.allows_row(row, rule.own_count, is_in_service));
    violated.map(|rule| rule.affinity)
}
