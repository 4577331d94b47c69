//! Messages between a schedd, which connects, and the negotiator: resource requests and their pending reasons.

use std::time::Duration;

use kuntur_classad::{Ad, Reads};
use kuntur_model::{ClaimId, JobId, PendingReason};
use serde::{Deserialize, Serialize};

use super::{CommandId, CommandResult};
use crate::CertificatePin;
use crate::credentials::TokenId;

pub const SCHEDD_LINK: &str = "/links/schedd";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ScheddToNegotiator {
    /// The first message on a link. It replaces the negotiator's state for this schedd, and so clears all its requests.
    Hello {
        address: String,
        /// The pin of the schedd's certificate, in a shared pool.
        pin: Option<CertificatePin>,
        claims: Vec<ServedClaim>,
    },
    Update(QueueUpdate),
    CommandResult(CommandId, CommandResult),
}

/// Changes that the negotiator applies atomically.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QueueUpdate {
    /// Starts at 1 on each link.
    pub sequence_number: u64,
    /// The schedd's monotonic clock, against which it checks ticket expiry. It need not agree with any other host's
    /// clock.
    pub clock: Duration,
    /// In the response to `SignificantAttributes`, that message's version. `requests` then replace all earlier
    /// requests.
    pub significant_version: Option<u64>,
    pub requests: Vec<RequestChange>,
    /// Claims that received their first job, which `requests` no longer count.
    pub opened: Vec<ServedClaim>,
    /// Claims that have no running job and will get no other: ended, rejected or with an expired lease.
    pub closed: Vec<ClaimId>,
    /// How many more jobs the schedd may start, including those that are matched already. `None` if it has no limit.
    pub start_allowance: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServedClaim {
    pub id: ClaimId,
    pub startd: String,
}

/// A request is a range of idle jobs with consecutive ids and equal significant attributes. It is keyed by its last
/// job, because jobs are matched from the front.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RequestChange {
    /// Creates a request or replaces its ad. The ad has the significant attributes and the attributes that they
    /// reference.
    Put { last_job: JobId, count: u32, ad: Ad },
    /// A count of zero withdraws the request.
    Resize { last_job: JobId, count: u32 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NegotiatorToSchedd {
    /// The first response to `Hello`.
    Welcome {
        /// Increases with each new leader. A ticket from an earlier term opens no claim.
        term: u64,
        /// The domain of submitters' names, which must be the same for all schedds.
        uid_domain: String,
    },
    /// All revoked tokens. The runtime handles this message, not the state machine.
    RevokedTokens(Vec<TokenId>),
    /// The job attributes that the pool's policies can reference. It follows `Welcome`, and is resent when they change.
    /// The schedd sends no request before it, and responds with an update that has `significant_version` set.
    SignificantAttributes {
        version: u64,
        attributes: Reads,
    },
    /// The result of a cycle that included this schedd's updates up to `last_sequence_number`.
    CycleResult {
        last_sequence_number: u64,
        /// The requests whose pending reason changed. `None` means that all of a request's jobs are matched.
        pending_reasons: Vec<(JobId, Option<PendingReason>)>,
        /// The submitters whose claims may be reused for another job. It replaces the previous list, and expires after
        /// `reuse_duration` or when the link closes.
        reusing_submitters: Vec<String>,
        reuse_duration: Duration,
    },
    /// The startd no longer has this claim, so its run has ended and the job can be requeued immediately.
    ClaimGone(ClaimId),
    Reconfig(CommandId),
}
