//! The flags of `userprio` that change accounts.

use std::io::{Write, stdout};

use anyhow::{Context as _, Result};
use clap::Args;
use kuntur_classad::Ad;
use kuntur_config::find_closest_name;
use kuntur_model::AccountEdit;
use kuntur_protocol::api::{AccountsQuery, EditAccount, ResetAllUsage};

use crate::commands::create_client;
use crate::output::{print_notice, text};

/// The clap group of the flags.
pub const EDIT: &str = "edit";

#[derive(Args)]
pub struct EditFlags {
    /// Set a priority factor, from 1 to 1e12; lower is better
    #[arg(long, group = EDIT, num_args = 2, value_names = ["USER", "FACTOR"], allow_hyphen_values = true)]
    setfactor: Option<Vec<String>>,
    /// Set a real priority, from 0.5 to 1e12; lower is better
    #[arg(long, group = EDIT, num_args = 2, value_names = ["USER", "PRIORITY"], allow_hyphen_values = true)]
    setprio: Option<Vec<String>>,
    /// Set the number of cores below which a user is served before other users
    #[arg(long, group = EDIT, num_args = 2, value_names = ["USER", "CORES"], allow_hyphen_values = true)]
    setfloor: Option<Vec<String>>,
    /// Set the maximum number of cores that a user may hold, nice_user jobs included, or -1 for no ceiling
    #[arg(long, group = EDIT, num_args = 2, value_names = ["USER", "CORES"], allow_hyphen_values = true)]
    setceiling: Option<Vec<String>>,
    /// Set a user's accumulated usage, in core-seconds; it does not affect their priority
    #[arg(long, group = EDIT, num_args = 2, value_names = ["USER", "SECONDS"], allow_hyphen_values = true)]
    setaccum: Option<Vec<String>>,
    /// Set the Unix time of a user's first usage
    #[arg(long, group = EDIT, num_args = 2, value_names = ["USER", "TIME"], allow_hyphen_values = true)]
    setbegin: Option<Vec<String>>,
    /// Set the Unix time of a user's last usage
    #[arg(long, group = EDIT, num_args = 2, value_names = ["USER", "TIME"], allow_hyphen_values = true)]
    setlast: Option<Vec<String>>,
    /// Reset a user's accumulated usage and real priority
    #[arg(long, group = EDIT, value_name = "USER")]
    resetusage: Option<String>,
    /// Reset every user's accumulated usage and real priority
    #[arg(long, group = EDIT)]
    resetall: bool,
    /// Delete an account, with its usage, factor, floor and ceiling
    #[arg(long, group = EDIT, value_name = "USER")]
    delete: Option<String>,
}

impl EditFlags {
    /// Applies the requested edit. Returns false if there is none.
    pub async fn apply_edit(&self) -> Result<bool> {
        if self.resetall {
            create_client()?.call(&ResetAllUsage).await?;
            writeln!(stdout(), "The accumulated usage was reset for all users")?;
            return Ok(true);
        }
        let Some((user, edit)) = self.parse_edit()? else { return Ok(false) };
        edit_account(user, edit).await?;
        Ok(true)
    }

    fn parse_edit(&self) -> Result<Option<(&String, AccountEdit)>> {
        let settings = [
            (&self.setfactor, AccountEdit::Factor as fn(f64) -> AccountEdit),
            (&self.setprio, AccountEdit::RealPriority),
            (&self.setfloor, AccountEdit::Floor),
            (&self.setceiling, |cores| AccountEdit::Ceiling((cores != -1.0).then_some(cores))),
            (&self.setaccum, AccountEdit::WeightedUsage),
            (&self.setbegin, |time| AccountEdit::FirstUsed(time as i64)),
            (&self.setlast, |time| AccountEdit::LastUsed(time as i64)),
        ];
        for (arguments, setting) in settings {
            if let Some([user, text]) = arguments.as_deref() {
                return Ok(Some((user, setting(parse_number(text)?))));
            }
        }
        let reset = self.resetusage.as_ref().map(|user| (user, AccountEdit::ResetUsage));
        Ok(reset.or(self.delete.as_ref().map(|user| (user, AccountEdit::Delete))))
    }
}

pub fn parse_number(text: &str) -> Result<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).with_context(|| format!("{text:?} is not a number"))
}

async fn edit_account(user: &str, edit: AccountEdit) -> Result<()> {
    let client = create_client()?;
    let suggestion = suggest_account(user, &client.collect_ads(&AccountsQuery::default()).await?);
    client.call(&EditAccount { submitter: user.to_owned(), edit }).await?;
    if let Some(suggestion) = suggestion {
        print_notice(text::escape_control_characters(&format!(
            "warning: {user} had no account; did you mean {suggestion}?"
        )));
    }
    let user = text::escape_control_characters(user);
    let confirmation = match edit {
        AccountEdit::Factor(factor) => format!("The priority factor of {user} was set to {factor} (lower is better)"),
        AccountEdit::RealPriority(real) => format!("The priority of {user} was set to {real} (lower is better)"),
        AccountEdit::ResetUsage => format!("The accumulated usage of {user} was reset"),
        AccountEdit::Floor(cores) => format!("The floor of {user} was set to {cores}"),
        AccountEdit::Ceiling(Some(cores)) => format!("The ceiling of {user} was set to {cores}"),
        AccountEdit::Ceiling(None) => format!("The ceiling of {user} was removed"),
        AccountEdit::WeightedUsage(seconds) | AccountEdit::UnweightedUsage(seconds) => {
            format!("The accumulated usage of {user} was set to {seconds}")
        }
        AccountEdit::FirstUsed(time) => format!("The first usage time of {user} was set to {time}"),
        AccountEdit::LastUsed(time) => format!("The last usage time of {user} was set to {time}"),
        AccountEdit::Delete => format!("The account of {user} was deleted"),
    };
    Ok(writeln!(stdout(), "{confirmation}")?)
}

/// If `user` has no account, returns that user's account in a group, or an account with a similar name.
fn suggest_account(user: &str, accounts: &[Ad]) -> Option<String> {
    let strip_domain = |name: &str| name.split('@').next().unwrap_or_default().to_owned();
    let user = strip_domain(user);
    let names: Vec<_> = accounts.iter().filter_map(|account| Some(strip_domain(&account.string("Name")?))).collect();
    // Group names are case-insensitive.
    let is_same_account =
        |name: &String| name.eq_ignore_ascii_case(&user) && name.rsplit('.').next() == user.rsplit('.').next();
    let in_group = names.iter().find(|name| name.ends_with(&format!(".{user}"))).cloned();
    in_group.or_else(|| find_closest_name(&user, &names)).filter(|_| !names.iter().any(is_same_account))
}
