//! Sends a startd the small inputs of the jobs that it has prefetched, so that it need not request them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use kuntur_classad::Ad;
use kuntur_model::{ClaimId, RunId, attr};
use kuntur_protocol::messages::{InlineArchive, ScheddToStartd};
use kuntur_sandbox::{Manifest, OutputStaging, send_complete_inputs};
use kuntur_server::run_on_thread;
use tokio::sync::mpsc;

use super::event_loop::Input;
use super::files::{TransferKind, TransferPermits};
use crate::{Schedd, Users};

pub(super) struct InputPacker {
    pub users: Users,
    pub permits: Arc<TransferPermits>,
    pub input_sender: mpsc::UnboundedSender<Input>,
}

/// A prefetched job that uses file transfer.
pub(super) struct PrefetchedTransfer {
    startd: String,
    claim: ClaimId,
    run: RunId,
    job: Ad,
}

impl InputPacker {
    /// Packs the inputs of the jobs that `messages` prefetch, on one thread for each owner. Each thread then sends
    /// [`Input::InputsPacked`]. The jobs of an owner who has no free permit are skipped, and download their inputs.
    pub fn start_packing(&self, schedd: &Schedd, messages: &[(String, ScheddToStartd)]) {
        let mut transfers_by_owner = HashMap::<_, Vec<_>>::new();
        for (startd, message) in messages {
            if let &ScheddToStartd::Prefetch { claim, job: ref prefetched } = message
                && let Some(job) = schedd.get_prefetched_transfer_job(startd, prefetched.run)
            {
                let owner = job.string(&*attr::OWNER);
                let transfer = PrefetchedTransfer { startd: startd.clone(), claim, run: prefetched.run, job };
                transfers_by_owner.entry(owner).or_default().push(transfer);
            }
        }
        for transfers in transfers_by_owner.into_values() {
            let limits = schedd.get_transfer_limits();
            let semaphore = self.permits.get_owner_semaphore(&transfers[0].job, TransferKind::Download, limits);
            let Ok(permit) = semaphore.try_acquire_owned() else { continue };
            let users = self.users.clone();
            let input_sender = self.input_sender.clone();
            drop(run_on_thread(move || {
                let _permit = permit;
                let pack =
                    |transfer: PrefetchedTransfer| transfer.pack_inputs(&users).map(|archive| (transfer, archive));
                drop(input_sender.send(Input::InputsPacked(transfers.into_iter().filter_map(pack).collect())));
            }));
        }
    }
}

impl PrefetchedTransfer {
    /// Returns `None` if the inputs are too large, or cannot be read now.
    fn pack_inputs(&self, users: &Users) -> Option<InlineArchive> {
        let pack = |spool: &Path| {
            let saved_directory = OutputStaging::get_saved_directory(spool, self.run.job, &self.job);
            InlineArchive::pack(|writer| send_complete_inputs(&Manifest::from_ad(&self.job), &saved_directory, writer))
        };
        users.run_as_job_owner(&self.job, pack).ok()?.map(|(archive, ())| archive)
    }

    /// Returns the startd and its message, unless the job has changed or is no longer prefetched.
    pub fn into_message(self, schedd: &Schedd, archive: InlineArchive) -> Option<(String, ScheddToStartd)> {
        let PrefetchedTransfer { startd, claim, run, job } = self;
        let is_unchanged = schedd.get_prefetched_transfer_job(&startd, run)? == job;
        is_unchanged.then_some((startd, ScheddToStartd::Inputs { claim, run, archive }))
    }
}
