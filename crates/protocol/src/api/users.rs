//! Administration of users and accounts.

use kuntur_model::AccountEdit;
use serde::{Deserialize, Serialize};

/// Returns an ad for each user who has jobs or is disabled: that of `OwnersQuery`, with `Enabled` and any
/// `DisableReason`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UsersQuery;

/// Disables a user on one schedd, or enables them if there is no `disable_reason`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EditUser {
    pub name: String,
    pub disable_reason: Option<String>,
}

/// Applies `AccountEdit::ResetUsage` to every account.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResetAllUsage;

/// Creates all of `accounts`, or none if one is invalid. Each is a submitter and the edits of its empty account.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImportAccounts {
    pub accounts: Vec<(String, Vec<AccountEdit>)>,
    /// Whether an account may exist already.
    pub replace: bool,
}
