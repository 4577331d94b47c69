//! Rank, priority, accounting, concurrency limits, initial status, eviction and the lease.

use kuntur_classad::Expr;
use kuntur_config::macros::{is_name, split_list};
use kuntur_config::{Error, format_suggestion};
use kuntur_model::{NICE_GROUP, attr};
use nix::sys::signal::Signal;

use crate::command_value::CommandValue;
use crate::commands::{self};
use crate::job::JobBuilder;

const IDLE: i64 = 1;
const HELD: i64 = 5;
const SUBMITTED_ON_HOLD: i64 = 15;
const MAX_LEASE_SECONDS: i64 = 1_000_000_000;

pub fn set_rank(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    job.set(&*attr::RANK, job.parse_value(commands::RANK, CommandValue::parse::<Expr>)?.unwrap_or(0.0.into()));
    Ok(())
}

pub fn set_priority(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let priority =
        job.parse_value(commands::PRIORITY, |value| value.parse_in_range(i32::MIN.into(), i32::MAX.into()))?;
    job.set(&*attr::JOB_PRIO, priority.unwrap_or(0));
    Ok(())
}

pub fn set_priority_class(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    if let Some(value) = job.get_value(commands::PRIORITY_CLASS)? {
        let class = resolve_priority_class(job, &value)?;
        job.set(&*attr::PRIORITY_CLASS, class.as_str());
    }
    job.set_from_commands(&[(commands::NEVER_PREEMPTS, &*attr::NEVER_PREEMPTS)], CommandValue::parse::<bool>)
}

/// Returns the class as `PRIORITY_CLASS_NAMES` spells it. The schedd checks it too, but cannot name the line.
fn resolve_priority_class(job: &mut JobBuilder<'_>, value: &CommandValue<'_>) -> Result<String, Error> {
    let name = value.strip_quotes();
    let classes = job.options.config.for_daemon("SCHEDD").get_list("PRIORITY_CLASS_NAMES");
    if classes.is_empty() {
        job.warn(value, "this has no effect while the configuration has no PRIORITY_CLASS_NAMES");
        return Ok(name.to_owned());
    }
    let unknown_class_error =
        || value.error(format!("there is no class `{name}`; the pool has {}", classes.join(", ")));
    classes.iter().find(|class| class.eq_ignore_ascii_case(name)).cloned().ok_or_else(unknown_class_error)
}

pub fn set_accounting(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let group = job.get_value(commands::ACCOUNTING_GROUP)?;
    let user = job.get_value(commands::ACCOUNTING_GROUP_USER)?;
    let group = match (&group, job.get_bool(commands::NICE_USER)?) {
        (Some(group), Some(true)) => return Err(group.error(format!("a nice_user job is in the group {NICE_GROUP}"))),
        (None, Some(true)) => Some(NICE_GROUP.to_owned()),
        (group, _) => group.as_ref().map(|group| resolve_group(job, group)).transpose()?,
    };
    if group.is_none() && user.is_none() {
        return Ok(());
    }
    let user = user.as_ref().map_or(Ok(job.options.owner.as_str()), parse_identifier)?;
    if let Some(group) = &group {
        job.set("AcctGroup", group.as_str());
    }
    job.set("AcctGroupUser", user);
    job.set(
        &*attr::ACCOUNTING_GROUP,
        group.map_or_else(|| user.to_owned(), |group| format!("{group}.{user}")).as_str(),
    );
    Ok(())
}

/// Returns the group as `GROUP_NAMES` spells it. An unknown group gets a warning, unless `GROUP_NAMES` is empty.
fn resolve_group(job: &mut JobBuilder<'_>, value: &CommandValue<'_>) -> Result<String, Error> {
    let name = parse_identifier(value)?;
    let groups = job.options.config.for_daemon("NEGOTIATOR").get_list("GROUP_NAMES");
    let declared = groups.iter().find(|group| group.eq_ignore_ascii_case(name));
    if declared.is_none() && !groups.is_empty() {
        job.warn(value, format!("the pool's GROUP_NAMES has no {name}{}", format_suggestion(name, &groups)));
    }
    Ok(declared.map_or(name, String::as_str).to_owned())
}

fn parse_identifier<'a>(value: &'a CommandValue<'_>) -> Result<&'a str, Error> {
    let name = value.strip_quotes();
    let is_valid = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c));
    if is_valid { Ok(name) } else { Err(value.error(format!("`{name}` may have only letters, digits, _, . and -"))) }
}

/// Lower-cases and sorts the limits, so that equal sets are equal strings.
pub fn set_concurrency_limits(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let Some(value) = job.get_value(commands::CONCURRENCY_LIMITS)? else { return Ok(()) };
    let text = value.strip_quotes().to_ascii_lowercase();
    let mut limits: Vec<&str> = split_list(&text).collect();
    for limit in &limits {
        let (name, units) = limit.split_once(':').unwrap_or((limit, "1"));
        if !is_name(name) || !units.parse().is_ok_and(|units: f64| units.is_finite() && units > 0.0) {
            return Err(value.error(format!("expected NAME or NAME:units with positive units, not `{limit}`")));
        }
    }
    limits.sort_unstable();
    job.set(&*attr::CONCURRENCY_LIMITS, limits.join(",").as_str());
    Ok(())
}

pub fn set_names(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let names = [(commands::BATCH_NAME, "JobBatchName"), (commands::DESCRIPTION, "JobDescription")];
    job.set_from_commands(&names, |value| Ok(value.strip_quotes().to_owned()))
}

pub fn set_initial_status(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let is_held = job.get_bool(commands::HOLD)? == Some(true);
    job.set(&*attr::JOB_STATUS, if is_held { HELD } else { IDLE });
    if is_held {
        job.set(&*attr::HOLD_REASON, "submitted on hold at user's request");
        job.set(&*attr::HOLD_REASON_CODE, SUBMITTED_ON_HOLD);
    }
    Ok(())
}

pub fn set_eviction(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    if let Some(value) = job.get_value(commands::KILL_SIG)? {
        let signal =
            parse_signal(&value.text).ok_or_else(|| value.error(format!("there is no signal `{}`", value.text)))?;
        job.set("KillSig", signal.as_str());
    }
    job.set_from_commands(&[(commands::JOB_MAX_VACATE_TIME, "JobMaxVacateTime")], CommandValue::parse_seconds)?;
    // As an expression, `yes` would name an attribute.
    let parse_movable =
        |value: &CommandValue<'_>| value.parse::<bool>().map(Into::into).or_else(|_| value.parse_condition());
    job.set_from_commands(&[(commands::MOVABLE, &*attr::MOVABLE)], parse_movable)?;
    let nice_retirement = (job.get_bool(commands::NICE_USER)? == Some(true)).then_some(0.into());
    let retirement =
        job.parse_value(commands::MAX_JOB_RETIREMENT_TIME, CommandValue::parse_seconds)?.or(nice_retirement);
    job.set_if_some("MaxJobRetirementTime", retirement);
    Ok(())
}

/// Parses a signal number, or a name with or without `SIG`.
fn parse_signal(text: &str) -> Option<Signal> {
    match text.parse::<i32>() {
        Ok(number) => number.try_into().ok(),
        Err(_) => format!("SIG{}", text.to_ascii_uppercase().trim_start_matches("SIG")).parse().ok(),
    }
}

pub fn set_disruption_budget(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    match (job.get_value(commands::DISRUPTION_BUDGET)?, job.get_value(commands::DISRUPTION_MIN_RUNNING)?) {
        (Some(name), Some(min_running)) => {
            job.set(&*attr::DISRUPTION_BUDGET, parse_identifier(&name)?);
            job.set(&*attr::DISRUPTION_MIN_RUNNING, min_running.parse_in_range(0, u32::MAX.into())?);
            Ok(())
        }
        (Some(name), None) => {
            Err(name.error("this command needs disruption_min_running, the number of jobs to leave running"))
        }
        (None, Some(min_running)) => {
            Err(min_running.error("this command needs disruption_budget, the name that the jobs share"))
        }
        (None, None) => Ok(()),
    }
}

pub fn set_lease(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let seconds = match job.get_value(commands::JOB_LEASE_DURATION)? {
        Some(value) => value.parse_in_range(1, MAX_LEASE_SECONDS)?,
        None => job.options.config.get_required("JOB_DEFAULT_LEASE_DURATION")?,
    };
    job.set(&*attr::JOB_LEASE_DURATION, seconds);
    Ok(())
}
