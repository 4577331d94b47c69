//! Checks fair shares, computed from the recorded runs and the configuration independently of the negotiator.
//!
//! Assumes that a slot's weight is its core count, and that a submitter has the default priority factor unless one was
//! set.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use super::Auditor;

const DEFAULT_FACTOR: f64 = 1000.0;
const MAX_SHARE_ERROR: f64 = 0.05;
const MIN_UTILISATION: f64 = 0.95;

/// A submitter's mean cores over a period, and its fair share of them.
#[derive(Clone, Copy, Debug)]
pub struct ShareOutcome {
    pub used_cores: f64,
    pub fair_cores: f64,
}

impl Auditor {
    /// Panics unless each of `submitters`, whose queues were full throughout `period`, had its fair share in it.
    ///
    /// They share the pool, or the smallest quota that covers them all. They must be in one group.
    pub fn check_fair_shares(
        &self,
        submitters: &BTreeSet<String>,
        period: Range<Duration>,
    ) -> BTreeMap<String, ShareOutcome> {
        assert!(submitters.len() > 1, "fair shares need two submitters with full queues, but there are {submitters:?}");
        let pool_cores = self.machine_sizes.values().map(|[cores, _]| *cores as f64).sum();
        let capacity = self.caps.list_common_quotas(submitters).fold(pool_cores, f64::min);
        // Effective priority is usage times the factor, and usage is inversely proportional to it.
        let get_weight = |submitter: &String| self.factors.get(submitter).unwrap_or(&DEFAULT_FACTOR).sqrt().recip();
        let total_weight: f64 = submitters.iter().map(get_weight).sum();
        let to_outcome = |submitter: &String| {
            let fair_cores = capacity * get_weight(submitter) / total_weight;
            (submitter.clone(), ShareOutcome { used_cores: self.get_mean_cores(submitter, &period), fair_cores })
        };
        let outcomes: BTreeMap<_, _> = submitters.iter().map(to_outcome).collect();
        let is_fair = |outcome: &ShareOutcome| (outcome.used_cores / outcome.fair_cores - 1.0).abs() <= MAX_SHARE_ERROR;
        assert!(outcomes.values().all(is_fair), "a share is off by more than {MAX_SHARE_ERROR}: {outcomes:.1?}");
        let utilisation = outcomes.values().map(|outcome| outcome.used_cores).sum::<f64>() / capacity;
        assert!(
            utilisation >= MIN_UTILISATION,
            "utilisation {utilisation:.3} is below {MIN_UTILISATION}: {outcomes:.1?}"
        );
        outcomes
    }

    fn get_mean_cores(&self, submitter: &str, period: &Range<Duration>) -> f64 {
        let core_seconds = self.runs.iter().filter(|run| run.submitter == submitter).map(|run| {
            let end = run.ended.map_or(period.end, |(time, _)| time.min(period.end));
            run.cores as f64 * end.saturating_sub(run.started.max(period.start)).as_secs_f64()
        });
        core_seconds.sum::<f64>() / (period.end - period.start).as_secs_f64()
    }
}
