//! The size of a batch: the work that the schedd does for one request before it serves others.

use kuntur_classad::Ad;
use kuntur_classad::limits::BYTES_PER_STEP;
use kuntur_model::attr;

/// A batch ends once its cost reaches this. The unit of cost is one byte written to the store.
pub const MAX_BATCH_COST: usize = 1 << 20;
pub const MAX_BATCH_JOBS: usize = 4096;
/// The cost of writing to one more event log file.
const EVENT_LOG_COST: usize = 16 << 10;

/// Returns the cost of storing the top layer of `ad` and of logging an event for it.
pub fn estimate_write_cost(ad: &Ad) -> usize {
    let mut cost = 0;
    let mut has_own_log = false;
    for (name, expr) in ad.own() {
        cost += expr.size() * BYTES_PER_STEP;
        has_own_log |= *name == *attr::USER_LOG || (*name == *attr::IWD && ad.contains(&*attr::USER_LOG));
    }
    cost.max(MAX_BATCH_COST / MAX_BATCH_JOBS) + if has_own_log { EVENT_LOG_COST } else { 0 }
}
