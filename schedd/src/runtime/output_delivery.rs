//! Moves the outputs of a group of runs to their destinations, on another thread.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_model::ClaimId;
use kuntur_model::transfer::{TransferError, UploadOutputs};
use kuntur_protocol::messages::InlineArchive;
use kuntur_sandbox::{CommitReport, OutputStaging, sync_directory};
use kuntur_server::run_on_thread;
use tokio::sync::{Semaphore, mpsc};

use super::event_loop::Input;
use crate::Users;

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Delivery {
    pub startd: String,
    pub claim: ClaimId,
    pub job: Ad,
    pub upload: UploadOutputs,
    /// `None` if `upload` has been staged already.
    pub archive: Option<InlineArchive>,
    pub includes_results: bool,
}

#[derive(Clone, Default)]
pub(super) struct DeliveryOutcome {
    pub error: Option<TransferError>,
    /// The outputs that got a suffix to avoid a name collision.
    pub renamed_paths: Vec<PathBuf>,
}

/// Delivers `group`, whose jobs have one owner, and sends [`Input::OutputsCommitted`] for each of its runs. It
/// holds a permit of `semaphore` meanwhile.
pub(super) async fn deliver_outputs(
    users: Users,
    input_sender: mpsc::UnboundedSender<Input>,
    group: Vec<Delivery>,
    semaphore: Option<Arc<Semaphore>>,
) {
    let _permit = match semaphore {
        Some(semaphore) => semaphore.acquire_owned().await.ok(),
        None => None,
    };
    let mut remaining: Vec<_> = group.into_iter().map(|delivery| (Arc::new(delivery), Vec::new())).collect();
    loop {
        let deliveries: Vec<_> = remaining.iter().map(|(delivery, _)| delivery.clone()).collect();
        let users = users.clone();
        let attempt =
            run_on_thread(move || users.run_as_job_owner(&deliveries[0].job, |spool| commit_group(&deliveries, spool)));
        let outcomes = attempt.await.map_err(TransferError::from).flatten();
        let outcomes = outcomes.unwrap_or_else(|error| {
            vec![DeliveryOutcome { error: Some(error), ..Default::default() }; remaining.len()]
        });
        for ((delivery, mut renamed_paths), outcome) in std::mem::take(&mut remaining).into_iter().zip(outcomes) {
            renamed_paths.extend(outcome.renamed_paths);
            if outcome.error.as_ref().is_some_and(TransferError::is_transient) {
                remaining.push((delivery, renamed_paths));
            } else {
                let outcome = DeliveryOutcome { error: outcome.error, renamed_paths };
                drop(input_sender.send(Input::OutputsCommitted(delivery, outcome)));
            }
        }
        if remaining.is_empty() {
            return;
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

/// Returns the outcome of each of `deliveries`, once all their destination directories have been synced.
fn commit_group(deliveries: &[Arc<Delivery>], spool: &Path) -> Vec<DeliveryOutcome> {
    let mut results = Vec::new();
    for delivery in deliveries {
        let Delivery { job, upload, archive, includes_results, .. } = &**delivery;
        let staging = OutputStaging::new(upload.run.job, job, spool);
        let mut report = CommitReport::default();
        let result = match archive {
            Some(archive) => staging.stage_and_move(*upload, archive.as_bytes(), *includes_results, &mut report),
            None => staging.move_staged_files(*upload, *includes_results, &mut report),
        };
        results.push((result.err(), report));
    }
    let directories: BTreeSet<_> = results.iter().flat_map(|(_, report)| report.modified_directories.clone()).collect();
    for directory in directories {
        if let Err(sync_error) = sync_directory(&directory) {
            for (error, _) in results.iter_mut().filter(|(_, report)| report.modified_directories.contains(&directory))
            {
                error.get_or_insert(sync_error.clone());
            }
        }
    }
    results.into_iter().map(|(error, report)| DeliveryOutcome { error, renamed_paths: report.renamed_paths }).collect()
}
