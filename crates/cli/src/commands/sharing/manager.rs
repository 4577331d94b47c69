//! `manager`.

use std::io::{Write, stdout};

use anyhow::Result;
use clap::Args;
use kuntur_client::{Client, PoolDir};
use kuntur_protocol::Daemon;
use kuntur_protocol::credentials::Role;
use tokio_util::sync::CancellationToken;

use super::tokens::Invite;
use crate::commands::daemons::Options;
use crate::pool;

#[derive(Args)]
pub struct Manager {
    /// Run only the negotiator, so that nobody submits on this host
    #[arg(long)]
    no_schedd: bool,
    #[command(flatten)]
    options: Options,
}

impl Manager {
    pub async fn run(self) -> Result<()> {
        let dir = PoolDir::for_shared_daemon()?;
        let stop = pool::listen_for_stop_signal()?;
        let is_new = !dir.has_key();
        dir.create_shared()?;
        let config = self.options.prepare_shared_daemon(&dir, "")?;
        kuntur_negotiator::initialize_pool(&dir, &config)?;
        tokio::spawn(notify_systemd(dir.clone(), stop.clone()));
        if is_new {
            tokio::spawn(print_join_instructions(dir.clone(), stop.clone()));
        }
        if self.no_schedd {
            kuntur_negotiator::serve(dir, config, stop).await
        } else {
            pool::serve(dir, config, false, stop).await
        }
    }
}

/// The join token is a secret, so it goes to stdout and not to the log.
async fn print_join_instructions(dir: PoolDir, stop: CancellationToken) {
    let print_instructions = async {
        let line = Invite::with_defaults(Role::Machine).create_join_token(&Client::new(dir.clone()), &dir).await?;
        let note = "The line is valid for a day, and `kuntur invite machine` prints another.";
        anyhow::Ok(writeln!(stdout(), "To add a worker, run this on it as root:\n\n    {line}\n\n{note}")?)
    };
    if pool::wait_until_ready(Daemon::Negotiator, &dir, &stop).await
        && let Err(error) = print_instructions.await
    {
        tracing::warn!("there is no join token yet; `kuntur invite machine` prints one: {error:#}");
    }
}

/// Notifies systemd once the negotiator is ready, so that `kuntur invite` works as soon as `systemctl start` returns.
async fn notify_systemd(dir: PoolDir, stop: CancellationToken) {
    if pool::wait_until_ready(Daemon::Negotiator, &dir, &stop).await {
        _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    }
}
