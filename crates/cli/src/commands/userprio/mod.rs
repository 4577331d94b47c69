//! `userprio`.

mod edits;

use std::io::Write;

use anyhow::{Context as _, Result};
use clap::{ArgGroup, Args};
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use kuntur_classad::Ad;
use kuntur_client::Client;
use kuntur_protocol::api::{AccountsQuery, GroupsQuery};

pub use self::edits::parse_number;
use self::edits::{EDIT, EditFlags};
use super::create_client;
use super::groups_and_limits::{self, ALTERNATE_LISTING, GroupAndLimitFlags};
use crate::condor_args::Dialect;
use crate::output::Align::{Left, Right};
use crate::output::{LAYOUT, Output, PrintFormat, Table, View, text};

const PRIORITY_COLUMNS: &str = "
    Priority AS PRIORITY RIGHT PRINTF %.2f OR -
    RealPriority AS REAL_PRIORITY RIGHT PRINTF %.2f OR -
    PriorityFactor AS FACTOR RIGHT PRINTF %.2f OR -";
const USAGE_COLUMNS: &str = r#"
    WeightedResourcesUsed AS NOW_CORES RIGHT PRINTF %.1f
    WeightedAccumulatedUsage / 3600 AS TOTAL_HOURS RIGHT PRINTF %.2f
    BeginUsageTime >= 0 ? formatTime(BeginUsageTime, "%Y-%m-%d %H:%M") : undefined AS FIRST_USED OR -
    LastUsageTime >= 0 ? formatTime(LastUsageTime, "%Y-%m-%d %H:%M") : undefined AS LAST_USED OR -"#;

/// The clap group of the flags that apply only to a listing of accounts.
const LISTING: &str = "listing";

#[derive(Args)]
#[command(group = ArgGroup::new(EDIT).conflicts_with_all([LAYOUT, ALTERNATE_LISTING, LISTING, "constraint", "limit"]))]
#[command(group = ArgGroup::new(LISTING).multiple(true).conflicts_with(ALTERNATE_LISTING))]
pub struct Userprio {
    /// Only these users' accounts, in any group and however long unused
    #[arg(group = LISTING, value_name = "USER")]
    users: Vec<String>,
    /// More columns: floor, ceiling, real priority, waiting jobs and last use
    #[arg(long, group = LISTING)]
    all: bool,
    /// The usual columns, which is the default
    #[arg(long, group = LISTING)]
    most: bool,
    /// The columns of priority
    #[arg(long, group = LISTING)]
    priority: bool,
    /// The columns of usage
    #[arg(long, group = LISTING)]
    usage: bool,
    /// Also users who have had no jobs for a day
    #[arg(long, group = LISTING)]
    allusers: bool,
    /// The users who have had jobs since this date
    #[arg(long, group = LISTING, num_args = 3, value_names = ["MONTH", "DAY", "YEAR"])]
    activefrom: Option<Vec<i16>>,
    /// No rows for groups, which is the default
    #[arg(long, group = LISTING, conflicts_with_all = ["grouprollup", "grouporder"])]
    flat: bool,
    /// A row for each group, with the sums of its subtree, and then its users
    #[arg(long, group = LISTING, visible_alias = "hierarchical")]
    grouprollup: bool,
    /// The rows of all groups first
    #[arg(long, group = LISTING)]
    grouporder: bool,
    #[command(flatten)]
    edits: EditFlags,
    #[command(flatten)]
    caps: GroupAndLimitFlags,
    #[command(flatten)]
    output: Output,
}

impl Userprio {
    pub async fn run(self, dialect: Dialect) -> Result<()> {
        if self.edits.apply_edit().await? {
            Ok(())
        } else if self.caps.is_requested() {
            self.caps.print_listing(&create_client()?, &self.output, dialect).await
        } else {
            self.print_accounts(&create_client()?, dialect).await
        }
    }

    async fn print_accounts(self, client: &Client, dialect: Dialect) -> Result<()> {
        let mut accounts = client.collect_ads(&AccountsQuery { active_since: self.get_active_since()? }).await?;
        accounts.retain(|account| self.users.is_empty() || self.users.iter().any(|user| is_account_of(account, user)));
        if self.grouprollup || self.grouporder {
            accounts.splice(..0, client.collect_ads(&GroupsQuery).await?);
        }
        if self.grouprollup && !self.grouporder {
            accounts.sort_by_cached_key(get_group_sort_key);
        }
        self.output.print_matching(&accounts, dialect, || self.create_table(&accounts, dialect))?;
        if self.users.is_empty() {
            groups_and_limits::print_summary(client, &self.output, dialect).await
        } else {
            Ok(())
        }
    }

    fn get_active_since(&self) -> Result<Option<i64>> {
        let Some(&[month, day, year]) = self.activefrom.as_deref() else {
            return Ok((!self.allusers && self.users.is_empty()).then(|| Timestamp::now().as_second() - 24 * 3600));
        };
        let to_timestamp = || {
            let date = Date::new(year, month.try_into().ok()?, day.try_into().ok()?).ok()?;
            TimeZone::system().to_timestamp(date.into()).ok()
        };
        let time = to_timestamp().with_context(|| format!("{month} {day} {year} is not a month, a day and a year"))?;
        Ok(Some(time.as_second()))
    }

    fn create_table(&self, accounts: &[Ad], dialect: Dialect) -> Box<dyn View> {
        if (self.priority || self.usage) && !self.all && !self.most {
            let priority_columns = if self.priority { PRIORITY_COLUMNS } else { "" };
            let usage_columns = if self.usage { USAGE_COLUMNS } else { "" };
            return PrintFormat::from_columns(&format!("Name AS USER{priority_columns}{usage_columns}")).into_view();
        }
        let has_bounds =
            dialect == Dialect::Kuntur && accounts.iter().any(|account| get_bounds(account) != [None, None]);
        let has_limits = dialect == Dialect::Kuntur && accounts.iter().any(|account| account.contains(LIMITED_BY));
        Box::new(AccountView::new(has_bounds, has_limits, self.all))
    }
}

/// Returns true if `user` is the name of `account`, with or without its group and its domain.
fn is_account_of(account: &Ad, user: &str) -> bool {
    let name = account.string("Name").unwrap_or_default();
    let name = if user.contains('@') { &name } else { name.split('@').next().unwrap_or_default() };
    name.strip_suffix(user).is_some_and(|group| group.is_empty() || group.ends_with('.'))
}

/// Orders groups depth first, each with its own accounts, and accounts without a group last.
fn get_group_sort_key(ad: &Ad) -> (bool, Vec<String>) {
    let group = ad.string(if ad.holds("IsAccountingGroup") { "Name" } else { "AccountingGroup" });
    (group.is_none(), group.unwrap_or_default().split('.').map(str::to_ascii_lowercase).collect())
}

const LEGEND: &str = "PRIORITY is user priority, past usage times FACTOR: lower is better.
DUE is the user's fair share of the pool, and NOW the share that their jobs hold.";
const LIMITED_BY_LEGEND: &str =
    "LIMITED_BY is why a user holds less than DUE: too few matching machines, placement rules, or Machine Rank.";
const LIMITED_BY: &str = "ShareLimitedBy";

/// Returns the floor and ceiling of `account`.
fn get_bounds(account: &Ad) -> [Option<f64>; 2] {
    [account.number("Floor").filter(|floor| *floor > 0.0), account.number("Ceiling")]
}

struct AccountView {
    table: Table,
    shows_bounds: bool,
    shows_limits: bool,
    shows_extra: bool,
}

impl AccountView {
    fn new(has_bounds: bool, shows_limits: bool, all: bool) -> AccountView {
        let bounds = ["FLOOR", "CEILING"].into_iter().filter(|_| has_bounds || all);
        let extra = ["REAL_PRIORITY", "IDLE_JOBS", "LAST_USED"].into_iter().filter(|_| all);
        let numeric_columns =
            ["PRIORITY", "FACTOR", "TOTAL_HOURS"].into_iter().chain(groups_and_limits::SHARE_HEADINGS);
        let numeric_columns = numeric_columns.chain(bounds).chain(extra).map(|title| (title, Right));
        let columns =
            [("USER", Left)].into_iter().chain(numeric_columns).chain(shows_limits.then_some(("LIMITED_BY", Left)));
        AccountView { table: Table::new(columns), shows_bounds: has_bounds || all, shows_limits, shows_extra: all }
    }
}

impl View for AccountView {
    fn add(&mut self, account: &Ad) -> Result<()> {
        let get_number = |name: &str| account.number(name).unwrap_or(0.0);
        let format_number = |name: &str| account.number(name).map_or("-".into(), |number| format!("{number:.2}"));
        let priority_cells = [
            account.string("Name").unwrap_or_default(),
            format_number("Priority"),
            format_number("PriorityFactor"),
            format!("{:.2}", get_number("WeightedAccumulatedUsage") / 3600.0),
        ];
        let bounds = get_bounds(account).map(text::format_number).into_iter().filter(|_| self.shows_bounds);
        let extra = [
            format_number("RealPriority"),
            format!("{:.0}", get_number("IdleJobs")),
            account.int("LastUsageTime").map_or("never".into(), |time| text::format_date(Some(time)).to_string()),
        ];
        let extra = extra.into_iter().filter(|_| self.shows_extra);
        let limit = self.shows_limits.then(|| account.string(LIMITED_BY).unwrap_or_else(|| "-".into()));
        Ok(self.table.add_cells(
            priority_cells
                .into_iter()
                .chain(groups_and_limits::format_share_cells(account))
                .chain(bounds)
                .chain(extra)
                .chain(limit),
        )?)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let mut out = self.table.finish()?;
        writeln!(out, "\n{LEGEND}")?;
        if self.shows_limits {
            writeln!(out, "{LIMITED_BY_LEGEND}")?;
        }
        Ok(out.flush()?)
    }
}
