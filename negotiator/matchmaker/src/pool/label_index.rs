//! Indexes where each submitter's labelled jobs, and its jobs with anti-affinity to a label, are located.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use kuntur_classad::Name;
use kuntur_model::AffinityKind;
use rustc_hash::FxHashMap;

use super::{Allocation, Domain, TopologyDomains};
use crate::index::{Row, RowSet};
use crate::shares::AccountId;

#[derive(Default)]
pub struct LabelIndex(FxHashMap<AccountId, HashMap<String, LabelCounts>>);

#[derive(Default)]
pub struct LabelCounts {
    /// The jobs that have the label. A job that is being evicted counts until its claim ends.
    pub labelled_jobs: CountsBySlot,
    /// The subset of `labelled_jobs` that is neither leaving nor suspended.
    pub active_jobs: CountsBySlot,
    /// The jobs with anti-affinity to the label, by topology key.
    pub anti_affinity_jobs: BTreeMap<Name, CountsBySlot>,
}

/// The job count of each parent slot, and the per-domain aggregates that this cycle has requested.
#[derive(Default)]
pub struct CountsBySlot {
    counts: FxHashMap<Row, i64>,
    domain_counts: Vec<Rc<RefCell<CountsByDomain>>>,
}

/// The job count of each topology domain.
pub struct CountsByDomain {
    pub domains: Rc<TopologyDomains>,
    counts: FxHashMap<Domain, i64>,
    /// The rows of the domains that have at least one job.
    pub rows: RowSet,
    pub removal_count: u64,
}

impl LabelIndex {
    pub fn get_label_counts(&mut self, account: AccountId, label: &str) -> &mut LabelCounts {
        self.0.entry(account).or_default().entry(label.to_owned()).or_default()
    }

    /// Adds `allocation` if `sign` is 1, and removes it if `sign` is -1.
    pub fn apply_delta(&mut self, row: Row, allocation: &Allocation, sign: i64) {
        let Some(affinities) = &allocation.claim_info.placement.affinities else { return };
        for label in &affinities.labels {
            let label = self.get_label_counts(allocation.account, label);
            label.labelled_jobs.apply_delta(row, sign);
            if allocation.is_active() {
                label.active_jobs.apply_delta(row, sign);
            }
        }
        for rule in affinities.rules.iter().filter(|rule| rule.kind == AffinityKind::AntiAffinity) {
            self.get_label_counts(allocation.account, &rule.label)
                .anti_affinity_jobs
                .entry(rule.topology_key.clone())
                .or_default()
                .apply_delta(row, sign);
        }
    }

    /// Drops the per-domain aggregates, and the labels that no job has or refers to in an anti-affinity rule.
    pub fn evict_unused(&mut self) {
        self.0.retain(|_, labels| {
            labels.retain(|_, LabelCounts { labelled_jobs, active_jobs, anti_affinity_jobs }| {
                anti_affinity_jobs.retain(|_, slot_counts| !slot_counts.counts.is_empty());
                for slot_counts in anti_affinity_jobs.values_mut().chain([&mut *labelled_jobs, active_jobs]) {
                    slot_counts.domain_counts.clear();
                }
                !(labelled_jobs.counts.is_empty() && anti_affinity_jobs.is_empty())
            });
            !labels.is_empty()
        });
    }
}

impl CountsBySlot {
    fn apply_delta(&mut self, row: Row, sign: i64) {
        add_count(&mut self.counts, row, sign);
        for by_domain in &self.domain_counts {
            by_domain.borrow_mut().apply_delta(row, sign);
        }
    }

    /// Returns the counts aggregated by `domains`. They are kept up to date until the next cycle.
    pub fn get_domain_counts(&mut self, domains: Rc<TopologyDomains>) -> Rc<RefCell<CountsByDomain>> {
        let cached = self.domain_counts.iter().find(|by_domain| Rc::ptr_eq(&by_domain.borrow().domains, &domains));
        cached.cloned().unwrap_or_else(|| {
            let mut by_domain =
                CountsByDomain { domains, counts: FxHashMap::default(), rows: RowSet::new(), removal_count: 0 };
            for (row, count) in &self.counts {
                by_domain.apply_delta(*row, *count);
            }
            let by_domain = Rc::new(RefCell::new(by_domain));
            self.domain_counts.push(by_domain.clone());
            by_domain
        })
    }
}

impl CountsByDomain {
    fn apply_delta(&mut self, row: Row, delta: i64) {
        let Some(domain) = self.domains.get_domain(row) else { return };
        self.removal_count += u64::from(delta < 0);
        match add_count(&mut self.counts, domain, delta) {
            0 => {
                for row in self.domains.get_rows(domain) {
                    self.rows.remove(*row);
                }
            }
            count if count == delta => self.domains.add_rows_to(domain, &mut self.rows),
            _ => {}
        }
    }

    pub fn get_count(&self, domain: Domain) -> i64 {
        self.counts.get(&domain).copied().unwrap_or(0)
    }

    /// Returns the number of domains that have at least one job.
    pub fn count_occupied_domains(&self) -> usize {
        self.counts.len()
    }
}

/// Adds `amount` to the count of `key` and returns the result. A zero count is removed.
fn add_count(counts: &mut FxHashMap<usize, i64>, key: usize, amount: i64) -> i64 {
    let count = *counts.entry(key).and_modify(|count| *count += amount).or_insert(amount);
    if count == 0 {
        counts.remove(&key);
    }
    count
}
