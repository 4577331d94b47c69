//! A token bucket rate limiter.

use std::time::{Duration, Instant};

/// A token bucket, represented by the time at which it is full again.
#[derive(Default)]
pub(crate) struct RateLimiter(Option<Instant>);

impl RateLimiter {
    /// Takes one token from a bucket that holds `burst` and gains `per_second`. Returns false if it is empty.
    pub(crate) fn try_acquire(&mut self, per_second: u32, burst: u32) -> bool {
        let now = Instant::now();
        let refill_interval = Duration::from_secs(1) / per_second;
        let full_at = self.0.unwrap_or(now).max(now) + refill_interval;
        let is_allowed = full_at <= now + refill_interval * burst;
        if is_allowed {
            self.0 = Some(full_at);
        }
        is_allowed
    }

    pub(crate) fn is_full(&self) -> bool {
        self.0.is_none_or(|full_at| full_at <= Instant::now())
    }
}
