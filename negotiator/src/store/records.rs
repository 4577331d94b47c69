//! The records in the store, and the changes to them. The field names of `MatchRecord` and `Token` are stored as JSON.

use std::time::Duration;

use kuntur_matchmaker::Account;
use kuntur_model::ClaimId;
use kuntur_protocol::credentials::{Credential, Identity, Role, TokenId};
use kuntur_protocol::messages::Claim;
use serde::{Deserialize, Serialize};

/// A match, which is committed to the store before it is sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MatchRecord {
    pub startd: String,
    pub claim: Claim,
}

/// A token or an invitation. Times are Unix times, and `lifetime` is in seconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Token {
    pub(crate) id: TokenId,
    /// For an invitation, `role` and `lifetime` are those of the tokens that it issues.
    pub(crate) role: Role,
    pub(crate) name: Option<String>,
    pub(crate) is_invitation: bool,
    pub(crate) issued: i64,
    pub(crate) expires: i64,
    pub(crate) lifetime: i64,
    pub(crate) is_revoked: bool,
}

impl Token {
    pub(crate) fn to_credential(&self) -> Credential {
        let identity = match self.is_invitation {
            true => Identity { name: self.id.to_string(), role: Role::Guest },
            false => self.to_identity(),
        };
        Credential { expires: (!identity.role.is_daemon()).then_some(self.expires), identity, id: self.id }
    }

    /// Returns the expiry time, or `None` if the token is revoked.
    pub(crate) fn get_expiry(&self) -> Option<i64> {
        (!self.is_revoked).then_some(self.expires)
    }

    pub(crate) fn to_identity(&self) -> Identity {
        Identity { name: self.name.clone().unwrap_or_default(), role: self.role }
    }
}

#[derive(Clone, Debug)]
pub enum Change {
    /// An account's name, its state, and the wall time of that state.
    PutAccount(String, Account, Duration),
    DeleteAccount(String),
    PutMatch(Box<MatchRecord>),
    DeleteMatch(ClaimId),
    /// Claim ids below this value must not be reused.
    SetNextClaim(u64),
    SetDomain(String),
    PutToken(Token),
    DeleteToken(TokenId),
}

#[derive(Clone, Debug, Default)]
pub struct StoredState {
    pub(crate) accounts: Vec<(String, Account, Duration)>,
    pub(crate) matches: Vec<MatchRecord>,
    pub(crate) tokens: Vec<Token>,
    /// The `UID_DOMAIN` in the account names.
    pub(crate) domain: Option<String>,
    /// Greater than the claim id of every match that was sent.
    pub(crate) next_claim: u64,
    /// Increases with each new leader.
    pub(crate) term: u64,
}

impl StoredState {
    /// Returns the changes that write this state to an empty store.
    pub(super) fn into_changes(self) -> Vec<Change> {
        let accounts =
            self.accounts.into_iter().map(|(name, account, stored_at)| Change::PutAccount(name, account, stored_at));
        let matches = self.matches.into_iter().map(|record| Change::PutMatch(record.into()));
        accounts
            .chain(matches)
            .chain(self.tokens.into_iter().map(Change::PutToken))
            .chain(self.domain.map(Change::SetDomain))
            .chain([Change::SetNextClaim(self.next_claim)])
            .collect()
    }
}

/// Returns the lowest claim id above all that `changes` use or skip.
pub(super) fn find_next_claim_id(changes: &[Change]) -> Option<u64> {
    let get_next_id = |change: &Change| match change {
        Change::PutMatch(record) => Some(record.claim.id.0 + 1),
        Change::SetNextClaim(id) => Some(*id),
        _ => None,
    };
    changes.iter().filter_map(get_next_id).max()
}
