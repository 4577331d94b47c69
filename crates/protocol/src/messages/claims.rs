//! Messages between a startd, which connects, and a schedd: job dispatch and results.
//!
//! Each run has a lease. The schedd counts it from the last message that it received from the startd. The startd counts
//! it from when it sent its last acknowledged message (an echoed `Heartbeat`, or a message that `Run` responds to). The
//! startd kills the run before its lease expires, and the schedd requeues the job only after its own has expired.

use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_model::transfer::{ByteRange, Stream, StreamChunk, TransferError};
use kuntur_model::{ClaimId, PreemptionReason, RunId, SuccessExitCode, hold_code};
use serde::{Deserialize, Serialize};

use super::ResourceUsage;

pub const CLAIMS_LINK: &str = "/links/work";
/// The name of the in-process startd that runs a schedd's local universe jobs.
pub const LOCAL_STARTD: &str = "local-universe";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StartdToSchedd {
    /// The first message on a link. It lists all of the startd's claims for this schedd; any other claim has ended.
    ///
    /// The startd then resends the last `Fetch`, `Started` or `Ended` of each claim. The schedd handles these
    /// idempotently, and responds to `Started` with `Stop` if that run must not continue.
    Hello { claims: Vec<ClaimId> },
    /// Requests a claim's first job. The response is `Run` or `ReleaseClaim`.
    ///
    /// `slot` is the ad of the claimed slot. Job requirements are evaluated against `offered`: the parent slot with the
    /// free resources that it had at the match.
    ///
    /// A gang member gets a response only after all members have sent `Fetch`. It resends `Fetch` with each renewed
    /// ticket.
    Fetch { claim: ClaimId, ticket: String, slot: Ad, offered: Ad },
    /// A gang member released its claim before its `Fetch` had a response.
    ClaimAbandoned { claim: ClaimId },
    /// The job's process exists. For a run that ends within milliseconds, only `Ended` may be sent.
    Started { claim: ClaimId, run: RunId },
    /// The job has exited, and its outputs are being uploaded. After a reconnection this is resent instead of
    /// `Started`.
    Exited { claim: ClaimId, run: RunId },
    /// The machine has suspended the run for `reason`, or with `None` has resumed it. After a `Hello` it follows the
    /// resent `Started` of a suspended run, so `Started` alone means that the machine has not suspended the run.
    Suspended { claim: ClaimId, run: RunId, reason: Option<String> },
    /// The run's usage so far. It is sent when memory or disk use has grown, and periodically.
    Usage { claim: ClaimId, run: RunId, usage: ResourceUsage },
    /// All processes of the run have exited. The response, `Run` or `ReleaseClaim`, also acknowledges that the result
    /// is stored.
    Ended { claim: ClaimId, run: RunId, outcome: RunOutcome, usage: ResourceUsage, accepts_next_job: bool },
    /// Like `Ended`, when the claim has gone on to `next_run`, its first prefetched job. It has no response. It is resent
    /// after a `Hello`, until a `Prefetch`, `Run` or `ReleaseClaim` shows that it is stored.
    Continued { claim: ClaimId, run: RunId, outcome: RunOutcome, usage: ResourceUsage, next_run: RunId },
    /// The response to `Recall`: the claim has discarded the jobs that it had prefetched to follow `run`.
    Returned { claim: ClaimId, run: RunId },
    /// The outputs of a short run, in place of an upload. It immediately precedes the run's result, also when that is
    /// resent. The schedd's runtime handles it.
    Outputs { run: RunId, archive: super::InlineArchive },
    /// Renews the leases of all of this startd's runs. It carries the startd's monotonic time, which the schedd echoes.
    Heartbeat(Duration),
    /// The response to `Tail`. The chunk is `None` if the stream is not written in the scratch directory.
    TailResult { request_id: u64, result: Result<Option<StreamChunk>, String> },
}

impl StartdToSchedd {
    /// Returns the claim whose run the message reports on.
    pub fn get_claim(&self) -> Option<ClaimId> {
        use StartdToSchedd::*;
        match self {
            Started { claim, .. }
            | Exited { claim, .. }
            | Suspended { claim, .. }
            | Usage { claim, .. }
            | Ended { claim, .. }
            | Continued { claim, .. }
            | Returned { claim, .. } => Some(*claim),
            Hello { .. } | Fetch { .. } | ClaimAbandoned { .. } | Outputs { .. } | Heartbeat(_) | TailResult { .. } => {
                None
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PrefetchedJob {
    /// The claim's current run. The results of all earlier ones are stored.
    pub current_run: RunId,
    pub run: RunId,
    /// The ad that `layer` is over. `None` if it is that of the claim's previous `Prefetch`.
    pub base: Option<Ad>,
    pub layer: Ad,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ScheddToStartd {
    /// Dispatches a job, with its complete ad. The startd evaluates its policy against the ad again.
    Run {
        claim: ClaimId,
        run: RunId,
        job: Ad,
        lease: Duration,
    },
    /// Appends a job to those that the claim may start as soon as the previous one has exited, under the same lease.
    ///
    /// The startd reports each such start with `Continued`. With `Ended` or `Returned` it discards all jobs that it has
    /// not started, and ignores `Prefetch` until the next `Run`. It does the same, without a message, on a new link.
    Prefetch {
        claim: ClaimId,
        job: PrefetchedJob,
    },
    /// The inputs of a prefetched job. A job that starts without this message downloads them.
    Inputs {
        claim: ClaimId,
        run: RunId,
        archive: super::InlineArchive,
    },
    /// Asks for the claim's prefetched jobs back. The response is `Returned`, unless the claim has sent `Ended`.
    Recall {
        claim: ClaimId,
    },
    /// Ends the claim.
    ReleaseClaim {
        claim: ClaimId,
        reason: String,
    },
    /// Ends the run, because the job was removed, held or vacated, or the run is not current. The job gets its
    /// soft-kill signal unless `fast` is set. The startd reports `Ended`.
    Stop {
        claim: ClaimId,
        run: RunId,
        fast: bool,
    },
    /// Like a soft `Stop`, for a member whose gang has completed. The run is treated as a normal exit, so its outputs
    /// are uploaded without a time limit.
    Finish {
        claim: ClaimId,
        run: RunId,
    },
    /// Starts or ends a user's suspension, which is independent of the machine's. It is resent after each `Started`.
    /// When it ends, the startd repeats `Suspended` if the machine has suspended the run.
    SetSuspended {
        claim: ClaimId,
        run: RunId,
        is_suspended: bool,
    },
    Heartbeat(Duration),
    /// Requests a byte range of a running job's stdout or stderr. The runtimes handle it and its response, not the
    /// state machines.
    Tail {
        request_id: u64,
        claim: ClaimId,
        stream: Stream,
        range: ByteRange,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RunOutcome {
    Exited(i32),
    Signalled(i32),
    /// The startd ended the run. The job becomes idle again unless it was removed or held. `preemption_reason` is set
    /// if it was preempted.
    Evicted {
        reason: String,
        #[serde(rename = "ground")]
        preemption_reason: Option<PreemptionReason>,
    },
    /// The startd rejected the job before starting it. The job becomes idle again, and the claim is not reused.
    Refused {
        reason: String,
    },
    /// The job is held until its owner intervenes.
    Held {
        code: i64,
        subcode: i64,
        reason: String,
    },
}

impl RunOutcome {
    /// Returns the outcome of a run that a `Stop` message ended.
    pub fn stopped() -> RunOutcome {
        RunOutcome::Evicted { reason: "the schedd stopped it".to_owned(), preemption_reason: None }
    }

    pub fn is_success(&self, success_code: SuccessExitCode) -> bool {
        matches!(self, RunOutcome::Exited(code) if success_code.matches(*code))
    }

    /// Converts an exit to a hold for a failed output transfer. The hold reason starts with the exit status.
    pub fn with_transfer_error(self, TransferError { errno, reason }: TransferError) -> RunOutcome {
        let exit_description = match self {
            RunOutcome::Exited(code) => format!("it exited with code {code}"),
            RunOutcome::Signalled(signal) => format!("it died of signal {signal}"),
            other => return other,
        };
        let reason = format!("{exit_description}, but not all of its outputs were transferred: {reason}");
        RunOutcome::Held { code: hold_code::OUTPUT_TRANSFER, subcode: errno, reason }
    }
}
