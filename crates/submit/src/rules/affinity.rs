//! A job's labels, and its affinity, anti-affinity and spread rules.

use kuntur_config::Error;
use kuntur_model::{Affinities, AffinityKind, AffinityRule, attr};

use super::universe::Universe;
use crate::commands;
use crate::job::JobBuilder;

pub fn set_affinities(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let mut affinities = Affinities::default();
    for (command, attribute, kind) in [
        (commands::LABELS, &*attr::JOB_LABELS, None),
        (commands::AFFINITY, &*attr::AFFINITY, Some(AffinityKind::Affinity)),
        (commands::ANTI_AFFINITY, &*attr::ANTI_AFFINITY, Some(AffinityKind::AntiAffinity)),
        (commands::SPREAD, &*attr::SPREAD, Some(AffinityKind::Spread(1))),
    ] {
        // No warning for a value that would be invalid as the command, since it is clearly meant as a variable.
        if let Some(variable) = job.get_shadowing_variable(command)?
            && add_command(affinities.clone(), kind, variable.strip_quotes(), Universe::from_job(job)?)
                .is_ok_and(|extended| find_missing_spread_label(&extended).is_none())
        {
            job.warn_of_shadowed_command(&variable);
        }
        let Some(value) = job.get_value(command)? else { continue };
        let extended = add_command(affinities.clone(), kind, value.strip_quotes(), Universe::from_job(job)?)
            .map_err(|message| value.error(message))?;
        if let Some(label) = find_missing_spread_label(&extended) {
            job.warn(
                &value,
                format!("only jobs labelled {label} are counted, and this job lacks that label; add labels = {label}"),
            );
        }
        job.set(attribute, value.strip_quotes());
        affinities = extended;
    }
    Ok(())
}

fn add_command(
    mut affinities: Affinities,
    kind: Option<AffinityKind>,
    text: &str,
    universe: Universe,
) -> Result<Affinities, String> {
    if universe == Universe::Local {
        return Err(
            "a job of the local universe always runs on the schedd's host, so it cannot have labels or placement rules"
                .into(),
        );
    }
    match kind {
        Some(kind) => affinities.add_rules(kind, text)?,
        None => affinities.add_labels(text)?,
    }
    let is_contradicted = |rule: &&AffinityRule| {
        rule.kind == AffinityKind::Affinity
            && affinities.rules.contains(&AffinityRule { kind: AffinityKind::AntiAffinity, ..(*rule).clone() })
    };
    match affinities.rules.iter().find(is_contradicted) {
        Some(rule) => Err(format!("this contradicts the job's affinity: {rule}")),
        None => Ok(affinities),
    }
}

fn find_missing_spread_label(affinities: &Affinities) -> Option<&str> {
    let spreads = affinities.rules.iter().filter(|rule| matches!(rule.kind, AffinityKind::Spread(_)));
    spreads.map(|rule| rule.label.as_str()).find(|label| !affinities.has_label(label))
}
