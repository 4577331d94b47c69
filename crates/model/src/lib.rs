//! The domain types that every other crate shares: jobs, slots, claims, resources and time. It links no network code.
//!
//! [`attr`] has the names of ad attributes, and [`StateMachine`] is the interface of the daemons' logic.

mod account;
mod affinity;
pub mod attr;
mod claim;
mod clock;
pub mod dag;
mod environment;
mod error;
mod escape;
pub mod event_log;
pub mod file_lists;
pub mod format;
mod gang;
mod gang_members;
pub mod gpus;
mod ids;
mod job;
mod job_order;
mod pending_reason;
mod redaction;
mod refusal;
mod resources;
mod shared_base;
mod slot_state;
pub mod sparse;
mod state_machine;
pub mod transfer;
mod umask;
mod unix_user;
pub mod version;

pub use account::{AccountEdit, NICE_GROUP};
pub use affinity::{Affinities, AffinityKind, AffinityRule};
pub use claim::{ClaimInfo, ClaimStage, DisruptionBudget, PlacementInfo, PreemptionReason};
pub use clock::{Clock, Now};
pub use environment::{build_environment_expr, inline_environment};
pub use error::{JobAdError, ParseJobIdError};
pub use escape::escape_control_characters;
pub use gang::{AllocationRule, Gang, GangPosition, PARALLEL_UNIVERSE};
pub use gang_members::{GangFailurePolicy, MemberLossAction, NODE_PLACEHOLDER, get_node_number, to_node_ad};
pub use ids::{ClaimId, RunId};
pub use job::{
    ConcurrencyLimits, JobId, JobStatus, LOCAL_UNIVERSE, SCHEDULER_UNIVERSE, SuccessExitCode, get_submitter,
    get_untransformed_attributes, hold_code, meets_requirements, runs_on_schedd_host, to_untransformed_ad,
};
pub use job_order::{JOB_PRIORITY_ATTRIBUTES, JobPriorities};
pub use pending_reason::{PendingReason, ReservationInfo};
pub use redaction::{redact_attribute, redact_url, redact_urls};
pub use refusal::Refusal;
pub use resources::{DEFAULT_QUANTA, Resource, Resources, to_empty_slot_ad};
pub use shared_base::share_base;
pub use slot_state::{SLOT_STATES, get_slot_state};
pub use state_machine::StateMachine;
pub use umask::Umask;
pub use unix_user::{OFlags, UnixUser, open_user_file};
