//! `status`.

mod hardware;
mod machines;
mod queues;
mod slots;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use kuntur_classad::{BinaryOp, Expr, Reads};
use kuntur_client::Client;
use kuntur_protocol::api::{AccountsQuery, GroupsQuery, NegotiatorQuery, SlotsQuery};
use kuntur_protocol::credentials::Role;

use self::slots::SlotListView;
use super::create_client;
use super::groups_and_limits::{self, ALTERNATE_LISTING, GroupAndLimitFlags};
use crate::ad_files;
use crate::condor_args::Dialect;
use crate::output::{LAYOUT, Output, PrintFormat, SortKey, View, ViewWithSummary, print_notice, text};
use crate::selection::parse_expression;

/// The flags that apply only to slots.
const SLOT_FLAGS: [&str; 9] = ["available", "run", "compact", "gpus", "absent", "state", "server", "ads", "total"];

#[derive(Args)]
pub struct Status {
    /// Machines or slots; by default, all
    #[arg(conflicts_with = ALTERNATE_LISTING)]
    names: Vec<String>,
    /// Only slots that can accept a job
    #[arg(long, conflicts_with_all = ["run", ALTERNATE_LISTING])]
    available: bool,
    /// Only slots that are claimed, with their users
    #[arg(long, short, alias = "claimed", conflicts_with = ALTERNATE_LISTING)]
    run: bool,
    /// A row for each partitionable or static slot, with its total and free resources
    #[arg(long, conflicts_with_all = ["run", ALTERNATE_LISTING])]
    compact: bool,
    /// Only slots with GPUs, with the GPUs' properties
    #[arg(long, conflicts_with = ALTERNATE_LISTING)]
    gpus: bool,
    /// Only slots whose machines have disconnected
    #[arg(long, conflicts_with = ALTERNATE_LISTING)]
    absent: bool,
    /// Each slot's state and activity, and how long it has had them
    #[arg(long, conflicts_with_all = ["compact", "gpus", ALTERNATE_LISTING])]
    state: bool,
    /// Each slot's platform, memory and disk
    #[arg(long, conflicts_with_all = ["compact", "gpus", "state", ALTERNATE_LISTING])]
    server: bool,
    /// An ad for each machine, with its version and its total resources
    #[arg(long, conflicts_with_all = SLOT_FLAGS, conflicts_with = ALTERNATE_LISTING)]
    startd: bool,
    /// Read the slots from what `status -long` or `-json` printed; needs no pool
    #[arg(long, value_name = "FILE", conflicts_with_all = ["names", ALTERNATE_LISTING])]
    ads: Option<PathBuf>,
    /// Order by this expression, lowest first, before -limit applies; may be repeated
    #[arg(long, value_name = "EXPR")]
    sort: Vec<String>,
    /// Only the totals
    #[arg(long, alias = "totals", conflicts_with_all = [LAYOUT, ALTERNATE_LISTING])]
    total: bool,
    /// The submitters that have jobs in the queue, with job counts
    #[arg(long, group = ALTERNATE_LISTING)]
    submitters: bool,
    /// The schedds, with job counts
    #[arg(long, group = ALTERNATE_LISTING)]
    schedd: bool,
    /// The negotiator, with its last cycle
    #[arg(long, group = ALTERNATE_LISTING)]
    negotiator: bool,
    /// The ads of this type
    #[arg(long, group = ALTERNATE_LISTING, value_name = "TYPE", ignore_case = true, conflicts_with_all = SLOT_FLAGS)]
    subsystem: Option<Subsystem>,
    #[command(flatten)]
    caps: GroupAndLimitFlags,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, ValueEnum)]
enum Subsystem {
    Accounting,
    Negotiator,
    Schedd,
    Startd,
    Submitters,
}

const NEGOTIATOR_COLUMNS: &str = "Name
    LastNegotiationCycleEnd0 AS LastCycleEnd RIGHT PRINTAS DATE
    LastNegotiationCycleDuration0 AS (Sec) RIGHT PRINTF %.3f
    LastNegotiationCycleTotalSlots0 AS Slots RIGHT
    LastNegotiationCycleActiveSubmitterCount0 AS Submitrs RIGHT
    LastNegotiationCycleNumSchedulers0 AS Schedds RIGHT
    LastNegotiationCycleNumIdleJobs0 AS Jobs RIGHT
    LastNegotiationCycleMatches0 AS Matches RIGHT";
const ACCOUNTING_COLUMNS: &str = "Name
    Priority RIGHT PRINTF %.2f OR -
    PriorityFactor AS Factor RIGHT PRINTF %.2f OR -
    WeightedResourcesUsed AS InUse RIGHT PRINTF %.1f
    WeightedAccumulatedUsage / 3600 AS TotalHours RIGHT PRINTF %.2f";

impl Status {
    pub async fn run(mut self, dialect: Dialect) -> Result<()> {
        // In HTCondor, `-sort no` keeps the order of the collector.
        for text in self.sort.iter().filter(|text| *text != "no") {
            self.output.sort_keys.push(SortKey { expr: parse_expression(text)?, is_descending: false });
        }
        let output = &self.output;
        if let Some(path) = &self.ads {
            let slots = ad_files::read_newest_first(path)?;
            return output.print_filtered(&slots, self.build_constraint()?, self.create_view(dialect)?);
        }
        let client = create_client()?;
        if let Some(subsystem) = self.get_subsystem() {
            self.print_subsystem(client, subsystem, dialect).await
        } else if self.caps.is_requested() {
            self.caps.print_listing(&client, output, dialect).await
        } else if let Some((client, machine)) = client.as_machine(Role::User) {
            print_notice(format_args!(
                "Only {machine} is shown; the rest of the pool needs a line from `kuntur invite user NAME`."
            ));
            self.print_slots(&client, dialect, &format!("{machine} advertises no slot")).await
        } else {
            self.print_slots(&client, dialect, "there is no machine or slot").await?;
            if self.names.is_empty() {
                groups_and_limits::print_summary(&client, output, dialect).await
            } else {
                Ok(())
            }
        }
    }

    fn get_subsystem(&self) -> Option<Subsystem> {
        let flags = [
            (self.negotiator, Subsystem::Negotiator),
            (self.schedd, Subsystem::Schedd),
            (self.startd, Subsystem::Startd),
            (self.submitters, Subsystem::Submitters),
        ];
        self.subsystem.or(flags.into_iter().find_map(|(is_set, subsystem)| is_set.then_some(subsystem)))
    }

    async fn print_subsystem(&self, client: Client, subsystem: Subsystem, dialect: Dialect) -> Result<()> {
        let (ads, create_table): (_, fn() -> _) = match subsystem {
            Subsystem::Accounting => (
                [client.collect_ads(&GroupsQuery).await?, client.collect_ads(&AccountsQuery::default()).await?]
                    .concat(),
                || PrintFormat::from_columns(ACCOUNTING_COLUMNS).into_view(),
            ),
            Subsystem::Negotiator => (client.collect_ads(&NegotiatorQuery).await?, || {
                PrintFormat::from_columns(NEGOTIATOR_COLUMNS).into_view()
            }),
            Subsystem::Schedd => (queues::build_schedd_ads(&client).await?, queues::create_schedd_table),
            Subsystem::Startd => {
                let client = client.as_machine(Role::User).map_or(client, |(machine_client, _)| machine_client);
                let ads = machines::build_startd_ads(&client, &self.names).await?;
                (ads, || PrintFormat::from_columns(machines::COLUMNS).into_view())
            }
            Subsystem::Submitters => (queues::build_submitter_ads(&client).await?, queues::create_submitter_table),
        };
        self.output.print_matching(&ads, dialect, create_table)
    }

    async fn print_slots(&self, client: &Client, dialect: Dialect, not_found_prefix: &str) -> Result<()> {
        for name in &self.names {
            let found = client
                .collect_ads(&SlotsQuery { names: vec![name.clone()], limit: Some(1), ..SlotsQuery::default() })
                .await?;
            ensure!(!found.is_empty(), "{not_found_prefix} named {}", text::escape_control_characters(name));
        }
        let constraint = self.build_constraint()?;
        let attributes = Some(self.output.get_projection(self.get_projection())?);
        let slots =
            SlotsQuery { names: self.names.clone(), constraint, limit: self.output.get_read_limit(), attributes };
        self.output.print_queries(&[client], &slots, self.create_view(dialect)?).await
    }

    fn build_constraint(&self) -> Result<Option<Expr>> {
        let clauses = [
            (self.available, r#"State == "Unclaimed" && Cpus > 0"#),
            (self.run, r#"State == "Claimed""#),
            (self.compact && !self.total, "DynamicSlot =!= true"),
            (self.gpus, "TotalSlotGPUs > 0"),
            (self.absent, "Absent =?= true"),
        ];
        let is_set = clauses.into_iter().filter(|(is_set, _)| *is_set).map(|(_, clause)| parse_expression(clause));
        self.output.build_constraint(Expr::chain(BinaryOp::And, is_set.collect::<Result<Vec<_>>>()?))
    }

    fn get_projection(&self) -> Reads {
        let extra_attributes = if self.compact || self.gpus { hardware::PROJECTION } else { "" };
        let mut projection = slots::PROJECTION.split_whitespace().chain(extra_attributes.split_whitespace()).collect();
        if let Some(print_format) = self.get_print_format() {
            print_format.extend_projection(&mut projection);
        }
        projection
    }

    fn get_print_format(&self) -> Option<PrintFormat> {
        let columns = self.state.then_some(slots::STATE_COLUMNS).or(self.server.then_some(slots::SERVER_COLUMNS));
        columns.filter(|_| !self.total).map(PrintFormat::from_columns)
    }

    fn create_view(&self, dialect: Dialect) -> Result<Box<dyn View>> {
        let view = self.output.create_view(dialect, || self.create_table(dialect))?;
        Ok(self.output.add_summary(view, || Box::new(SlotListView::for_summary(dialect))))
    }

    fn create_table(&self, dialect: Dialect) -> Box<dyn View> {
        if let Some(print_format) = self.get_print_format() {
            return Box::new(ViewWithSummary([print_format.into_view(), Box::new(SlotListView::for_summary(dialect))]));
        }
        match self {
            Status { total: false, gpus: true, compact: true, .. } => hardware::create_gpu_machine_view(),
            Status { total: false, gpus: true, .. } => hardware::create_gpu_slot_view(),
            Status { total: false, compact: true, .. } => hardware::create_machine_view(),
            _ => Box::new(SlotListView::new(self, dialect)),
        }
    }
}
