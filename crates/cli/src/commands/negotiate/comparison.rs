//! The text output of `negotiate` for a comparison of two policies.

use std::collections::HashSet;
use std::io::Write;

use anyhow::Result;
use kuntur_analysis::{BeforeAfter, Comparison, Eviction, SubmitterComparison};

use crate::output::Align::{Left, Right};
use crate::output::text::{escape_control_characters, format_number};
use crate::output::{Table, buffered_stdout};

/// `--json` lists all evictions.
const MAX_LISTED_EVICTIONS: usize = 20;
const LEGEND: &str =
    "Each cell is: the snapshot's policy -> the other. CORES is what a submitter holds after one cycle.
DUE_CORES is the fair share that usage converges to, counting only jobs that can run. Unlisted submitters are unaffected.";
const NOT_COMPARED_NOTE: &str =
    "A snapshot is one cycle, and its ads already have each machine's START, RANK and size.";

pub fn write_text(comparison: &Comparison) -> Result<()> {
    let Comparison { changed_knobs, unobservable_knobs, submitters, evictions, relocated_count } = comparison;
    let mut out = buffered_stdout();
    if changed_knobs.is_empty() {
        writeln!(out, "The policies agree on every knob that a snapshot can show.")?;
    } else {
        writeln!(out, "Compared: {}", changed_knobs.join(", "))?;
    }
    if !unobservable_knobs.is_empty() {
        writeln!(out, "Not compared: {}\n{NOT_COMPARED_NOTE}", unobservable_knobs.join(", "))?;
    }
    writeln!(out)?;
    out.flush()?;

    let affected: Vec<_> =
        submitters.iter().filter(|submitter| submitter.allocations.before != submitter.allocations.after).collect();
    if affected.is_empty() {
        writeln!(out, "No submitter gains or loses.")?;
    } else {
        write_table(&affected)?;
        writeln!(out, "\n{LEGEND}\n")?;
    }
    if *relocated_count > 0 {
        writeln!(out, "{relocated_count} job(s) start either way, but in another slot.")?;
    }
    let BeforeAfter { before, after } = evictions;
    write_evictions(&mut out, "the other policy", after, before)?;
    write_evictions(&mut out, "the snapshot's policy", before, after)?;
    Ok(out.flush()?)
}

fn write_table(submitters: &[&SubmitterComparison]) -> Result<()> {
    let numeric_columns = ["GAIN", "CORES", "DUE_CORES", "STARTED", "EVICTED"].map(|title| (title, Right));
    let mut table = Table::new([("SUBMITTER", Left)].into_iter().chain(numeric_columns));
    for submitter @ SubmitterComparison { name, allocations: BeforeAfter { before, after } } in
        submitters.iter().copied()
    {
        let [before, after] = [before, after].map(|allocation| {
            [allocation.weight, allocation.fair_share, allocation.started as f64, allocation.evicted as f64]
        });
        let format_change =
            |(before, after)| format!("  {} -> {}", format_number(Some(before)), format_number(Some(after)));
        let gain = format!(
            "{}{}",
            if submitter.get_weight_gain() > 0.0 { "+" } else { "" },
            format_number(Some(submitter.get_weight_gain()))
        );
        table.add_cells([name.clone(), gain].into_iter().chain(before.into_iter().zip(after).map(format_change)))?;
    }
    Ok(table.finish()?.flush()?)
}

fn write_evictions(
    out: &mut impl Write,
    policy: &str,
    evictions: &[Eviction],
    other_evictions: &[Eviction],
) -> Result<()> {
    let common_slots: HashSet<_> = other_evictions.iter().map(|eviction| &eviction.slot).collect();
    let exclusive_evictions: Vec<_> =
        evictions.iter().filter(|eviction| !common_slots.contains(&eviction.slot)).collect();
    if !exclusive_evictions.is_empty() {
        writeln!(out, "{} job(s) are evicted only under {policy}:", exclusive_evictions.len())?;
    }
    for Eviction { slot, submitter, job, preempting_job, preempting_submitter, reason } in
        exclusive_evictions.iter().take(MAX_LISTED_EVICTIONS)
    {
        let job = job.as_deref().unwrap_or("a job");
        let line = format!("{job} of {submitter} on {slot}, for {preempting_job} of {preempting_submitter} ({reason})");
        writeln!(out, "  {}", escape_control_characters(&line))?;
    }
    if exclusive_evictions.len() > MAX_LISTED_EVICTIONS {
        writeln!(out, "  and {} more, which --json lists", exclusive_evictions.len() - MAX_LISTED_EVICTIONS)?;
    }
    Ok(())
}
