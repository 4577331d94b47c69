//! Tracks the running jobs that fair share protects, so that searches skip them in bulk.
//!
//! A job is protected from a preemptor if its submitter's weighted usage without it is at most the preemptor's
//! *threshold* for the weight that it would gain. Submitters are served by ascending weighted usage, so thresholds
//! mostly rise during a cycle, and protected jobs mostly stay protected.

use std::collections::{BTreeMap, BinaryHeap};

use crate::index::{Row, RowSet};
use crate::shares::{AccountId, Charge, UsageTracker, Weight};

#[derive(Default)]
pub struct ProtectedClaims {
    preemptible: RowSet,
    buckets: Vec<Vec<ClaimBucket>>,
    /// For each gain, a max-heap of the protected buckets, as weighted usage, account and bucket index. Entries may be
    /// stale.
    protected: BTreeMap<Weight, BinaryHeap<(u64, u32, u32)>>,
}

/// One submitter's jobs with the same weight and gain, which are either all protected or all preemptible.
struct ClaimBucket {
    weight: Weight,
    /// The minimum weight that a preemptor gains by replacing one of the jobs.
    gain: Weight,
    rows: Vec<Row>,
    is_protected: bool,
}

impl ClaimBucket {
    fn get_weighted_usage(&self, usage_tracker: &UsageTracker, account: AccountId) -> f64 {
        usage_tracker.accounts[account].get_weighted_usage(Weight::ONE - self.weight).max(0.0)
    }
}

impl ProtectedClaims {
    pub fn add_claim(&mut self, charge: Charge, gain: Weight, row: Row) {
        self.buckets.resize_with(self.buckets.len().max(charge.account + 1), Vec::new);
        // Rounding bounds the number of distinct gains, whatever the slots' weights.
        let (buckets, weight, gain) =
            (&mut self.buckets[charge.account], charge.weight, gain.round_down_to_power_of_two());
        match buckets.iter_mut().find(|bucket| (bucket.weight, bucket.gain) == (weight, gain)) {
            Some(bucket) => bucket.rows.push(row),
            None => buckets.push(ClaimBucket { weight, gain, rows: vec![row], is_protected: false }),
        }
        self.preemptible.grow_and_insert(row);
    }

    pub fn remove_claim(&mut self, row: Row) {
        self.preemptible.remove(row);
    }

    /// Returns the rows of the jobs that are not known to be protected.
    pub fn preemptible(&self) -> &RowSet {
        &self.preemptible
    }

    /// Protects the buckets with the account and weight of `charge` whose weighted usage is at most `threshold`.
    pub fn protect_claims(&mut self, usage_tracker: &UsageTracker, threshold: impl Fn(Weight) -> f64, charge: Charge) {
        let buckets = self.buckets.get_mut(charge.account).into_iter().flatten().zip(0..);
        for (bucket, index) in buckets.filter(|(bucket, _)| bucket.weight == charge.weight && !bucket.is_protected) {
            let weighted_usage = bucket.get_weighted_usage(usage_tracker, charge.account);
            if weighted_usage <= threshold(bucket.gain) {
                bucket.is_protected = true;
                bucket.rows.iter().for_each(|row| self.preemptible.remove(*row));
                self.protected.entry(bucket.gain).or_default().push((
                    weighted_usage.to_bits(),
                    charge.account as u32,
                    index,
                ));
            }
        }
    }

    pub fn record_usage_change(&mut self, usage_tracker: &UsageTracker, account: AccountId) {
        for (bucket, index) in
            self.buckets.get(account).into_iter().flatten().zip(0..).filter(|(bucket, _)| bucket.is_protected)
        {
            self.protected.entry(bucket.gain).or_default().push((
                bucket.get_weighted_usage(usage_tracker, account).to_bits(),
                account as u32,
                index,
            ));
        }
    }

    /// Makes the jobs in `present` preemptible again if their weighted usage exceeds `threshold`.
    pub fn unprotect_claims(
        &mut self,
        usage_tracker: &UsageTracker,
        threshold: impl Fn(Weight) -> f64,
        present: &RowSet,
    ) {
        for (gain, by_usage) in &mut self.protected {
            let threshold = threshold(*gain);
            while let Some(&(_, account, index)) = by_usage.peek().filter(|top| f64::from_bits(top.0) > threshold) {
                by_usage.pop();
                let bucket = &mut self.buckets[account as usize][index as usize];
                if bucket.is_protected && bucket.get_weighted_usage(usage_tracker, account as usize) > threshold {
                    bucket.is_protected = false;
                    bucket.rows.retain(|row| present.contains(*row));
                    self.preemptible.extend(bucket.rows.iter().copied());
                }
            }
        }
    }
}
