//! The HTTP API of the daemons. Each request is a POST with a JSON body.
//!
//! The doc comments of requests and responses are also the text of the OpenAPI description.

mod access;
mod dag;
mod dashboard;
mod jobs;
mod pool;
mod schemas;
mod submit;
mod users;

pub use access::*;
pub use dag::*;
pub use dashboard::*;
pub use jobs::*;
use kuntur_config::Config;
pub use pool::*;
pub use schemas::Schemas;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use submit::*;
pub use users::*;

use crate::membership::JoinCredentials;
use crate::{Daemon, DaemonAddress};

/// The body size limit of every request except a submission.
pub const DEFAULT_MAX_BODY_BYTES: usize = 4 << 20;

/// A request type, with the daemon and the path that serve it.
pub trait Endpoint: Serialize + DeserializeOwned + Send + 'static {
    const DAEMON: Daemon;
    const PATH: &str;
    /// `None` for an internal endpoint, which only Kuntur's own programs call.
    const SCHEMAS: Option<Schemas>;
    const MAX_BODY_BYTES: usize = DEFAULT_MAX_BODY_BYTES;
    /// Whether a request by an administrator or a guest is written to the audit log. A machine's requests always are.
    const IS_AUDITED: bool = false;
}

/// An endpoint whose response is one JSON value.
pub trait Call: Endpoint {
    type Response: Serialize + DeserializeOwned + Send + 'static;
}

/// An endpoint whose response is a stream of ads.
pub trait Query: Endpoint {}

macro_rules! endpoints {
    ($($daemon:ident $path:literal: $request:ty => $response:tt $($kind:ident)*,)*) => {$(
        impl Endpoint for $request {
            const DAEMON: Daemon = Daemon::$daemon;
            const PATH: &str = $path;
            const SCHEMAS: Option<Schemas> = endpoints!(@schemas $request, $response, $($kind)*);
            $(endpoints!(@$kind);)*
        }
        endpoints!(@response $request, $response);
    )*};
    (@schemas $request:ty, $response:tt, internal $($kind:ident)*) => { None };
    (@schemas $request:ty, ads, $($kind:ident)*) => { Some(Schemas::new::<$request, Vec<schemas::AdValues>>()) };
    (@schemas $request:ty, $response:ty, $($kind:ident)*) => { Some(Schemas::new::<$request, $response>()) };
    (@internal) => {};
    (@audited) => { const IS_AUDITED: bool = true; };
    (@large) => { const MAX_BODY_BYTES: usize = 512 << 20; };
    (@response $request:ty, ads) => { impl Query for $request {} };
    (@response $request:ty, $response:ty) => { impl Call for $request { type Response = $response; } };
}

// Unless an endpoint is `internal`, its request and response derive `JsonSchema`, and `tests/clients/with_openapi.py`
// must call it.
endpoints! {
    Schedd "/clusters/new": NewCluster => ClusterReservation,
    Schedd "/clusters/return": ReturnCluster => (),
    Schedd "/clusters/submit": SubmitRequest => SubmitResponse large,
    Schedd "/clusters/watch": WatchCluster => ClusterProgress,
    Schedd "/jobs": JobsQuery => ads,
    Schedd "/jobs/submit": SubmitText => QueuedCluster,
    Schedd "/jobs/act": JobActionRequest => JobActionResponse audited,
    Schedd "/jobs/act/each": JobActionPerSelector => JobActionResponses internal audited,
    Schedd "/jobs/tail": TailRequest => TailResponse,
    Schedd "/jobs/browse": JobPageQuery => ads internal,
    Schedd "/jobs/groups": JobGroupsQuery => ads internal,
    Schedd "/owners": OwnersQuery => ads internal,
    Schedd "/schedd": ScheddAdQuery => ads internal,
    Schedd "/dags/update": UpdateDag => ClusterIds internal large,
    Schedd "/dags/journal": ReadDagJournal => DagJournalPage internal,
    Schedd "/dags/control": ControlDag => () internal audited,
    Schedd "/users": UsersQuery => ads internal,
    Schedd "/users/edit": EditUser => () internal audited,
    Schedd "/history": HistoryQuery => ads,
    Schedd "/vouch": AttestLocalUser => Attestation internal,
    Negotiator "/slots": SlotsQuery => ads,
    Negotiator "/accounts": AccountsQuery => ads,
    Negotiator "/accounts/edit": EditAccount => () audited,
    Negotiator "/accounts/import": ImportAccounts => () internal audited large,
    Negotiator "/accounts/reset": ResetAllUsage => () internal audited,
    Negotiator "/negotiator": NegotiatorQuery => ads,
    Negotiator "/victims": VictimsQuery => ads internal,
    Negotiator "/groups": GroupsQuery => ads,
    Negotiator "/limits": ConcurrencyLimitsQuery => ads,
    Negotiator "/dashboard": DashboardRequest => DashboardPage internal,
    Negotiator "/machines/order": MachineCommandRequest => CommandResponses audited,
    Negotiator "/config": GetConfig => Config internal,
    Negotiator "/reconfig": Reconfig => CommandResponses audited,
    Negotiator "/schedds": ScheddsQuery => ads,
    Negotiator "/schedds/locate": LocateSchedd => DaemonAddress,
    Negotiator "/tokens": TokensQuery => ads,
    Negotiator "/tokens/invite": InviteRequest => String audited,
    Negotiator "/tokens/join": JoinRequest => JoinCredentials internal audited,
    Negotiator "/tokens/revoke": RevokeRequest => RevokedTokens audited,
}
