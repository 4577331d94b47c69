//! Signed tokens, which authenticate callers, and signed tickets, which authorise claims.
//!
//! Only the managers have the pool key. A schedd on another host has a key that is derived from it and is valid only
//! for that schedd. No daemon therefore receives a credential that it could replay elsewhere.

use std::fmt;
use std::str::FromStr;

use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use kuntur_model::{ClaimId, ConcurrencyLimits, GangPosition, JobId};
use ring::hmac;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The lifetime of a token that is issued for one command. It allows for clock skew between hosts.
const SHORT_LIVED_TOKEN_SECONDS: i64 = 3600;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Role {
    User,
    Admin,
    Machine,
    Schedd,
    /// The holder of an invitation, who may only exchange it for a token.
    Guest,
}

impl Role {
    /// The roles that an invitation can grant.
    pub const INVITABLE: [Role; 4] = [Role::User, Role::Admin, Role::Machine, Role::Schedd];

    pub fn is_daemon(self) -> bool {
        matches!(self, Role::Machine | Role::Schedd)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_ascii_lowercase())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not one of the roles machine, schedd, user and admin")]
pub struct ParseRoleError(String);

impl FromStr for Role {
    type Err = ParseRoleError;

    fn from_str(text: &str) -> Result<Role, ParseRoleError> {
        let role = Role::INVITABLE.into_iter().find(|role| role.to_string().eq_ignore_ascii_case(text));
        role.ok_or_else(|| ParseRoleError(text.into()))
    }
}

/// An authenticated name and role. It is the only source of a job's `Owner` and of a daemon's name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Identity {
    pub name: String,
    pub role: Role,
}

impl Identity {
    /// Returns true if this identity has `role`. `Admin` includes `User`.
    pub fn has_role(&self, role: Role) -> bool {
        self.role == role || (self.role, role) == (Role::Admin, Role::User)
    }

    /// Returns the name if the role is `Machine`.
    pub fn machine_name(&self) -> Option<&str> {
        (self.role == Role::Machine).then_some(&self.name)
    }

    /// Returns true if this identity may modify the jobs of `owner` and read their private attributes.
    pub fn can_manage_jobs_of(&self, owner: &str) -> bool {
        self.role == Role::Admin || self.name == owner
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} {}", self.role, self.name)
    }
}

/// Returns the host part of a daemon's `name`, which is `host` or `something@host`.
pub fn get_host_name(name: &str) -> &str {
    name.rsplit('@').next().unwrap_or(name)
}

/// The public id by which a token is listed and revoked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TokenId(pub u64);

impl TokenId {
    /// The id of every token that a holder of the pool key issues to itself. Such tokens are not listed.
    pub const SELF_ISSUED: TokenId = TokenId(0);
}

impl fmt::Display for TokenId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

/// The claims in a token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Credential {
    #[serde(flatten)]
    pub identity: Identity,
    pub id: TokenId,
    /// In Unix time. It is `None` for a daemon, whose expiry the negotiator extends at each use.
    pub expires: Option<i64>,
}

impl Credential {
    /// Returns the claims of `token` without verifying its signature, so that its holder can read them.
    pub fn decode_unverified(token: &str) -> Option<Credential> {
        Some(jsonwebtoken::dangerous::insecure_decode::<JwtClaims<Credential>>(token).ok()?.claims.body)
    }

    pub fn self_issued(identity: Identity) -> Credential {
        Credential { identity, id: TokenId::SELF_ISSUED, expires: None }
    }

    /// Limits the expiry to `SHORT_LIVED_TOKEN_SECONDS` after `unix_time`.
    pub fn into_short_lived(self, unix_time: i64) -> Credential {
        Credential {
            expires: Some(self.expires.unwrap_or(i64::MAX).min(unix_time + SHORT_LIVED_TOKEN_SECONDS)),
            ..self
        }
    }
}

/// The negotiator's authorisation for `startd` to run the jobs of `submitter`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    pub claim: ClaimId,
    pub startd: String,
    pub schedd: String,
    pub submitter: String,
    /// The matched job. If it is no longer idle, the schedd may substitute a job that could reuse the claim.
    pub job: JobId,
    pub limits: ConcurrencyLimits,
    /// The second from which the ticket cannot open a claim, on the monotonic clock that the schedd reports to the
    /// negotiator.
    pub expires: i64,
    /// The term of the leader that signed the ticket.
    #[serde(default)]
    pub term: u64,
    /// Set for a gang member, whose ticket opens a claim only together with those of all other members.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "member")]
    pub gang_position: Option<GangPosition>,
}

/// `purpose` prevents a ticket from being accepted as a token.
#[derive(Serialize, Deserialize)]
struct JwtClaims<T> {
    purpose: String,
    body: T,
}

#[derive(Clone)]
pub struct PoolKey {
    secret: Vec<u8>,
    signing_key: EncodingKey,
    verifying_key: DecodingKey,
}

impl PoolKey {
    pub fn new(secret: &[u8]) -> PoolKey {
        crate::jwt::install_crypto_provider();
        let keys = EncodingKey::from_secret(secret).ok().zip(DecodingKey::from_secret(secret).ok());
        let (signing_key, verifying_key) = keys.expect("a secret that is not empty");
        PoolKey { secret: secret.to_vec(), signing_key, verifying_key }
    }

    pub fn secret(&self) -> &[u8] {
        &self.secret
    }

    /// Derives the key of the schedd whose token is `token_id`. A schedd with a self-issued token uses the pool key.
    pub fn derive_schedd_key(&self, token_id: TokenId) -> PoolKey {
        if token_id == TokenId::SELF_ISSUED {
            self.clone()
        } else {
            PoolKey::new(self.derive_secret(&format!("schedd {token_id}")).as_ref())
        }
    }

    /// Returns a unique id of the pool that reveals nothing about its key.
    pub fn pool_id(&self) -> String {
        hex::encode(&self.derive_secret("pool").as_ref()[..8])
    }

    pub fn issue_self_token(&self, identity: &Identity) -> String {
        self.issue_token(&Credential::self_issued(identity.clone()))
    }

    pub fn issue_token(&self, credential: &Credential) -> String {
        self.sign("token", credential, None)
    }

    /// Issues a token with which a schedd attests the identity of its local `user` to the negotiator. Revoking the
    /// token `schedd` also revokes it.
    pub fn attest_user(&self, user: String, schedd: TokenId, unix_time: i64) -> String {
        let credential = Credential { identity: Identity { name: user, role: Role::User }, id: schedd, expires: None };
        self.sign("token", credential.into_short_lived(unix_time), Some(schedd.0.to_string()))
    }

    /// Returns the claims of `token` if this key signed it. The caller checks expiry and revocation.
    pub fn verify_token(&self, token: &str) -> Option<Credential> {
        self.verify("token", token)
    }

    /// Like [`PoolKey::verify_token`], for a token from [`PoolKey::attest_user`].
    pub fn verify_attested_token(&self, token: &str) -> Option<Credential> {
        let schedd = TokenId(jsonwebtoken::decode_header(token).ok()?.kid?.parse().ok()?);
        let attested: Credential = self.derive_schedd_key(schedd).verify("token", token)?;
        (attested.identity.role == Role::User && attested.id == schedd).then_some(attested)
    }

    pub fn sign_ticket(&self, sign_ticket: &Ticket) -> String {
        self.sign("ticket", sign_ticket, None)
    }

    /// Returns the ticket in `signed` if this key signed it. The caller checks its expiry.
    pub fn verify_ticket(&self, signed: &str) -> Option<Ticket> {
        self.verify("ticket", signed)
    }

    /// No `purpose` contains a dot and every JWT signing input does, so no signature can equal a derived key.
    fn derive_secret(&self, purpose: &str) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.secret), purpose.as_bytes())
    }

    fn sign(&self, purpose: &str, body: impl Serialize, key_id: Option<String>) -> String {
        let header = Header { kid: key_id, ..Header::new(Algorithm::HS256) };
        let claims = JwtClaims { purpose: purpose.into(), body };
        jsonwebtoken::encode(&header, &claims, &self.signing_key).expect("plain data and an HMAC key")
    }

    fn verify<T: DeserializeOwned>(&self, purpose: &str, text: &str) -> Option<T> {
        let mut validation = Validation::new(Algorithm::HS256);
        validation.required_spec_claims.clear();
        let signed = jsonwebtoken::decode::<JwtClaims<T>>(text, &self.verifying_key, &validation).ok()?.claims;
        (signed.purpose == purpose).then_some(signed.body)
    }
}
