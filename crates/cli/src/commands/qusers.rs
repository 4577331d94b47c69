//! `qusers`.

use std::io::{Write, stdout};

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};
use kuntur_classad::Ad;
use kuntur_client::Client;
use kuntur_model::UnixUser;
use kuntur_protocol::api::{EditUser, UsersQuery};

use super::create_client;
use crate::condor_args::Dialect;
use crate::output::text::{escape_control_characters, format_job_count};
use crate::output::{LAYOUT, Output, PrintFormat, print_notice, print_warnings};

const COLUMNS: &str = "Name AS USER
    Enabled ? \"yes\" : \"no\" AS ENABLED
    RunningJobs AS RUN RIGHT OR 0
    IdleJobs AS IDLE RIGHT OR 0
    HeldJobs AS HOLD RIGHT OR 0
    DisableReason AS REASON OR -";

#[derive(Args)]
#[command(group = ArgGroup::new("edit").conflicts_with_all([LAYOUT, "constraint", "limit"]))]
pub struct Qusers {
    /// By default, all who have jobs or are disabled
    #[arg(value_name = "USER")]
    users: Vec<String>,
    /// Another way to name a user
    #[arg(long = "user", value_name = "USER")]
    user_flags: Vec<String>,
    /// Refuse these users' submissions, and start none of their jobs; running jobs continue
    #[arg(long, group = "edit")]
    disable: bool,
    /// Undo -disable
    #[arg(long, group = "edit")]
    enable: bool,
    /// The reason, which every user can read
    #[arg(long, requires = "disable", value_name = "TEXT")]
    reason: Option<String>,
    /// Disable or enable them on every connected schedd
    #[arg(long, short, requires = "edit")]
    global: bool,
    #[command(flatten)]
    output: Output,
}

impl Qusers {
    pub async fn run(self, dialect: Dialect) -> Result<()> {
        let client = create_client()?;
        // A schedd knows its users without a domain.
        let arguments = self.users.iter().chain(&self.user_flags);
        let names: Vec<_> = arguments.map(|name| name.rsplit_once('@').map_or(&**name, |(user, _)| user)).collect();
        if !self.disable && !self.enable {
            let mut ads = client.collect_ads(&UsersQuery).await?;
            ads.retain(|ad| names.is_empty() || names.iter().any(|name| has_name(ad, name)));
            return self.output.print_matching(&ads, dialect, || PrintFormat::from_columns(COLUMNS).into_view());
        }
        ensure!(!names.is_empty(), "name the users to disable or enable");
        if !self.global {
            return self.edit_users(&client, &names, "").await;
        }
        let schedds = client.connect_all_schedds().await?;
        ensure!(!schedds.is_empty(), "no schedd is connected to the negotiator");
        for (schedd, client) in schedds {
            self.edit_users(&client, &names, &format!(" on {schedd}")).await?;
        }
        Ok(())
    }

    /// `location` is appended to each confirmation.
    async fn edit_users(&self, client: &Client, names: &[&str], location: &str) -> Result<()> {
        let reason = self.reason.clone().unwrap_or_else(|| format!("disabled by {}", client.get_user_name()));
        let ads = client.collect_ads(&UsersQuery).await?;
        let mut confirmations = String::new();
        for name in names {
            client
                .call(&EditUser { name: (*name).to_owned(), disable_reason: self.disable.then(|| reason.clone()) })
                .await?;
            let ad = ads.iter().find(|ad| has_name(ad, name));
            if ad.is_none() && UnixUser::from_name(name).is_err() {
                print_warnings([format!("{name} had no jobs{location}, and is not a user of this host")]);
            }
            if let Some(count) = ad.and_then(|ad| ad.int("RunningJobs")).filter(|count| self.disable && *count > 0) {
                let jobs = format_job_count(count as usize);
                print_notice(format_args!("{name} still runs {jobs}{location}, until they end or are held or removed"));
            }
            let verb = if self.disable { "Disabled" } else { "Enabled" };
            confirmations += &format!("{verb} {name}{}\n", escape_control_characters(location));
        }
        // A closed pipe must not end `-global` early.
        _ = stdout().write_all(confirmations.as_bytes());
        Ok(())
    }
}

fn has_name(ad: &Ad, name: &str) -> bool {
    ad.value("Name").as_str() == Some(name)
}
