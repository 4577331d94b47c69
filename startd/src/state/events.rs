//! The inputs and outputs of the state machine.

use std::sync::Arc;
use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_config::Config;
use kuntur_model::{ClaimId, RunId};
use kuntur_protocol::messages::{
    CommandId, InlineArchive, LinkEvent, NegotiatorToStartd, ResourceUsage, RunOutcome, ScheddToStartd,
    StartdToNegotiator, StartdToSchedd,
};

use super::{GpuMeasurement, Measurements};

#[derive(Clone, Debug)]
pub enum Event {
    Negotiator(LinkEvent<NegotiatorToStartd>),
    Schedd(String, LinkEvent<ScheddToStartd>),
    /// Connecting to a schedd has failed for several seconds. The fields are its name and the error.
    Unreachable(String, String),
    /// The process of an [`Effect::Launch`] has started. For a very short job, only `Ended` is sent.
    Started {
        claim: ClaimId,
    },
    /// The job has exited without being signalled, and its outputs are being uploaded. Its result is kept if the upload
    /// succeeds.
    Exited {
        claim: ClaimId,
    },
    /// The size of the job's scratch directory.
    DiskMeasured {
        claim: ClaimId,
        used_kib: u64,
    },
    /// The result of [`Effect::MeasureGpus`], unless that failed.
    GpusMeasured(Vec<GpuMeasurement>),
    /// Sent once for each [`Effect::Launch`], when all of its processes have exited.
    Ended {
        claim: ClaimId,
        outcome: RunOutcome,
        usage: ResourceUsage,
    },
    /// The run's outputs are to be sent with its result. It immediately precedes `Ended`.
    OutputsPacked {
        claim: ClaimId,
        archive: InlineArchive,
    },
    /// The result of [`Effect::Reload`].
    Reloaded(CommandId, Result<Config, String>),
    /// Expected once per [`super::Startd::get_measurement_interval`].
    Measured(Measurements),
    /// The output of a cron job, which replaces its previous output.
    CronOutput {
        cron_job: String,
        attributes: Ad,
    },
    /// The container runtime attributes, which replace the previous ones.
    Probed(Ad),
    /// The current machine fault, or `None` once the machine has recovered.
    Health(Option<String>),
    /// Vacate all jobs and end all claims. [`super::Startd::has_stopped`] returns true when that is done.
    Stop,
    /// Kill the jobs that are still vacating after `Stop`.
    KillAll,
}

/// Effects must be performed in order.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Messages are emitted only for open connections.
    ToNegotiator(StartdToNegotiator),
    ToSchedd(String, StartdToSchedd),
    /// Maintain a connection to `schedd`, replacing any connection to a previous address.
    Connect {
        schedd: String,
        address: String,
    },
    /// Stop reconnecting to `schedd`.
    Disconnect {
        schedd: String,
    },
    Launch {
        claim: ClaimId,
        schedd: String,
        run: RunId,
        job: Arc<Ad>,
        slot: Ad,
        /// The job's inputs, if they need no download.
        inputs: Option<InlineArchive>,
    },
    /// Signal the job's main process. `SIGKILL`, `SIGSTOP` and `SIGCONT` go to all of its processes.
    Signal {
        claim: ClaimId,
        signal: i32,
    },
    /// Send `signal` to the job, kill it after `timeout`, and then upload its outputs.
    Finish {
        claim: ClaimId,
        signal: i32,
        timeout: Duration,
    },
    MeasureGpus,
    /// Reload the configuration.
    Reload(CommandId),
}
