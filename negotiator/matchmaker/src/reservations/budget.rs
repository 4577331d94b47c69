//! Limits the share of the pool that reservations may cover, and how often a submitter reserves against its own jobs.

use super::Reservations;
use crate::policy::Policy;
use crate::pool::Pool;
use crate::shares::Weight;

/// The fraction of a submitter's usage that a cooldown limits its `JobOrder` reservations to, averaged over time.
const MAX_JOB_ORDER_USAGE_FRACTION: f64 = 0.03;
/// The maximum ratio of a cooldown to the duration of its reservation, which bounds the delay of the next wide job.
const MAX_COOLDOWN_RATIO: f64 = 2.0;

#[derive(Clone, Copy, PartialEq)]
pub enum ReservationPurpose {
    /// The job was overtaken by another submitter's. Such reservations stop once the shares are fair.
    FairShare,
    /// The job was overtaken by a later job of its own submitter. A queue of mixed sizes requests these constantly, and
    /// each idles part of a slot, so they have a smaller budget within that of all reservations.
    JobOrder,
}

/// The limits that a new reservation counts against, the narrower one first.
pub struct ReservationBudget(Vec<CoverageLimit>);

struct CoverageLimit {
    purpose: ReservationPurpose,
    /// `None` while no reservation counts against the limit.
    covered: Option<Weight>,
    max_covered: Weight,
}

impl ReservationBudget {
    pub fn new(
        pool: &Pool,
        policy: &Policy,
        reservations: &Reservations,
        purpose: ReservationPurpose,
    ) -> ReservationBudget {
        let to_limit = |(purpose, max_share): (ReservationPurpose, f64)| {
            let counted = reservations
                .list_all()
                .filter(|reservation| purpose == ReservationPurpose::FairShare || reservation.purpose == purpose);
            let covered = counted.map(|reservation| reservation.get_covered_weight(pool)).reduce(std::ops::Add::add);
            CoverageLimit { purpose, covered, max_covered: Weight::from_f64(max_share * pool.weight.to_f64()) }
        };
        let job_order =
            (purpose == ReservationPurpose::JobOrder).then_some((purpose, policy.reservation_job_order_max_share));
        let max_shares = job_order.into_iter().chain([(ReservationPurpose::FairShare, policy.reservation_max_share)]);
        ReservationBudget(max_shares.map(to_limit).collect())
    }

    /// Returns the purpose of the first limit that adding `weight` would exceed. One reservation is always allowed.
    pub fn find_exceeded_limit(&self, weight: Weight) -> Option<ReservationPurpose> {
        let is_exceeded =
            |limit: &&CoverageLimit| limit.covered.is_some_and(|covered| covered + weight > limit.max_covered);
        self.0.iter().find(is_exceeded).map(|limit| limit.purpose)
    }

    /// Counts `weight` as covered, or fails with the result of `find_exceeded_limit`.
    pub fn add_coverage(&mut self, weight: Weight) -> Result<(), ReservationPurpose> {
        self.find_exceeded_limit(weight).map_or(Ok(()), Err)?;
        for limit in &mut self.0 {
            *limit.covered.get_or_insert_default() += weight;
        }
        Ok(())
    }
}

/// Returns the cooldown after a `JobOrder` reservation of `weight` that lasted `reserved_seconds`, for a submitter with
/// `usage`.
///
/// A reservation counts as usage but runs nothing. Without a cooldown, a queue of mixed sizes nearly always has one,
/// and stays `weight` below its fair share.
pub(super) fn compute_cooldown_seconds(weight: Weight, usage: Weight, reserved_seconds: i64) -> i64 {
    let max_mean_weight = MAX_JOB_ORDER_USAGE_FRACTION * usage.max(Weight::ONE).to_f64();
    let ratio = (weight.to_f64() / max_mean_weight - 1.0).clamp(0.0, MAX_COOLDOWN_RATIO);
    (ratio * reserved_seconds as f64) as i64
}
