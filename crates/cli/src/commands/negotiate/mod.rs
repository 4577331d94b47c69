//! `negotiate`.

mod comparison;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use kuntur_analysis::{NegotiationResult, RebalancePlan, Snapshot};
use kuntur_config::Config;
use kuntur_matchmaker::Match;
use kuntur_model::Clock;
use serde::{Serialize, Serializer};

use crate::output::{buffered_stdout, print_notice};

#[derive(Args)]
pub struct Negotiate {
    /// A directory with slots.ads and jobs.ads, and optionally users.ads and pool.conf
    #[arg(value_name = "DIR")]
    snapshot: PathBuf,
    /// Compare the snapshot's policy with the one in this file, which replaces all of its pool.conf
    #[arg(long = "against", value_name = "FILE")]
    other_policy: Option<PathBuf>,
    /// Compare it with a policy that has this additional line, such as 'GROUP_QUOTA_physics = 8'; may be repeated
    #[arg(long = "with", value_name = "LINE")]
    extra_lines: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// The Unix time that expressions see; by default, when the snapshot was taken, or else now
    #[arg(long, value_name = "SECONDS")]
    time: Option<i64>,
    /// The seed for random()
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

impl Negotiate {
    pub fn run(self) -> Result<()> {
        let snapshot = Snapshot::read(&self.snapshot)?;
        let other_config = self.load_other_policy(&snapshot)?;
        let now = self.time.or(snapshot.get_time()).unwrap_or_else(Clock::unix);
        let warnings: BTreeSet<_> = other_config.iter().chain([&snapshot.config]).flat_map(Config::warnings).collect();
        for warning in warnings {
            print_notice(format_args!("warning: {warning}"));
        }
        match other_config {
            Some(other_config) => self.print_comparison(snapshot, &other_config, now),
            None => self.print_plan(snapshot, now),
        }
    }

    fn load_other_policy(&self, snapshot: &Snapshot) -> Result<Option<Config>> {
        let file = self.other_policy.as_deref().map(Config::read).transpose()?;
        if self.extra_lines.is_empty() {
            return Ok(file);
        }
        Ok(Some(
            file.as_ref().unwrap_or(&snapshot.config).reload_with_amendment(&self.extra_lines.join("\n"), "--with")?,
        ))
    }

    fn print_comparison(&self, snapshot: Snapshot, other_config: &Config, now: i64) -> Result<()> {
        let comparison = snapshot.compare(other_config, now, self.seed)?;
        if !self.json {
            return comparison::write_text(&comparison);
        }
        Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(&comparison)?)?)
    }

    fn print_plan(&self, snapshot: Snapshot, now: i64) -> Result<()> {
        let mut outcome = snapshot.negotiate(now, self.seed)?;
        let rebalancing = RebalancePlan::compute(&mut outcome, now, self.seed);
        let mut out = buffered_stdout();
        if self.json { write_json(&mut out, &outcome, rebalancing.as_ref()) } else { write_text(&mut out, &outcome) }?;
        if let Some(moves) = rebalancing.as_ref().filter(|_| !self.json) {
            super::rebalance::write_text(&mut out, moves, true)?;
        }
        out.flush()?;
        // The process is about to exit, and freeing a large pool ad by ad takes longer than the cycle did.
        std::mem::forget(outcome);
        Ok(())
    }
}

fn write_text(
    out: &mut impl Write,
    NegotiationResult { matches, pending, cycle_duration, .. }: &NegotiationResult,
) -> Result<()> {
    for Match { job, submitter, slot, victims, member, .. } in matches {
        if let Some(member) = member {
            write!(out, "Node {} of ", member.index)?;
        }
        write!(out, "{job} of {} runs on {}", submitter.escape_debug(), slot.escape_debug())?;
        for victim in victims {
            write!(out, ", in place of a job of {} ({})", victim.submitter.escape_debug(), victim.reason.name())?;
        }
        writeln!(out)?;
    }
    let mut reasons = BTreeMap::<String, u64>::new();
    for update in pending {
        if let Some(reason) = &update.pending_reason {
            *reasons.entry(reason.to_string()).or_default() += update.unmatched_count;
        }
    }
    writeln!(out, "{} job(s) matched in {:.1} ms.", matches.len(), cycle_duration.as_secs_f64() * 1e3)?;
    for (reason, count) in reasons {
        writeln!(out, "{count} job(s) wait; for each, {}.", reason.escape_debug())?;
    }
    Ok(())
}

#[derive(Serialize)]
struct PlanJson<'a> {
    #[serde(serialize_with = "serialize_matches")]
    matches: &'a [Match],
    waiting: Vec<UnmatchedJobsJson>,
    cycle_seconds: f64,
    #[serde(flatten)]
    rebalancing: Option<&'a RebalancePlan>,
}

#[derive(Serialize)]
struct MatchJson<'a> {
    job: String,
    slot: &'a str,
    submitter: &'a str,
    /// A gang has a match for each of its members.
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<u32>,
    /// The first victim's submitter.
    preempts: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    victims: Vec<VictimJson<'a>>,
}

#[derive(Serialize)]
struct VictimJson<'a> {
    slot: &'a str,
    submitter: &'a str,
    #[serde(rename = "ground")]
    reason: &'static str,
}

/// The unmatched jobs of one request, which is a sequence of equivalent jobs.
#[derive(Serialize)]
struct UnmatchedJobsJson {
    last_job: String,
    count: u64,
    reason: Option<String>,
}

fn serialize_matches<S: Serializer>(matches: &[Match], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(matches.iter().map(|planned| {
        MatchJson {
            job: planned.job.to_string(),
            slot: &planned.slot,
            submitter: &planned.submitter,
            node: planned.member.map(|member| member.index),
            preempts: planned.victims.first().map(|victim| &*victim.submitter),
            victims: (planned.victims.iter())
                .map(|victim| VictimJson {
                    slot: &victim.slot,
                    submitter: &victim.submitter,
                    reason: victim.reason.name(),
                })
                .collect(),
        }
    }))
}

fn write_json(out: &mut impl Write, outcome: &NegotiationResult, rebalancing: Option<&RebalancePlan>) -> Result<()> {
    let waiting = outcome.pending.iter().map(|update| UnmatchedJobsJson {
        last_job: update.last_job.to_string(),
        count: update.unmatched_count,
        reason: update.pending_reason.as_ref().map(ToString::to_string),
    });
    let plan = PlanJson {
        matches: &outcome.matches,
        waiting: waiting.collect(),
        cycle_seconds: outcome.cycle_duration.as_secs_f64(),
        rebalancing,
    };
    serde_json::to_writer(&mut *out, &plan).map_err(std::io::Error::from)?;
    Ok(writeln!(out)?)
}
