//! Affinity, anti-affinity and spread.

use kuntur_classad::{Ad, Name};
use kuntur_model::{Affinities, AffinityKind, AffinityRule};

use super::{Allocation, ReferenceMatcher, get_submitter};

impl ReferenceMatcher<'_> {
    pub(super) fn get_domain(&self, machine: &str, topology_key: &Name) -> Option<String> {
        self.pool.slots[machine].string(topology_key).map(|value| value.to_lowercase())
    }

    fn list_active(&self) -> impl Iterator<Item = &Allocation> {
        self.allocations.iter().filter(|allocation| !allocation.is_suspended)
    }

    /// Counts the `allocations` of the submitter of `job` that have the label of `rule`, in `domain` or, if that is
    /// `None`, in any domain.
    fn count_labelled<'h>(
        &self,
        job: &Ad,
        rule: &AffinityRule,
        domain: Option<&String>,
        allocations: impl Iterator<Item = &'h Allocation>,
    ) -> usize {
        let has_label = |allocation: &&Allocation| {
            allocation.placement.affinities.as_ref().is_some_and(|affinities| affinities.has_label(&rule.label))
        };
        let labelled_jobs =
            allocations.filter(|allocation| allocation.submitter == get_submitter(job)).filter(has_label);
        labelled_jobs
            .filter_map(|allocation| self.get_domain(&allocation.machine, &rule.topology_key))
            .filter(|job_domain| domain.is_none_or(|domain| job_domain == domain))
            .count()
    }

    pub(super) fn satisfies_affinity(&self, job: &Ad, machine: &str) -> bool {
        let Some(affinities) = Affinities::from_ad(job).unwrap() else { return true };
        let is_satisfied = |rule: &AffinityRule| {
            let Some(domain) = self.get_domain(machine, &rule.topology_key) else {
                return rule.kind == AffinityKind::AntiAffinity;
            };
            let count = |domain: &String| self.count_labelled(job, rule, Some(domain), self.list_with_leaving());
            let count_active = |domain| self.count_labelled(job, rule, domain, self.list_active());
            let eligible = self.machines().filter(|machine| self.is_feasible_when_empty(job, machine));
            let get_min_count =
                || eligible.filter_map(|machine| Some(count(&self.get_domain(machine, &rule.topology_key)?))).min();
            match rule.kind {
                AffinityKind::AntiAffinity => count(&domain) == 0,
                AffinityKind::Affinity => {
                    count_active(Some(&domain)) > 0 || (affinities.has_label(&rule.label) && count_active(None) == 0)
                }
                AffinityKind::Spread(skew) => {
                    count(&domain) + usize::from(affinities.has_label(&rule.label))
                        <= get_min_count().unwrap_or(0) + skew as usize
                }
            }
        };
        let has_anti_affinity = |other: &Allocation| {
            let rules = other.placement.affinities.iter().flat_map(|other_affinities| &other_affinities.rules);
            rules.filter(|rule| rule.kind == AffinityKind::AntiAffinity && affinities.has_label(&rule.label)).any(
                |AffinityRule { topology_key, .. }| {
                    self.get_domain(machine, topology_key)
                        .is_some_and(|own_domain| Some(own_domain) == self.get_domain(&other.machine, topology_key))
                },
            )
        };
        affinities.rules.iter().all(is_satisfied)
            && !self.list_with_leaving().filter(|other| other.submitter == get_submitter(job)).any(has_anti_affinity)
    }

    /// Returns the topology keys on which all members must agree with the first one, because no other job has their
    /// label.
    pub(super) fn list_self_affinity_keys(&self, job: &Ad) -> Vec<Name> {
        let affinities = Affinities::from_ad(job).unwrap().unwrap_or_default();
        let rules = affinities
            .rules
            .iter()
            .filter(|rule| rule.kind == AffinityKind::Affinity && affinities.has_label(&rule.label));
        let is_first = rules.clone().all(|rule| self.count_labelled(job, rule, None, self.list_active()) == 0);
        rules.filter(|_| is_first).map(|rule| rule.topology_key.clone()).collect()
    }

    pub(super) fn breaks_own_affinity(&self, job: &Ad, machine: &str, victims: &[usize]) -> bool {
        let rules = Affinities::from_ad(job).unwrap().map_or_default(|affinities| affinities.rules.clone());
        rules.iter().filter(|rule| rule.kind == AffinityKind::Affinity).any(|rule| {
            let domain = self.get_domain(machine, &rule.topology_key);
            let evicted_count =
                self.count_labelled(job, rule, domain.as_ref(), victims.iter().map(|index| &self.allocations[*index]));
            evicted_count > 0 && evicted_count == self.count_labelled(job, rule, domain.as_ref(), self.list_active())
        })
    }
}
