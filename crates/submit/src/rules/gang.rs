//! The parallel universe: a gang's size, allocation rule and failure policy.

use kuntur_classad::Ad;
use kuntur_config::Error;
use kuntur_config::macros::Scope;
use kuntur_model::attr::NULL_DEVICE;
use kuntur_model::{AllocationRule, Gang, GangFailurePolicy, NODE_PLACEHOLDER, PARALLEL_UNIVERSE, attr};

use crate::commands;
use crate::extensions::GANG_COMMANDS;
use crate::job::JobBuilder;

pub fn set_gang(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    if !super::universe::is_parallel(job)? {
        return reject_gang_commands(job);
    }
    if job.variables.lookup("ProcId") != Some("0") {
        return Err(job.origin.error(
            "a cluster of several parallel jobs, which HTCondor runs as one gang, is not supported; \
             queue one job and set machine_count, or submit each gang by itself",
        ));
    }
    let parse_count = |command| job.parse_value(command, |value| value.parse_in_range(1, Gang::MAX_MEMBERS.into()));
    let max_hosts = parse_count(commands::MACHINE_COUNT)?;
    let max_hosts =
        max_hosts.ok_or_else(|| job.origin.error("universe = parallel needs machine_count, the number of members"))?;
    let mut ad = Ad::new()
        .with(&*attr::MAX_HOSTS, max_hosts)
        .with(&*attr::MIN_HOSTS, parse_count(commands::MIN_MACHINE_COUNT)?.unwrap_or(max_hosts));
    if let Some(value) = job.get_value(commands::ALLOCATION_RULE)? {
        value.strip_quotes().parse::<AllocationRule>().map_err(|error| value.error(error))?;
        ad.set(&*attr::ALLOCATION_RULE, value.strip_quotes().to_ascii_lowercase());
    }
    let on_loss = job.get_choice(commands::ON_MEMBER_LOSS, &["restart", "wait", "fail"])?;
    ad.set(&*attr::ON_MEMBER_LOSS, on_loss);
    if let Some(value) = job.get_value(commands::REPLACEMENT_TIMEOUT)? {
        if on_loss != "wait" {
            return Err(value.error("this command needs on_member_loss = wait"));
        }
        ad.set(&*attr::REPLACEMENT_TIMEOUT, value.parse_in_range(1, u32::MAX.into())?);
    }
    let shutdown_policy = job.get_choice(commands::PARALLEL_SHUTDOWN_POLICY, &["WAIT_FOR_NODE0", "WAIT_FOR_ALL"])?;
    ad.set(&*attr::SHUTDOWN_POLICY, shutdown_policy);
    GangFailurePolicy::from_ad(&ad.clone().with(&*attr::JOB_UNIVERSE, PARALLEL_UNIVERSE))
        .map_err(|error| job.origin.error(error))?;
    for (name, expr) in ad.iter() {
        job.set(name.clone(), expr.clone());
    }
    if max_hosts > 1 { warn_of_shared_streams(job) } else { Ok(()) }
}

fn reject_gang_commands(job: &JobBuilder<'_>) -> Result<(), Error> {
    for command in GANG_COMMANDS {
        if let (Some(value), None) = (job.get_value(command)?, job.get_shadowing_variable(command)?) {
            return Err(value.error("this command needs universe = parallel"));
        }
    }
    match job.get_value(commands::MACHINE_COUNT)? {
        Some(value) if value.parse() != Ok(1_i64) => {
            Err(value.error("several machines need universe = parallel; for more cores on one, use request_cpus"))
        }
        _ => Ok(()),
    }
}

fn warn_of_shared_streams(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let has_member_directory =
        job.get_value(commands::INITIALDIR)?.is_some_and(|value| value.text.contains(NODE_PLACEHOLDER));
    for command in [commands::OUTPUT, commands::ERROR] {
        let shared =
            job.get_value(command)?.filter(|value| value.text != NULL_DEVICE && !value.text.contains(NODE_PLACEHOLDER));
        if let Some(value) = shared.filter(|_| !has_member_directory) {
            job.warn(&value, format!("every member writes {}; put $(Node) in the name", value.text));
        }
    }
    Ok(())
}
