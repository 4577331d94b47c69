//! `join`.

use std::env;
use std::io::{IsTerminal, Read, stdin};

use anyhow::{Context, Result, ensure};
use clap::Args;
use kuntur_client::{Client, ClientError, PoolDir};
use kuntur_config::Config;
use kuntur_protocol::credentials::Role;
use kuntur_protocol::membership::{JoinCredentials, JoinToken};
use kuntur_protocol::{ApiError, api};

use crate::commands::daemons::Options;
use crate::output::print_notice;
use crate::pool;

const MAX_JOIN_TOKEN_BYTES: u64 = 1 << 16;
const PILOT_DEFAULTS: &str = "STARTD_NOCLAIM_SHUTDOWN = 600\n";

#[derive(Args)]
#[command(after_help = "The line is what `kuntur invite` printed. It is read from KUNTUR_JOIN, or else from stdin.")]
pub struct Join {
    /// Only store the token, for a daemon that systemd starts
    #[arg(long)]
    no_start: bool,
    /// Run a startd with a generated name and no persistent state, which exits after ten minutes without a claim
    #[arg(long, conflicts_with = "no_start")]
    pilot: bool,
    #[command(flatten)]
    options: Options,
}

impl Join {
    /// Returns the command that restarts the startd. Only a pilot joins again, because it keeps no credentials.
    pub fn get_restart_command(&self) -> &'static str {
        if self.pilot { "join" } else { "startd" }
    }

    pub async fn run(self) -> Result<()> {
        let join_token = read_join_token()?;
        ensure!(!self.pilot || join_token.role == Role::Machine, "a pilot needs a line from `kuntur invite machine`");
        let temporary = self.pilot.then(|| tempfile::TempDir::with_prefix("kuntur-pilot-")).transpose();
        let temporary = temporary.context("cannot create a directory for the pilot; set TMPDIR")?;
        let dir = match &temporary {
            Some(directory) => PoolDir::new(directory)?,
            None if join_token.role.is_daemon() => PoolDir::for_shared_daemon()?,
            None => PoolDir::for_shared_pool()?,
        };

        let is_manager = dir.is_shared() && dir.has_key();
        ensure!(!is_manager, "this host is a manager, and needs no token; to run jobs on it too, run `kuntur startd`");
        dir.create_shared()?;
        let key = dir.path().join("pool.key");
        ensure!(
            !dir.has_key(),
            "a daemon that ran before this host joined created {}; stop the daemon, and delete that file",
            key.display()
        );
        let identity = self.obtain_credentials(&join_token, &dir).await?.credential.identity;
        if self.no_start || !identity.role.is_daemon() {
            return Ok(());
        }

        let stop = pool::listen_for_stop_signal()?;
        let config = self.options.prepare_shared_daemon(&dir, if self.pilot { PILOT_DEFAULTS } else { "" })?;
        match identity.role {
            Role::Schedd => pool::serve_schedd(dir, config, stop).await,
            _ => kuntur_startd::serve(dir, config, stop).await,
        }
    }

    /// Exchanges `join_token` for credentials. If that fails, a daemon keeps its stored credentials if they are still
    /// valid, so the command that first started it also restarts it.
    async fn obtain_credentials(&self, join_token: &JoinToken, dir: &PoolDir) -> Result<JoinCredentials> {
        let create_client = |token: &str| Client::from_membership(&join_token.pool, token);
        let name = if join_token.role.is_daemon() {
            self.get_daemon_name(join_token.role, &self.options.config.load_shared(dir, "")?)?
        } else {
            String::new()
        };
        let error =
            match create_client(&join_token.invitation).call(&api::JoinRequest { name, is_pilot: self.pilot }).await {
                Ok(credentials) => {
                    dir.save_membership(&join_token.pool).and_then(|()| dir.save_credentials(&credentials))?;
                    print_notice(format_args!(
                        "Joined the pool at {} as {}.",
                        join_token.pool.managers.join(", "),
                        credentials.credential.identity
                    ));
                    return Ok(credentials);
                }
                Err(error) => error,
            };
        let was_rejected = matches!(error, ClientError::Api(_));
        let error = anyhow::Error::new(error).context("cannot join the pool");
        let is_same_pool = dir.load_membership().is_ok_and(|membership| membership.pin == join_token.pool.pin);
        let Some(existing) =
            dir.load_credentials(join_token.role)?.filter(|_| is_same_pool && join_token.role.is_daemon())
        else {
            return Err(error);
        };
        if was_rejected {
            let result = create_client(&existing.token).call(&api::GetConfig).await;
            if let Err(ClientError::Api(ApiError::Unauthorized(_))) = result {
                return Err(error);
            }
            dir.save_membership(&join_token.pool)?;
        }
        print_notice(format_args!("This host has joined already, and stays {}.", existing.credential.identity));
        Ok(existing)
    }

    fn get_daemon_name(&self, role: Role, config: &Config) -> Result<String> {
        let (daemon, knob) = if role == Role::Schedd { ("SCHEDD", "SCHEDD_NAME") } else { ("STARTD", "STARTD_NAME") };
        let name: String = config.for_daemon(daemon).get_required(knob)?;
        Ok(if self.pilot { format!("pilot-{:08x}@{name}", fastrand::u32(..)) } else { name })
    }
}

fn read_join_token() -> Result<JoinToken> {
    let mut text = env::var("KUNTUR_JOIN").unwrap_or_default();
    if text.is_empty() && stdin().is_terminal() {
        print_notice("Paste the line that `kuntur invite` printed on the manager:");
        stdin().read_line(&mut text)?;
    } else if text.is_empty() {
        stdin()
            .take(MAX_JOIN_TOKEN_BYTES)
            .read_to_string(&mut text)
            .context("cannot read the join token from stdin")?;
    }
    Ok(text.parse()?)
}
