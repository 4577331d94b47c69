//! `rebalance`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Result;
use clap::Args;
use kuntur_analysis::{RebalancePlan, plan_rebalance};

use super::create_client;
use crate::output::{buffered_stdout, print_warnings, text};

#[derive(Args)]
pub struct Rebalance {
    /// Show which jobs would be moved and why, and evict nothing
    #[arg(long)]
    dry_run: bool,
    /// Print one JSON object, which also lists each skipped move
    #[arg(long)]
    json: bool,
}

impl Rebalance {
    pub async fn run(self) -> Result<()> {
        let client = create_client()?;
        let (mut plan, warnings) = plan_rebalance(&client).await?;
        print_warnings(warnings);
        let apply_result = if self.dry_run { Ok(()) } else { plan.execute(&client).await };
        let mut out = buffered_stdout();
        let write_result = if self.json {
            serde_json::to_writer(&mut out, &plan).map_err(io::Error::from).and_then(|()| writeln!(out))
        } else {
            write_text(&mut out, &plan, self.dry_run)
        };
        apply_result.and(write_result.and_then(|()| out.flush()).map_err(Into::into))
    }
}

pub fn write_text(
    out: &mut impl Write,
    RebalancePlan { moves, skipped }: &RebalancePlan,
    is_dry_run: bool,
) -> io::Result<()> {
    for planned in moves {
        writeln!(out, "{planned}")?;
    }
    writeln!(out, "{} job(s) {}.", moves.len(), if is_dry_run { "would be moved" } else { "are being moved" })?;
    let mut skip_counts = BTreeMap::<_, u64>::new();
    for skipped_move in skipped {
        let strategy = skipped_move.candidate.strategy.to_string();
        *skip_counts.entry((strategy, &skipped_move.skip_reason)).or_default() += 1;
    }
    for ((strategy, reason), count) in skip_counts {
        let reason = text::escape_control_characters(reason);
        writeln!(out, "{count} job(s) stay despite the {strategy} strategy; for each, {reason}.")?;
    }
    Ok(())
}
