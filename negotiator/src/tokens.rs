//! The registry of tokens and invitations. A token that is not registered is rejected, even if its signature is valid.

use std::collections::{BTreeMap, HashMap};

use kuntur_classad::Ad;
use kuntur_protocol::api::{InviteRequest, JoinRequest, RevokedTokens};
use kuntur_protocol::credentials::{Credential, Identity, Role, TokenId, get_host_name};
use kuntur_protocol::messages::LOCAL_STARTD;

use crate::store::{Change, Token};

const PILOT_TOKEN_LIFETIME: i64 = 24 * 3600;
const MAX_TOKENS: usize = 1_000_000;

pub struct TokenRegistry {
    by_id: BTreeMap<TokenId, Token>,
    /// The latest token of each daemon, keyed by its role and lowercase name.
    daemon_tokens: HashMap<(Role, String), TokenId>,
    pub changes: Vec<Change>,
}

impl TokenRegistry {
    pub fn new(mut stored: Vec<Token>) -> TokenRegistry {
        let mut tokens = TokenRegistry { by_id: BTreeMap::new(), daemon_tokens: HashMap::new(), changes: Vec::new() };
        stored.sort_by_key(|token| !token.is_revoked);
        for token in stored {
            tokens.put(token);
        }
        tokens
    }

    pub fn create_invitation(
        &mut self,
        InviteRequest { role, name, valid_for, lifetime }: InviteRequest,
        unix_time: i64,
    ) -> Result<Credential, String> {
        match &name {
            _ if role == Role::Guest => {
                return Err("the role of an invitation must be machine, schedd, user or admin".into());
            }
            Some(name) => check_name(name)?,
            None if !role.is_daemon() => {
                return Err(format!(
                    "an invitation for the role {role} needs a name, as in `kuntur invite {role} alice`"
                ));
            }
            None => {}
        }
        let id = self.generate_id()?;
        let expires = unix_time + i64::from(valid_for);
        let lifetime = lifetime.into();
        Ok(self.put(Token {
            id,
            role,
            name,
            is_invitation: true,
            issued: unix_time,
            expires,
            lifetime,
            is_revoked: false,
        }))
    }

    /// Issues a token for `invitation`. `is_taken` identifies the daemons that run on a manager and therefore have no
    /// token.
    pub fn redeem_invitation(
        &mut self,
        invitation: TokenId,
        JoinRequest { name, is_pilot }: JoinRequest,
        is_taken: impl Fn(&Identity) -> bool,
        unix_time: i64,
    ) -> Result<Credential, String> {
        let invitation = self.by_id.get(&invitation).filter(|token| token.is_invitation && !token.is_revoked).cloned();
        let invitation = invitation.ok_or("the invitation has been used or revoked")?;
        let role = invitation.role;
        let name = invitation.name.clone().unwrap_or(name);
        let id = self.generate_id()?;
        check_name(&name)?;
        let find_token =
            |name: &str| self.daemon_tokens.get(&(role, name.to_ascii_lowercase())).map(|id| &self.by_id[id]);
        if invitation.name.is_some() {
            if let Some(old_token) = find_token(&name) {
                self.mark_revoked(old_token.id);
            }
            self.remove(invitation.id);
        } else if let Some(taken_name) = [&name, get_host_name(&name)].into_iter().find(|name| {
            find_token(name).is_some_and(|token| token.get_expiry() > Some(unix_time))
                || is_taken(&Identity { name: (*name).into(), role })
        }) {
            let hint = format!("to reassign the name to this host, use a token from `kuntur invite {role} {name}`");
            return Err(format!("the name {taken_name} belongs to a {role} that has joined already; {hint}"));
        }
        let lifetime = if is_pilot { invitation.lifetime.min(PILOT_TOKEN_LIFETIME) } else { invitation.lifetime };
        let name = Some(name);
        let expires = unix_time + lifetime;
        Ok(self.put(Token { id, name, is_invitation: false, issued: unix_time, expires, lifetime, ..invitation }))
    }

    pub fn revoke(&mut self, id_or_name: &str) -> Result<RevokedTokens, String> {
        let is_named = |token: &&Token| {
            token.id.to_string() == id_or_name
                || token.name.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(id_or_name))
        };
        let matching_tokens: Vec<Token> =
            self.by_id.values().filter(is_named).filter(|token| !token.is_revoked).cloned().collect();
        if matching_tokens.is_empty() {
            return Err(format!("no unrevoked token has the id or name {id_or_name:?}; `kuntur tokens` lists them"));
        }
        for token in &matching_tokens {
            self.mark_revoked(token.id);
        }
        Ok(matching_tokens.iter().map(|token| (token.id.to_string(), token.to_credential().identity)).collect())
    }

    /// Extends the daemon token `id`, which is in use, once a tenth of its lifetime has passed.
    pub fn renew(&mut self, id: TokenId, unix_time: i64) {
        let needs_renewal = |token: &&Token| !token.is_revoked && token.expires - unix_time < token.lifetime * 9 / 10;
        if let Some(token) = self.by_id.get(&id).filter(needs_renewal) {
            self.put(Token { expires: unix_time + token.lifetime, ..token.clone() });
        }
    }

    /// Removes tokens that expired over one lifetime ago. Revoked machine tokens are kept, because the scoped tokens
    /// derived from them never expire.
    pub fn remove_expired(&mut self, unix_time: i64) {
        let must_keep = |token: &Token| token.is_revoked && token.role == Role::Machine && !token.is_invitation;
        let expired_tokens =
            self.by_id.values().filter(|token| token.expires + token.lifetime < unix_time && !must_keep(token));
        for id in expired_tokens.map(|token| token.id).collect::<Vec<_>>() {
            self.remove(id);
        }
    }

    pub fn list_revoked_ids(&self) -> Vec<TokenId> {
        self.by_id.values().filter(|token| token.is_revoked && !token.is_invitation).map(|token| token.id).collect()
    }

    /// Returns the token ads, with the attributes that `api::TokensQuery` documents.
    pub fn to_ads(&self) -> Vec<Ad> {
        let mut tokens: Vec<_> = self.by_id.values().collect();
        tokens.sort_by_key(|token| token.issued);
        let to_ad = |token: &Token| {
            let mut ad = Ad::new().with("Id", token.id.to_string()).with("Role", token.role.to_string());
            ad.extend(token.name.as_deref().map(|name| ("Name", name)));
            ad.extend([("Issued", token.issued), ("Expires", token.expires)]);
            ad.with("Invitation", token.is_invitation).with("Revoked", token.is_revoked)
        };
        tokens.into_iter().map(to_ad).collect()
    }

    fn put(&mut self, token: Token) -> Credential {
        let credential = token.to_credential();
        if credential.identity.role.is_daemon() && !token.is_revoked {
            self.daemon_tokens.insert((token.role, credential.identity.name.to_ascii_lowercase()), token.id);
        }
        self.changes.push(Change::PutToken(token.clone()));
        self.by_id.insert(token.id, token);
        credential
    }

    fn mark_revoked(&mut self, id: TokenId) {
        self.put(Token { is_revoked: true, ..self.by_id[&id].clone() });
    }

    fn remove(&mut self, id: TokenId) {
        let Some(Identity { name, role }) = self.by_id.remove(&id).map(|token| token.to_identity()) else { return };
        let key = (role, name.to_ascii_lowercase());
        if self.daemon_tokens.get(&key) == Some(&id) {
            self.daemon_tokens.remove(&key);
        }
        self.changes.push(Change::DeleteToken(id));
    }

    fn generate_id(&self) -> Result<TokenId, String> {
        if self.by_id.len() >= MAX_TOKENS {
            return Err(format!("the pool has {MAX_TOKENS} tokens, which is the maximum"));
        }
        let mut ids = std::iter::repeat_with(|| TokenId(fastrand::u64(1..1 << 48)));
        Ok(ids.find(|id| !self.by_id.contains_key(id)).expect("the iterator is infinite"))
    }
}

/// Checks that `name` is safe to use in logs, file names and slot names.
fn check_name(name: &str) -> Result<(), String> {
    let is_valid_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|character| character.is_ascii_alphanumeric() || "._-".contains(character))
    };
    match name.len() <= 200 && name.splitn(2, '@').all(is_valid_part) && name != LOCAL_STARTD {
        true => Ok(()),
        false => {
            Err(format!("{name:?} is not a valid name: use at most 200 letters, digits and . _ - with at most one @"))
        }
    }
}
