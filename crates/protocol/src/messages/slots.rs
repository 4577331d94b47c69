//! Messages between a startd, which connects, and the negotiator: slot ads, matches and commands.

use std::time::Duration;

use kuntur_classad::{Ad, Name};
use kuntur_model::{ClaimId, ClaimInfo, GangPosition, JobId, PreemptionReason, Refusal};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CommandId, CommandResult};
use crate::DaemonAddress;

pub const STARTD_LINK: &str = "/links/startd";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StartdToNegotiator {
    /// The first message on a link. It replaces the negotiator's state for this startd.
    Hello {
        slots: Vec<Ad>,
        claims: Vec<Claim>,
    },
    Update(MachineUpdate),
    CommandResult(CommandId, CommandResult),
    /// The startd is stopping and has no claims, so its ads can be removed before they expire.
    Goodbye,
}

/// Changes that the negotiator applies atomically, so that a claim and its slot's reduced resources appear together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MachineUpdate {
    pub slots: Vec<SlotChange>,
    /// New and changed claims.
    pub claims: Vec<Claim>,
    /// The matches that the startd rejected, each with the reason.
    pub refused: Vec<(ClaimId, Refusal)>,
    pub ended: Vec<(ClaimId, ClaimEnd)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SlotChange {
    Put(Ad),
    /// Like `Put`, with the current ad of slot `source` after a patch. A dynamic slot differs little from its parent.
    Copy {
        source: String,
        set: Ad,
        unset: Vec<Name>,
    },
    Patch {
        name: String,
        set: Ad,
        unset: Vec<Name>,
    },
    Remove(String),
}

/// A submitter's allocation of a slot. The startd keeps it until all its processes have exited and either the schedd
/// has stored its last result or its lease has expired.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub id: ClaimId,
    pub schedd: String,
    pub submitter: String,
    /// The static or partitionable slot that it was matched to.
    #[serde(rename = "machine")]
    pub parent_slot: String,
    /// The static or dynamic slot that the claim holds, or will hold.
    pub slot: String,
    /// The matched job, until the schedd has responded to the claim's `Fetch`.
    pub job: Option<JobId>,
    #[serde(rename = "tenancy")]
    pub info: ClaimInfo,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "member")]
    pub gang_position: Option<GangPosition>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ClaimEnd {
    /// The schedd responded to `Fetch`, and so reports the matched job's state to the negotiator itself.
    Served,
    /// The claim got no job, for this reason. The schedd may not know of the claim.
    Unused(Refusal),
    /// The negotiator withdrew or preempted the claim while it was waiting. The schedd was never contacted.
    Withdrawn,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NegotiatorToStartd {
    /// A schedd's address. It is sent before the first match for that schedd, after a `Hello` that lists its claims,
    /// and whenever the address changes.
    ScheddAddress {
        name: String,
        address: String,
    },
    /// The pin and token for a schedd of a shared pool. It precedes `ScheddAddress`, and the runtime handles it.
    ScheddAccess(String, DaemonAddress),
    /// The reason for which the negotiator is about to close the link. The runtime handles it.
    Rejected(String),
    Match(Box<Match>),
    /// The startd has not acknowledged a match in time. The negotiator ignores it until it sends `Hello` again.
    RepeatHello,
    /// A new ticket for a waiting claim, possibly for another job of the same autocluster. Without renewal, the claim
    /// ends unused when its ticket expires.
    Renew {
        claim: ClaimId,
        job: JobId,
        ticket: String,
        valid_for: Duration,
    },
    /// Ends a claim that is still waiting, because its job is gone. With `only_if_no_victim_signalled`, the reason is
    /// that the job can start elsewhere, and the claim ends only if none of its victims has been signalled.
    Withdraw {
        claim: ClaimId,
        only_if_no_victim_signalled: bool,
    },
    Command(CommandId, MachineCommand),
    Reconfig(CommandId),
}

/// An administrative command for a startd.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum MachineCommand {
    /// Stops accepting jobs, and evicts the running ones. The empty machine stays drained unless `resume` is set.
    Drain {
        #[serde(rename = "haste")]
        mode: VacateMode,
        resume: bool,
        reason: Option<String>,
    },
    /// Also cancels a `Stop`.
    CancelDrain,
    /// Drains the machine, and then ends or restarts its startd. Without a `mode`, jobs run to their end.
    Stop { mode: Option<VacateMode>, restart: bool, reason: Option<String> },
    /// The result is the value of one macro in the startd's configuration, as `config_val` prints it.
    ShowConfigValue { name: String, verbose: bool },
    /// The result has `NAME = value` for each macro whose name contains one of `substrings`, or for all macros.
    DumpConfig { substrings: Vec<String>, verbose: bool },
    /// Evicts the jobs of one slot (for a partitionable slot, of all its dynamic slots), or of all slots.
    Vacate {
        slot: Option<String>,
        #[serde(rename = "haste")]
        mode: VacateMode,
    },
    /// Evicts one job gracefully with `reason`, if the run whose `JobStart` is `started` is still running.
    Move { slot: String, job: JobId, started: i64, reason: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum VacateMode {
    /// Jobs get their retirement time, and then their vacate time.
    Graceful,
    /// Jobs get only their vacate time.
    Quick,
    /// Jobs are killed.
    Fast,
}

/// A match, which the startd immediately accepts as a claim or rejects. A rejection affects no victim.
///
/// A slot's resources are *unused* if no started claim occupies them, and *uncommitted* if only `Leaving` claims hold
/// them. A partitionable slot advertises the minimum of the two for each resource, and a match that does not wait is
/// allocated from that. A match that `waits` is checked against, and allocated from, what would be uncommitted without
/// its victims. Its claim is `Waiting` until the victims have exited and its resources are unused, and only then sends
/// `Fetch`.
///
/// A victim that is still `Waiting` is withdrawn, and an unknown victim is ignored. On a slot with `SuspendVictims`, a
/// running victim of Machine Rank releases only its cores, and is `Suspended` until they are uncommitted again. Any
/// other victim becomes `Leaving`: it retires, is signalled and is killed. A victim that has not been signalled returns
/// to `Running` if no waiting claim lists it any more and its resources are uncommitted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Match {
    pub claim: ClaimId,
    pub schedd: String,
    pub submitter: String,
    /// The static or partitionable slot.
    pub slot: String,
    pub job_id: JobId,
    /// The job's significant attributes.
    pub job: Ad,
    pub waits: bool,
    pub victims: Vec<(ClaimId, PreemptionReason)>,
    /// A signed [`crate::credentials::Ticket`], for the schedd.
    pub ticket: String,
    /// The claim ends unused if it has no job after this time.
    pub valid_for: Duration,
    /// A gang member signals no victim before its first `Renew`, which is sent once every member has been accepted.
    /// `Renew` and `Withdraw` apply to it until it has its job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "member")]
    pub gang_position: Option<GangPosition>,
}
