//! Queries and commands for the negotiator's slots, accounts and configuration.

use kuntur_classad::{Expr, Reads};
use kuntur_model::AccountEdit;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schemas::ExprText;
use crate::credentials::get_host_name;
use crate::messages::{CommandResult, MachineCommand};

/// Returns slot ads, ordered by name. A large result is read in batches, so it is not a consistent snapshot. A machine
/// sees only its own slots.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SlotsQuery {
    /// Slot or machine names to select. An empty list selects all slots.
    pub names: Vec<String>,
    #[schemars(with = "Option<ExprText>")]
    pub constraint: Option<Expr>,
    pub limit: Option<usize>,
    /// If given, only these attributes and the attributes that they reference are returned.
    #[schemars(with = "Option<Vec<String>>")]
    pub attributes: Option<Reads>,
}

/// An ad for each submitter, the best priority first, with these attributes:
///
/// | Attribute | Meaning |
/// |---|---|
/// | `Name` | the submitter |
/// | `Priority` | effective priority; lower is better |
/// | `RealPriority`, `PriorityFactor` | its two factors |
/// | `WeightedResourcesUsed`, `ResourcesUsed` | the weight (cores) and the number of slots held now |
/// | `WeightedAccumulatedUsage` | weight times seconds, in all |
/// | `AccumulatedUsage` | slots times seconds, in all |
/// | `IdleJobs` | jobs waiting |
/// | `DueShare` | the weight that fair share gives it, counting only jobs that some machine could run |
/// | `ShareLimitedBy` | `requirements`, `placement-rules` or `machine-rank`, if that keeps it from `DueShare` |
/// | `PoolWeight` | the weight of the whole pool |
/// | `Floor`, `Ceiling` | the weight below which it goes first, and the most it may hold, if set |
/// | `SharedCeiling` | for `nice_user` jobs, the ceiling of the user's ordinary account, which covers both |
/// | `AccountingGroup` | its group in the quota tree, if any |
/// | `BeginUsageTime`, `LastUsageTime` | when it first and last held a slot, if known |
/// | `SubmitterLimit`, `SubmitterShare` | `DueShare`, and its fraction of `PoolWeight` |
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct AccountsQuery {
    /// If given, omits submitters who have no job and have held no slot since this Unix time.
    pub active_since: Option<i64>,
}

/// Returns an ad for each group, parents first, with its `Name`, `ConfigQuota`, `EffectiveQuota` and `AcceptsSurplus`.
/// The usage attributes, `IdleJobs`, `DueShare` and `PoolWeight` are as for an account, and cover the group's whole
/// subtree.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct GroupsQuery;

/// Returns an ad for each concurrency limit that is configured or in use, with its `Name`, the units `InUse`, any units
/// that are `Reserved` for large jobs and, if configured, its `Limit`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ConcurrencyLimitsQuery;

/// Returns the negotiator's own ad: its `Name`, `UidDomain` and `DaemonStartTime`, the counts `NumCycles`, `NumMatches`
/// and `NumPreemptions` since then, and attributes such as `LastNegotiationCycleDuration0` for the last cycle.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct NegotiatorQuery;

/// Returns the ad of each slot whose job a match waits for, with that match's `PreemptingJobId` and
/// `PreemptingScheddName`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VictimsQuery;

/// Edits an account, and creates it if necessary. A name without a domain gets the pool's `UID_DOMAIN`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct EditAccount {
    pub submitter: String,
    pub edit: AccountEdit,
}

/// Returns the configuration that the negotiator last loaded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetConfig;

/// Makes every daemon reload its configuration. If the negotiator rejects its own, the other daemons are not contacted.
/// With a name, only that startd or schedd reloads, or the daemons on that host. A machine can reload only its own
/// startd.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Reconfig(pub Option<String>);

impl Reconfig {
    /// Returns true if the request applies to `daemon_name`, which is `host` or `something@host`.
    pub fn selects(&self, daemon_name: &str) -> bool {
        let host = get_host_name(daemon_name);
        let names = [daemon_name, host, host.split('.').next().unwrap_or(host)];
        self.0.as_ref().is_none_or(|selected| names.iter().any(|name| name.eq_ignore_ascii_case(selected)))
    }
}

/// Forwards a command to the startd with this `name`, or to the one that has a slot of this name. A machine may name
/// only itself, and may not send `Move`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct MachineCommandRequest {
    pub name: String,
    #[serde(rename = "order")]
    pub command: MachineCommand,
}

/// Each daemon's name and result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CommandResponses(pub Vec<(String, CommandResult)>);
