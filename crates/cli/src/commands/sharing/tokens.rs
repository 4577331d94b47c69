//! `invite`, `tokens` and `revoke`.

use std::io::{Write, stdout};

use anyhow::{Result, ensure};
use clap::Args;
use jiff::{Span, SpanRelativeTo, Timestamp, Unit};
use kuntur_classad::Ad;
use kuntur_client::{Client, PoolDir};
use kuntur_model::Clock;
use kuntur_protocol::api;
use kuntur_protocol::credentials::Role;
use kuntur_protocol::membership::JoinToken;

use crate::commands::create_client;
use crate::condor_args::Dialect;
use crate::output::{Output, RowView};

const SECONDS_PER_DAY: u32 = 24 * 3600;

#[derive(Args)]
pub struct Invite {
    /// machine, schedd, user or admin
    role: Role,
    /// The token's holder. Without a name, any number of hosts can join, each under its own name
    name: Option<String>,
    /// How long the join token is valid, as in 30m or 7d [default: 1d]
    #[arg(long = "open-for", value_name = "TIME", value_parser = parse_seconds)]
    valid_for: Option<u32>,
    /// How long the token is valid: a person's from when they join [default: 90d], and a daemon's from when it was last
    /// connected [default: 365d]
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    lifetime: Option<u32>,
}

impl Invite {
    pub fn with_defaults(role: Role) -> Invite {
        Invite { role, name: None, valid_for: None, lifetime: None }
    }

    pub async fn run(self) -> Result<()> {
        let dir = PoolDir::from_env()?;
        ensure!(dir.is_shared(), "there is no shared pool in {}; `kuntur manager` creates one", dir.path().display());
        Ok(writeln!(stdout(), "{}", self.create_join_token(&create_client()?, &dir).await?)?)
    }

    pub async fn create_join_token(self, client: &Client, dir: &PoolDir) -> Result<JoinToken> {
        let Invite { role, name, valid_for, lifetime } = self;
        let lifetime = lifetime.unwrap_or(if role.is_daemon() { 365 * SECONDS_PER_DAY } else { 90 * SECONDS_PER_DAY });
        // The negotiator extends a daemon token's expiry once a minute.
        ensure!(!role.is_daemon() || lifetime >= 3600, "a daemon's token must last at least an hour");
        let invitation = client
            .call(&api::InviteRequest { role, name, valid_for: valid_for.unwrap_or(SECONDS_PER_DAY), lifetime })
            .await?;
        Ok(JoinToken { role, pool: dir.load_membership()?, invitation })
    }
}

fn parse_seconds(text: &str) -> Result<u32, String> {
    let total = |span: Span| span.total((Unit::Second, SpanRelativeTo::days_are_24_hours())).ok();
    let seconds = text.parse().ok().and_then(total).filter(|seconds| (1.0..=u32::MAX.into()).contains(seconds));
    seconds.map(|seconds| seconds as u32).ok_or_else(|| "give a time such as 45s, 30m, 12h or 90d".into())
}

#[derive(Args)]
pub struct Tokens {
    #[command(flatten)]
    output: Output,
}

impl Tokens {
    pub async fn run(self, dialect: Dialect) -> Result<()> {
        let table = || RowView::boxed(["ID", "ROLE", "NAME", "STATE", "UNTIL"], [], format_token_row);
        self.output.print_matching(&create_client()?.collect_ads(&api::TokensQuery).await?, dialect, table)
    }
}

fn format_token_row(token: &Ad) -> Vec<String> {
    let expires = token.int("Expires").unwrap_or(0);
    let state = match token {
        _ if token.holds("Revoked") => "revoked",
        _ if expires <= Clock::unix() => "expired",
        _ if token.holds("Invitation") => "invited",
        _ => "joined",
    };
    let until = jiff::tz::TimeZone::system().to_datetime(Timestamp::from_second(expires).unwrap_or_default());
    let text_cells = ["Id", "Role", "Name"].map(|name| token.string(name).unwrap_or_else(|| "(any)".into()));
    text_cells.into_iter().chain([state.to_owned(), until.strftime("%F %R").to_string()]).collect()
}

#[derive(Args)]
pub struct Revoke {
    /// An id from `kuntur tokens`, or a name, for all the tokens and invitations that have it
    #[arg(value_name = "ID|NAME")]
    id_or_name: String,
}

impl Revoke {
    pub async fn run(self) -> Result<()> {
        for (id, holder) in create_client()?.call(&api::RevokeRequest { token: self.id_or_name }).await? {
            match holder.role {
                Role::Guest => {
                    writeln!(stdout(), "Revoked the invitation {id}; tokens that were issued through it stay valid")?
                }
                _ => writeln!(stdout(), "Revoked the token {id} of {holder}")?,
            }
        }
        Ok(())
    }
}
