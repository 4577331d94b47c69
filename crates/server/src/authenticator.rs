//! Authentication and rate limiting.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use kuntur_model::{Clock, UnixUser};
use kuntur_protocol::ApiError;
use kuntur_protocol::credentials::{Credential, Identity, PoolKey, Role, TokenId};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::audit::AuditLog;
use crate::rate_limiter::RateLimiter;

/// The limits for one user or guest at one daemon.
const REQUESTS_PER_SECOND: u32 = 500;
const MAX_BURST: u32 = 5000;
const MAX_CONNECTIONS: usize = 256;
/// The limits for requests with a machine's token, each of which is written to the audit log.
const MACHINE_REQUESTS_PER_SECOND: u32 = 2;
const MACHINE_MAX_BURST: u32 = 500;

/// Which correctly signed tokens are accepted.
#[derive(Clone, Debug)]
pub enum TokenPolicy {
    /// The policy is not loaded yet, so requests wait.
    Pending,
    /// Every request fails with this error.
    RejectAll(ApiError),
    /// Maps each accepted token to its expiry in Unix time.
    AllowList(HashMap<TokenId, i64>),
    DenyList(HashSet<TokenId>),
}

/// An authenticated client.
#[derive(Clone, Debug)]
pub struct Caller {
    pub credential: Credential,
    /// `None` on the Unix socket.
    pub remote_address: Option<std::net::IpAddr>,
}

impl std::ops::Deref for Caller {
    type Target = Identity;

    fn deref(&self) -> &Identity {
        &self.credential.identity
    }
}

#[derive(Clone)]
pub struct Authenticator {
    key: Arc<PoolKey>,
    pub token_policy: watch::Sender<TokenPolicy>,
    pub(super) audit_log: Option<AuditLog>,
    client_limits: Arc<Mutex<HashMap<Identity, ClientLimits>>>,
    log_rate_limiter: Arc<Mutex<RateLimiter>>,
}

struct ClientLimits {
    rate_limiter: RateLimiter,
    connection_permits: Arc<Semaphore>,
}

impl Authenticator {
    pub fn new(key: PoolKey, token_policy: TokenPolicy, audit_log: Option<AuditLog>) -> Authenticator {
        Authenticator {
            key: key.into(),
            token_policy: watch::Sender::new(token_policy),
            audit_log,
            client_limits: Arc::default(),
            log_rate_limiter: Arc::default(),
        }
    }

    /// Returns the credential of a Unix socket peer. Root and the daemon's own user are administrators.
    pub(super) fn authenticate_uid(uid: u32) -> Credential {
        let is_admin = uid == 0 || uid == nix::unistd::geteuid().as_raw();
        Credential::self_issued(Identity {
            name: UnixUser::get_name(uid),
            role: if is_admin { Role::Admin } else { Role::User },
        })
    }

    pub(super) async fn authenticate_token(&self, token: Option<&str>) -> Result<Credential, ApiError> {
        let reject =
            |reason: &str| ApiError::Unauthorized(format!("{reason}; `kuntur invite` on the manager gives a new one"));
        let token = token.ok_or_else(|| reject("this needs a token, and the request has none"))?;
        let mut token_policy = self.token_policy.subscribe();
        let token_policy = token_policy
            .wait_for(|token_policy| !matches!(token_policy, TokenPolicy::Pending))
            .await
            .map_err(|_| ApiError::stopping())?;
        // Only the negotiator accepts attested tokens, because only its allow list shows whether the schedd's token is
        // valid.
        let verify_attested =
            || self.key.verify_attested_token(token).filter(|_| !matches!(*token_policy, TokenPolicy::DenyList(_)));
        let credential = self.key.verify_token(token).or_else(verify_attested);
        let credential = credential.ok_or_else(|| reject("the token is not one of this pool's"))?;
        token_policy.check(&credential).map(|()| credential)
    }

    /// Waits until the token policy rejects `credential`, and returns the reason.
    pub(super) async fn wait_until_revoked(&self, credential: &Credential) -> ApiError {
        let mut token_policy = self.token_policy.subscribe();
        loop {
            if let Err(error) = token_policy.borrow_and_update().check(credential) {
                return error;
            }
            _ = token_policy.changed().await;
        }
    }

    /// Applies the request rate and connection limits to a user or guest, and stores the connection's permit in
    /// `connection_permit`. Daemons and administrators are exempt.
    pub(super) fn check_user_limits(
        &self,
        identity: &Identity,
        connection_permit: &mut Option<OwnedSemaphorePermit>,
    ) -> Result<(), ApiError> {
        match identity.role {
            Role::User | Role::Guest => self.check_limits(identity, connection_permit, REQUESTS_PER_SECOND, MAX_BURST),
            _ => Ok(()),
        }
    }

    /// Applies the rate limit for API requests with a machine's token. The startd itself makes none.
    pub(super) fn check_machine_limits(&self, identity: &Identity) -> Result<(), ApiError> {
        match identity.role {
            Role::Machine => self.check_limits(identity, &mut None, MACHINE_REQUESTS_PER_SECOND, MACHINE_MAX_BURST),
            _ => Ok(()),
        }
    }

    fn check_limits(
        &self,
        identity: &Identity,
        connection_permit: &mut Option<OwnedSemaphorePermit>,
        per_second: u32,
        burst: u32,
    ) -> Result<(), ApiError> {
        let mut client_limits = self.client_limits.lock().expect("nothing panics while it is held");
        // Evicts idle clients instead of growing the table.
        if client_limits.len() == client_limits.capacity() {
            client_limits.retain(|_, limits| {
                !limits.rate_limiter.is_full() || limits.connection_permits.available_permits() < MAX_CONNECTIONS
            });
        }
        let create_limits = || ClientLimits {
            rate_limiter: RateLimiter::default(),
            connection_permits: Semaphore::new(MAX_CONNECTIONS).into(),
        };
        let limits = client_limits.entry(identity.clone()).or_insert_with(create_limits);
        let create_error = |limit: String| {
            ApiError::TooManyRequests(format!("{identity} has exceeded the limit of {limit}; try again shortly"))
        };
        if connection_permit.is_none() {
            let permit = limits.connection_permits.clone().try_acquire_owned();
            *connection_permit =
                Some(permit.map_err(|_| create_error(format!("{MAX_CONNECTIONS} connections at once")))?);
        }
        let is_allowed = limits.rate_limiter.try_acquire(per_second, burst);
        is_allowed.ok_or_else(|| create_error(format!("{per_second} requests a second")))
    }

    /// Logs a rejected request. It is rate-limited, so that rejections cannot fill the disk.
    pub(super) fn log_rejection(&self, text: std::fmt::Arguments) {
        if self.log_rate_limiter.lock().expect("nothing panics while it is held").try_acquire(1, 100) {
            tracing::warn!("{text}");
        }
    }
}

impl TokenPolicy {
    fn check(&self, Credential { identity, id, expires }: &Credential) -> Result<(), ApiError> {
        let listed_until = match self {
            TokenPolicy::RejectAll(error) => return Err(error.clone()),
            TokenPolicy::AllowList(tokens) if *id != TokenId::SELF_ISSUED => tokens.get(id).copied(),
            TokenPolicy::DenyList(revoked) if revoked.contains(id) => None,
            _ => Some(i64::MAX),
        };
        let now = Clock::unix();
        let reason = match (listed_until, identity.role) {
            _ if expires.or(listed_until).is_some_and(|expiry| expiry <= now) => {
                &format!("has expired according to this daemon's clock, which reads {:.0}", jiff::Timestamp::now())
            }
            (None, Role::Guest) => "has been used or revoked",
            (None, _) => "is unknown or has been revoked",
            (Some(_), _) => return Ok(()),
        };
        Err(ApiError::Unauthorized(match identity {
            Identity { role: Role::Guest, .. } => {
                format!("the invitation {id} {reason}; `kuntur invite` on the manager gives a new one")
            }
            Identity { role, name } => format!(
                "the token {id} of {identity} {reason}; `kuntur invite {role} {name}` on the manager gives a new one"
            ),
        }))
    }
}
