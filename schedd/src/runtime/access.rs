//! The schedd's access control: the revoked tokens, and the credentials of its local startd.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use kuntur_client::PoolDir;
use kuntur_protocol::DaemonAddress;
use kuntur_protocol::credentials::{Identity, Role, TokenId};
use kuntur_protocol::messages::{LOCAL_STARTD, NegotiatorToStartd};
use kuntur_server::{AuditLog, Authenticator, TokenPolicy};

use super::LocalStartdSender;
use crate::ScheddIdentity;

/// Persists the revoked token ids, so that a schedd that restarts while no negotiator is running still rejects them.
pub const REVOKED_FILE: &str = "revoked.json";

pub(super) struct AccessControl {
    pub authenticator: Authenticator,
    dir: PoolDir,
    revoked_tokens: Vec<TokenId>,
    local_startd: LocalStartdSender,
    local_credentials: Option<DaemonAddress>,
}

impl AccessControl {
    pub fn new(
        dir: &PoolDir,
        identity: &ScheddIdentity,
        mut address: SocketAddr,
        local_startd: LocalStartdSender,
    ) -> Result<AccessControl> {
        let revoked_tokens: Vec<TokenId> = dir.load(REVOKED_FILE)?.unwrap_or_default();
        let authenticator = Authenticator::new(
            identity.key.clone(),
            TokenPolicy::DenyList(revoked_tokens.iter().copied().collect()),
            AuditLog::from_pool_dir(dir),
        );
        let token = identity.key.issue_self_token(&Identity { name: LOCAL_STARTD.into(), role: Role::Machine });
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let local_credentials =
            identity.pin.map(|pin| DaemonAddress { address: address.to_string(), pin: Some(pin), token });
        Ok(AccessControl { authenticator, dir: dir.clone(), revoked_tokens, local_startd, local_credentials })
    }

    pub fn set_revoked_tokens(&mut self, revoked_tokens: Vec<TokenId>) {
        if revoked_tokens != self.revoked_tokens {
            self.authenticator
                .token_policy
                .send_replace(TokenPolicy::DenyList(revoked_tokens.iter().copied().collect()));
            _ = self.dir.save(REVOKED_FILE, &revoked_tokens, 0o600).inspect_err(|error| tracing::error!("{error:#}"));
            self.revoked_tokens = revoked_tokens;
        }
    }

    pub fn send_to_local_startd(&self, message: NegotiatorToStartd) {
        if let (NegotiatorToStartd::ScheddAddress { name, .. }, Some(credentials)) = (&message, &self.local_credentials)
        {
            _ = self.local_startd.send(NegotiatorToStartd::ScheddAccess(name.clone(), credentials.clone()));
        }
        _ = self.local_startd.send(message);
    }
}
