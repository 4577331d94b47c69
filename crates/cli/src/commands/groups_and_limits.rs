//! The tables of accounting groups and concurrency limits, shared by `status` and `userprio`.

use std::io::{Write, stdout};

use anyhow::Result;
use clap::Args;
use kuntur_classad::Ad;
use kuntur_client::Client;
use kuntur_protocol::api::{ConcurrencyLimitsQuery, GroupsQuery};

use crate::condor_args::Dialect;
use crate::output::{Output, RowView, View, text};

/// The clap group of the flags that replace a command's default ad type with another.
pub const ALTERNATE_LISTING: &str = "caps";

#[derive(Args)]
pub struct GroupAndLimitFlags {
    /// The accounting groups, with their quotas, current usage and fair shares
    #[arg(long, visible_alias = "quotas", group = ALTERNATE_LISTING)]
    groups: bool,
    /// The concurrency limits, and how much of each is in use
    #[arg(long, group = ALTERNATE_LISTING)]
    limits: bool,
}

impl GroupAndLimitFlags {
    pub fn is_requested(&self) -> bool {
        self.groups || self.limits
    }

    pub async fn print_listing(&self, client: &Client, output: &Output, dialect: Dialect) -> Result<()> {
        let (ads, table): (_, fn() -> _) = if self.groups {
            (client.collect_ads(&GroupsQuery).await?, create_group_table)
        } else {
            (client.collect_ads(&ConcurrencyLimitsQuery).await?, create_limit_table)
        };
        output.print_matching(&ads, dialect, table)
    }
}

/// Prints the group table and the limit table, each if it has rows. Prints nothing for output that a script may parse.
pub async fn print_summary(client: &Client, output: &Output, dialect: Dialect) -> Result<()> {
    if dialect == Dialect::Condor || !output.is_unfiltered_table() {
        return Ok(());
    }
    let groups = client.collect_ads(&GroupsQuery).await?;
    let limits = client.collect_ads(&ConcurrencyLimitsQuery).await?;
    for (ads, table) in [(groups, create_group_table as fn() -> _), (limits, create_limit_table)] {
        if !ads.is_empty() {
            writeln!(stdout())?;
            output.print_matching(&ads, dialect, table)?;
        }
    }
    Ok(())
}

pub const SHARE_HEADINGS: [&str; 4] = ["NOW_CORES", "NOW_%", "DUE_CORES", "DUE_%"];

/// Formats the current usage and the fair share of a user or group, for the columns in [`SHARE_HEADINGS`].
pub fn format_share_cells(account: &Ad) -> [String; 4] {
    let [used_weight, fair_share, pool_weight] =
        ["WeightedResourcesUsed", "DueShare", "PoolWeight"].map(|name| account.number(name).unwrap_or(0.0));
    let to_percent = |weight: f64| if pool_weight > 0.0 { 100.0 * weight / pool_weight } else { 0.0 };
    [used_weight, to_percent(used_weight), fair_share, to_percent(fair_share)].map(|value| format!("{value:.1}"))
}

fn create_group_table() -> Box<dyn View> {
    let numeric_columns = ["QUOTA", "SURPLUS"].into_iter().chain(SHARE_HEADINGS).chain(["IDLE_JOBS"]);
    RowView::boxed(["GROUP"], numeric_columns, |group| {
        let surplus = if group.holds("AcceptsSurplus") { "yes" } else { "no" };
        let quota_cells = [format!("{:.1}", group.number("EffectiveQuota").unwrap_or(0.0)), surplus.to_owned()];
        prepend_name(
            group,
            quota_cells
                .into_iter()
                .chain(format_share_cells(group))
                .chain([text::format_number(group.number("IdleJobs"))]),
        )
    })
}

fn create_limit_table() -> Box<dyn View> {
    RowView::boxed(["CONCURRENCY_LIMIT"], ["IN_USE", "MOST"], |limit| {
        prepend_name(limit, ["InUse", "Limit"].map(|name| text::format_number(limit.number(name))))
    })
}

fn prepend_name(ad: &Ad, numeric_columns: impl IntoIterator<Item = String>) -> Vec<String> {
    [ad.string("Name").unwrap_or_default()].into_iter().chain(numeric_columns).collect()
}
