//! Tracks the jobs whose affinity rules depend on other jobs, so that a move does not violate those rules.

use std::rc::Rc;

use kuntur_matchmaker::Matchmaker;
use kuntur_model::{AffinityKind, ClaimId};
use rustc_hash::FxHashMap;

use super::running_job::RunningJob;

/// The dependent claims, keyed by submitter and by the label in their affinity rule.
#[derive(Default)]
pub struct AffinityDependents(FxHashMap<(Rc<str>, String), Vec<ClaimId>>);

impl AffinityDependents {
    /// Registers `claim` under the label of each affinity rule that it currently satisfies.
    pub fn add(&mut self, submitter: &Rc<str>, claim: ClaimId, matchmaker: &Matchmaker) {
        let affinities = matchmaker.get_claim_info(claim).and_then(|tenancy| tenancy.placement.affinities.as_ref());
        for rule in affinities
            .iter()
            .flat_map(|affinities| &affinities.rules)
            .filter(|rule| rule.kind == AffinityKind::Affinity)
        {
            if !violates_affinity(&rule.label, claim, matchmaker) {
                self.0.entry((submitter.clone(), rule.label.clone())).or_default().push(claim);
            }
        }
    }

    /// Returns true if the tentative move of `run` violates the affinity rule of a dependent claim.
    pub fn is_broken_by_move(&self, run: &RunningJob, matchmaker: &Matchmaker) -> bool {
        run.claim.claim_info.placement.affinities.iter().flat_map(|affinities| &affinities.labels).any(|label| {
            let mut dependents = self.0.get(&(run.claim.submitter.clone(), label.clone())).into_iter().flatten();
            dependents.any(|claim| violates_affinity(label, *claim, matchmaker))
        })
    }
}

fn violates_affinity(label: &str, claim: ClaimId, matchmaker: &Matchmaker) -> bool {
    matchmaker
        .find_violated_affinity(claim)
        .is_some_and(|rule| rule.kind == AffinityKind::Affinity && rule.label == label)
}
