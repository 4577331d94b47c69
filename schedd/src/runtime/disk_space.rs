//! Rejects requests that would leave too little disk space to run or remove the jobs in the queue.

use std::path::Path;

use kuntur_protocol::ApiError;
use kuntur_protocol::api::JobAction;
use kuntur_server::database::get_free_bytes;

use crate::state::PreparedSubmission;
use crate::store::{estimate_row_bytes, measure_queue_bytes};

const RESERVED_BYTES: u64 = 64 << 20;
/// The growth of a job's row, including index entries, between submission and archiving.
const JOB_GROWTH_BYTES: u64 = 1024;
/// An action up to this size is never rejected, so that jobs can always be held and removed.
const SMALL_ACTION_BYTES: u64 = 256;

/// The space that a request adds to the store.
#[derive(Clone, Copy, Default)]
pub(super) struct SpaceDemand {
    row_bytes: u64,
    job_count: usize,
}

impl SpaceDemand {
    pub fn from_submission(submission: &PreparedSubmission) -> SpaceDemand {
        let mut demand = SpaceDemand::default();
        for part in submission.iter_cluster_parts() {
            let ads = part.jobs.iter().map(|(_, ad)| ad).chain(part.has_first_job().then_some(&part.ad));
            demand.row_bytes += ads.map(|ad| estimate_row_bytes(&ad.own_ad())).sum::<u64>();
            demand.job_count += part.jobs.len();
        }
        demand
    }

    /// Returns the space for `job_count` copies of an edit or a reason, or `None` for a small action.
    pub fn from_action(action: &JobAction, job_count: usize) -> Option<SpaceDemand> {
        let action_bytes = estimate_row_bytes(action);
        (action_bytes > SMALL_ACTION_BYTES)
            .then_some(SpaceDemand { row_bytes: action_bytes * job_count as u64, job_count: 0 })
    }

    /// Fails unless the disk of `store_path` has space for this demand, and for then completing or removing all jobs.
    pub fn check_free_space(self, store_path: &Path, queued_job_count: usize) -> Result<(), ApiError> {
        let to_api_error = |error: anyhow::Error| ApiError::Unavailable(format!("{error:#}"));
        let directory = store_path.parent().unwrap_or(store_path);
        // A deleted store is rewritten in its directory by the next commit.
        let free_bytes = get_free_bytes(store_path).or_else(|_| get_free_bytes(directory)).map_err(to_api_error)?;
        // New rows are written to the write-ahead log, and then to the database.
        let mut required_bytes =
            RESERVED_BYTES + 2 * self.row_bytes + JOB_GROWTH_BYTES * (queued_job_count + self.job_count) as u64;
        // Removing the queued jobs writes their rows once more. The file's length is an upper bound that needs no scan.
        if queued_job_count > 0 && free_bytes < required_bytes + store_path.metadata().map_or(0, |file| file.len()) {
            required_bytes += measure_queue_bytes(store_path).map_err(to_api_error)?;
        }
        if free_bytes >= required_bytes {
            return Ok(());
        }
        Err(ApiError::Unavailable(format!(
            "the schedd's disk is nearly full: {} has {} MiB free, and this request needs {} MiB, including a reserve for \
             the jobs in the queue",
            directory.display(),
            free_bytes >> 20,
            required_bytes.div_ceil(1 << 20)
        )))
    }
}
