//! Tracks the unused and uncommitted resources of a static or partitionable slot.

use std::collections::BTreeSet;

use kuntur_model::{ClaimId, ClaimStage};

/// An amount of each machine resource, cores first, followed by 0 or 1 for each GPU. A claim on a static slot uses the
/// whole slot.
pub type ResourceVector = Vec<i64>;
pub const CORES_INDEX: usize = 0;

#[derive(Clone, Default)]
pub struct ResourceAccounting {
    pub capacity: ResourceVector,
    pub unused: ResourceVector,
    pub uncommitted: ResourceVector,
    /// The claims whose stage is not `Running`.
    pub transitional_claims: BTreeSet<ClaimId>,
}

impl ResourceAccounting {
    pub fn new(capacity: ResourceVector) -> ResourceAccounting {
        ResourceAccounting {
            unused: capacity.clone(),
            uncommitted: capacity.clone(),
            capacity,
            transitional_claims: BTreeSet::new(),
        }
    }

    pub fn add_claim(&mut self, id: ClaimId, amounts: &[i64], stage: ClaimStage) {
        self.subtract_amounts(amounts.iter().copied(), stage);
        if stage != ClaimStage::Running {
            self.transitional_claims.insert(id);
        }
    }

    /// `amounts` and `stage` must be those that the claim was added with.
    pub fn remove_claim(&mut self, id: ClaimId, amounts: &[i64], stage: ClaimStage) {
        self.subtract_amounts(amounts.iter().map(|amount| -amount), stage);
        self.transitional_claims.remove(&id);
    }

    /// A waiting claim uses nothing yet, a leaving one has no commitment, and a suspended one has released its cores.
    fn subtract_amounts(&mut self, amounts: impl Iterator<Item = i64>, stage: ClaimStage) {
        for (index, amount) in amounts.enumerate() {
            if index == CORES_INDEX && stage == ClaimStage::Suspended {
                continue;
            }
            if stage != ClaimStage::Waiting {
                self.unused[index] -= amount;
            }
            if stage != ClaimStage::Leaving {
                self.uncommitted[index] -= amount;
            }
        }
    }

    /// Returns the resources that are available to a job that starts immediately.
    pub fn get_free(&self) -> ResourceVector {
        self.unused.iter().zip(&self.uncommitted).map(|(unused, uncommitted)| *unused.min(uncommitted)).collect()
    }
}

pub fn fits_within(amounts: &[i64], available: &[i64]) -> bool {
    amounts.iter().zip(available).all(|(amount, available)| amount <= available)
}
