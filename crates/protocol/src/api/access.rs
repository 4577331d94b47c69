//! Schedd discovery and token management.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::credentials::{Identity, Role};

/// Asks a schedd for a token that identifies the calling local user to the negotiator. It is served only on the
/// schedd's Unix socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttestLocalUser;

#[derive(Clone, Serialize, Deserialize)]
pub struct Attestation {
    pub schedd: String,
    pub token: String,
}

/// Returns an ad for each connected schedd, with its `Name` and `MyAddress`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ScheddsQuery;

/// Returns the address of the named schedd, or of the pool's only one, and a token that is valid only for that schedd.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LocateSchedd {
    pub schedd: Option<String>,
}

/// Returns an ad for each token and invitation, with its `Id`, `Role`, `Name` if it has one, `Invitation`, `Issued`,
/// `Expires` and `Revoked`. The token itself is never stored.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TokensQuery;

/// Creates an invitation. One with a `name` is single-use, and a daemon that joins with it replaces any daemon of that
/// name.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct InviteRequest {
    pub role: Role,
    pub name: Option<String>,
    /// How many seconds the invitation stays valid.
    #[serde(rename = "open_for")]
    pub valid_for: u32,
    /// The lifetime of the resulting token in seconds: from its issue for a user or admin, and from its last use for a
    /// daemon.
    pub lifetime: u32,
}

/// Exchanges an invitation for a token.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JoinRequest {
    /// Ignored if the invitation has a name.
    pub name: String,
    /// A pilot's token expires soon after its last use.
    pub is_pilot: bool,
}

/// Revokes the token or invitation with this id, or all those with this name.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RevokeRequest {
    #[serde(rename = "which")]
    pub token: String,
}

/// The id and the identity of each revoked token.
pub type RevokedTokens = Vec<(String, Identity)>;
