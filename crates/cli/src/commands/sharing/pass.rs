//! `pass`.

use std::io::{Write, stdout};

use anyhow::{Context, Result, ensure};
use clap::Args;
use kuntur_client::{Client, PoolDir};
use kuntur_protocol::api::LocateSchedd;
use kuntur_protocol::credentials::{Identity, Role};

#[derive(Args)]
pub struct Pass {
    /// Print a token that only this schedd of a shared pool accepts, valid for an hour
    #[arg(long, value_name = "NAME")]
    schedd: Option<String>,
}

impl Pass {
    pub async fn run(self) -> Result<()> {
        let dir = PoolDir::from_env()?;
        let token = if dir.is_shared() { self.get_shared_token(dir).await? } else { self.get_personal_token(&dir)? };
        Ok(writeln!(stdout(), "{token}")?)
    }

    fn get_personal_token(self, dir: &PoolDir) -> Result<String> {
        ensure!(self.schedd.is_none(), "-schedd is for a shared pool; a personal pool's daemons accept the same token");
        ensure!(dir.has_key(), "there is no pool in {}; start one with `kuntur pool`", dir.path().display());
        Ok(dir.load_key()?.issue_self_token(&Identity { role: Role::User, ..PoolDir::get_owner_identity() }))
    }

    /// A token signed directly with the manager's key could not be revoked, so even root needs one from an invitation.
    async fn get_shared_token(self, dir: PoolDir) -> Result<String> {
        let hint = "run `kuntur invite user NAME` on the manager, and run its output with a separate KUNTUR_DIR";
        let credentials = dir.load_credentials(Role::User)?;
        let token = credentials.with_context(|| format!("{} has no user's token; {hint}", dir.path().display()))?.token;
        if self.schedd.is_none() {
            return Ok(token);
        }
        let pool = dir.load_membership()?;
        Ok(Client::from_membership(&pool, &token).call(&LocateSchedd { schedd: self.schedd }).await?.token)
    }
}
