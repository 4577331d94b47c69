//! Issues tokens, and propagates token changes to the authenticator and the schedds.

use std::collections::HashMap;
use std::time::Duration;

use kuntur_protocol::DaemonAddress;
use kuntur_protocol::api::{InviteRequest, JoinRequest};
use kuntur_protocol::credentials::{Credential, Identity, Role, TokenId};
use kuntur_protocol::membership::JoinCredentials;
use kuntur_protocol::messages::*;
use kuntur_server::TokenPolicy;

use super::EventLoop;
use crate::runtime::validation;
use crate::state::Event;
use crate::store::Change;

const TOKEN_MAINTENANCE_INTERVAL: Duration = Duration::from_secs(60);

impl EventLoop {
    pub fn create_invitation(&mut self, request: InviteRequest) -> Result<String, String> {
        Ok(self.key.issue_token(&self.tokens.create_invitation(request, self.clock.now().unix())?))
    }

    pub fn redeem_invitation(&mut self, invitation: TokenId, request: JoinRequest) -> Result<JoinCredentials, String> {
        let local_schedd = self.config.for_daemon("SCHEDD").get_text("SCHEDD_NAME");
        let is_taken = |Identity { name, role }: &Identity| {
            let has_same_identity =
                |peer: &Credential| peer.identity.role == *role && peer.identity.name.eq_ignore_ascii_case(name);
            self.startds.credentials().chain(self.schedds.credentials()).any(has_same_identity)
                || (*role == Role::Schedd
                    && local_schedd.as_ref().is_some_and(|local_name| local_name.eq_ignore_ascii_case(name)))
        };
        let credential = self.tokens.redeem_invitation(invitation, request, is_taken, self.clock.now().unix())?;
        tracing::info!("{} has joined with token {}", credential.identity, credential.id);
        let key = (credential.identity.role == Role::Schedd)
            .then(|| self.key.derive_schedd_key(credential.id).secret().to_vec());
        Ok(JoinCredentials { token: self.key.issue_token(&credential), key: key.unwrap_or_default(), credential })
    }

    pub fn locate_schedd(&self, name: Option<String>, caller: Credential) -> Result<DaemonAddress, String> {
        let list_schedds = || self.negotiator.schedd_addresses();
        let mut candidates =
            list_schedds().filter(|(schedd, _)| name.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(schedd)));
        let found = candidates.next().filter(|_| candidates.next().is_none());
        let daemon_address = found.and_then(|(schedd, address)| {
            self.build_schedd_address(schedd, address, caller.into_short_lived(self.clock.now().unix()))
        });
        daemon_address.ok_or_else(|| {
            let names = list_schedds().map(|(schedd, _)| schedd).collect::<Vec<_>>().join(", ");
            match name {
                _ if names.is_empty() => "no schedd is connected to the negotiator".into(),
                Some(name) => format!("no schedd named {name:?} is connected; the connected schedds are {names}"),
                None => format!("choose a schedd with -name; there are {names}"),
            }
        })
    }

    /// If `message` gives `startd` a schedd's address, returns a message with a token that only that schedd accepts.
    /// The machine's own token would let the schedd impersonate it.
    pub(super) fn issue_scoped_token(&self, startd: &str, message: &NegotiatorToStartd) -> Option<NegotiatorToStartd> {
        let NegotiatorToStartd::ScheddAddress { name, address } = message else { return None };
        let daemon_address = self.build_schedd_address(name, address, self.startds.get_credential(startd)?.clone())?;
        Some(NegotiatorToStartd::ScheddAccess(name.clone(), daemon_address))
    }

    fn build_schedd_address(&self, schedd: &str, address: &str, bearer: Credential) -> Option<DaemonAddress> {
        let token = self.key.derive_schedd_key(self.schedds.get_credential(schedd)?.id).issue_token(&bearer);
        Some(DaemonAddress { address: address.to_owned(), pin: Some(*self.schedd_pins.get(schedd)?), token })
    }

    /// Validates a message from the startd `name`, and disconnects it if that fails. A startd that can read the pool
    /// key is not checked, because it can impersonate any identity.
    pub(super) fn validate_startd_event(
        &mut self,
        name: String,
        event: LinkEvent<StartdToNegotiator>,
    ) -> Option<Event> {
        let token = self.startds.get_credential(&name).map_or(TokenId::SELF_ISSUED, |credential| credential.id);
        match &event {
            LinkEvent::Opened => self.tokens.renew(token, self.clock.now().unix()),
            LinkEvent::Received(message)
                if token != TokenId::SELF_ISSUED
                    && let Err(reason) = validation::validate_startd_message(
                        &name,
                        message,
                        self.negotiator.matchmaker().next_claim(),
                    ) =>
            {
                tracing::warn!("{reason}");
                self.startds.send(&name, NegotiatorToStartd::Rejected(reason));
                self.startds.close(&name);
                return Some(Event::Startd(name, LinkEvent::Closed));
            }
            _ => {}
        }
        Some(Event::Startd(name, event))
    }

    pub(super) fn register_schedd_credentials(&mut self, name: String, event: LinkEvent<ScheddToNegotiator>) -> Event {
        if let LinkEvent::Received(ScheddToNegotiator::Hello { pin: Some(pin), .. }) = &event
            && let Some(Credential { id, .. }) = self.schedds.get_credential(&name)
        {
            self.tokens.renew(*id, self.clock.now().unix());
            self.negotiator.set_schedd_key(&name, self.key.derive_schedd_key(*id));
            self.schedds.send(&name, NegotiatorToSchedd::RevokedTokens(self.tokens.list_revoked_ids()));
            self.schedd_pins.insert(name.clone(), *pin);
        }
        Event::Schedd(name, event)
    }

    pub(super) fn maintain_tokens(&mut self) {
        let now = self.clock.now();
        if now.monotonic >= self.next_token_maintenance {
            self.next_token_maintenance = now.monotonic + TOKEN_MAINTENANCE_INTERVAL;
            let in_use = self.startds.credentials().chain(self.schedds.credentials());
            for credential in in_use {
                self.tokens.renew(credential.id, now.unix());
            }
            self.tokens.remove_expired(now.unix());
        }
    }

    /// Fills the authenticator with the stored tokens, which `TokenRegistry::new` recorded as changes.
    pub(super) fn initialize_authenticator(&mut self) {
        let mut valid_tokens = HashMap::new();
        apply_token_changes(&std::mem::take(&mut self.tokens.changes), &mut valid_tokens);
        self.authenticator.token_policy.send_replace(TokenPolicy::AllowList(valid_tokens));
    }

    /// Applies `changes` to the authenticator. A notification makes every connection recheck its token, so only
    /// revocations notify.
    pub(super) fn update_authenticator(&mut self, changes: &[Change]) {
        let update = |token_policy: &mut TokenPolicy| {
            if let TokenPolicy::AllowList(valid_tokens) = token_policy {
                apply_token_changes(changes, valid_tokens)
            } else {
                false
            }
        };
        if self.authenticator.token_policy.send_if_modified(update) {
            let revoked = self.tokens.list_revoked_ids();
            for schedd in self.schedd_pins.keys() {
                self.schedds.send(schedd, NegotiatorToSchedd::RevokedTokens(revoked.clone()));
            }
        }
    }
}

/// Applies the token changes in `changes` to `valid_tokens`. Returns true if a token was revoked.
fn apply_token_changes(changes: &[Change], valid_tokens: &mut HashMap<TokenId, i64>) -> bool {
    let mut has_revoked = false;
    for change in changes {
        match change {
            Change::PutToken(token) if let Some(expiry) = token.get_expiry() => {
                _ = valid_tokens.insert(token.id, expiry)
            }
            Change::PutToken(token) => has_revoked |= valid_tokens.remove(&token.id).is_some(),
            Change::DeleteToken(id) => _ = valid_tokens.remove(id),
            _ => {}
        }
    }
    has_revoked
}
