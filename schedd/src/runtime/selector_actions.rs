//! Applies an action to each of a list of selectors, with one commit for many selectors.

use kuntur_protocol::ApiError;
use kuntur_protocol::api::{JobActionPerSelector, JobActionRequest, JobActionResponses, JobSelection, JobSelector};
use kuntur_server::Caller;

use super::disk_space::SpaceDemand;
use super::routes::{RouteState, handle_job_action};
use crate::Schedd;
use crate::state::batch::MAX_BATCH_JOBS;

pub(super) async fn handle_action_per_selector(
    state: RouteState,
    caller: Caller,
    JobActionPerSelector(JobActionRequest { selection, action }): JobActionPerSelector,
) -> Result<JobActionResponses, ApiError> {
    let build_request = |selectors: &[JobSelector]| JobActionRequest {
        selection: JobSelection { selectors: selectors.to_vec(), constraint: selection.constraint.clone() },
        action: action.clone(),
    };
    let mut responses = Vec::new();
    while let Some(selectors) = selection.selectors[responses.len()..].chunks(MAX_BATCH_JOBS).next() {
        if !responses.is_empty() {
            state.yield_between_batches(&caller.name).await;
        }
        let batch_responses = apply_batch(&state, caller.clone(), build_request(selectors)).await?;
        if batch_responses.is_empty() {
            responses.push(handle_job_action(state.clone(), caller.clone(), build_request(&selectors[..1])).await?);
        }
        responses.extend(batch_responses);
    }
    state.event_logs.wait_until_written(&caller.name).await;
    Ok(responses)
}

/// Applies the leading selectors of `request` that fit in one batch. Returns no response if the first one does not fit.
async fn apply_batch(
    state: &RouteState,
    caller: Caller,
    mut request: JobActionRequest,
) -> Result<JobActionResponses, ApiError> {
    state.wait_until_enqueued(&request.selection.selectors).await?;
    let store_path = state.store_path.clone();
    let check_and_apply = move |schedd: &mut Schedd, now| {
        let (selector_count, job_count) = schedd.measure_selector_batch(&request);
        if selector_count == 0 {
            return Ok(Vec::new());
        }
        if let Some(demand) = SpaceDemand::from_action(&request.action, job_count) {
            demand.check_free_space(&store_path, schedd.count_jobs())?;
        }
        request.selection.selectors.truncate(selector_count);
        schedd.apply_action_per_selector(&caller, request, now)
    };
    state.call(check_and_apply).await
}
