//! Translates the knobs of `knobs/aliases.rs` into the knobs that the daemons read.

use crate::load::Loader;
use crate::macros::{self, Definition, StatementHandler};
use crate::{Error, Setting};

struct Alias {
    /// The daemon whose view of the configuration is translated.
    daemon: &'static str,
    name: &'static str,
    /// A knob that takes precedence if it is set.
    overridden_by: Option<&'static str>,
    /// Read after all sources, as if it were at the definition of `name`.
    lines: &'static str,
}

#[rustfmt::skip]
const ALIASES: &[Alias] = &[
    Alias { daemon: "STARTD", name: "DEFAULT_DOMAIN_NAME", overridden_by: None,
        lines: r#"if ! regexp("[.]", "$(FULL_HOSTNAME)")
            FULL_HOSTNAME = $(FULL_HOSTNAME).$(DEFAULT_DOMAIN_NAME)
        endif"# },
    Alias { daemon: "NEGOTIATOR", name: "NEGOTIATOR_DEPTH_FIRST", overridden_by: Some("NEGOTIATOR_POST_JOB_RANK"),
        lines: "if $(NEGOTIATOR_DEPTH_FIRST)
            use POLICY : Pack
        endif" },
    Alias { daemon: "NEGOTIATOR", name: "NEGOTIATOR_USE_SLOT_WEIGHTS", overridden_by: None,
        lines: "if ! $(NEGOTIATOR_USE_SLOT_WEIGHTS)
            SLOT_WEIGHT = 1
        endif" },
    Alias { daemon: "STARTD", name: "STARTD_EXPRS", overridden_by: None,
        lines: "STARTD_ATTRS = $(STARTD_ATTRS) $(STARTD_EXPRS)" },
    Alias { daemon: "STARTD", name: "STARTD_JOB_EXPRS", overridden_by: None,
        lines: "STARTD_JOB_ATTRS = $(STARTD_JOB_ATTRS) $(STARTD_JOB_EXPRS)" },
    Alias { daemon: "STARTD", name: "MaxVacateTime", overridden_by: Some("MachineMaxVacateTime"),
        lines: "MachineMaxVacateTime = $(MaxVacateTime)" },
    Alias { daemon: "STARTD", name: "CGROUP_MEMORY_LIMIT_POLICY", overridden_by: Some("ENFORCE_MEMORY"),
        lines: r#"if member("$(CGROUP_MEMORY_LIMIT_POLICY)", {"hard", "soft", "none"})
            ENFORCE_MEMORY = $EVAL("$(CGROUP_MEMORY_LIMIT_POLICY)" == "hard")
        else
            error : CGROUP_MEMORY_LIMIT_POLICY = $(CGROUP_MEMORY_LIMIT_POLICY) is not supported; use hard, soft or none
        endif"# },
    Alias { daemon: "STARTD", name: "MASTER.DAEMON_SHUTDOWN", overridden_by: None,
        lines: "STARTD.DAEMON_SHUTDOWN = ($(DAEMON_SHUTDOWN:false)) || \
            [STARTD_StartTime = DaemonStartTime; Result = $(MASTER.DAEMON_SHUTDOWN)].Result" },
    Alias { daemon: "STARTD", name: "MASTER.DAEMON_SHUTDOWN_FAST", overridden_by: None,
        lines: "STARTD.DAEMON_SHUTDOWN_FAST = ($(DAEMON_SHUTDOWN_FAST:false)) || \
            [STARTD_StartTime = DaemonStartTime; Result = $(MASTER.DAEMON_SHUTDOWN_FAST)].Result" },
    Alias { daemon: "STARTD", name: "COUNT_HYPERTHREAD_CPUS", overridden_by: None,
        lines: "if ! $(COUNT_HYPERTHREAD_CPUS)
            DETECTED_CPUS = $(DETECTED_PHYSICAL_CPUS)
        endif" },
    Alias { daemon: "STARTD", name: "MAX_NUM_CPUS", overridden_by: Some("NUM_CPUS"),
        lines: "if $(MAX_NUM_CPUS) > 0
            DETECTED_CPUS_LIMIT = min({$(DETECTED_CPUS_LIMIT), $(MAX_NUM_CPUS)})
        endif" },
    Alias { daemon: "STARTD", name: "DETECTED_CPUS_LIMIT", overridden_by: Some("NUM_CPUS"),
        lines: "NUM_CPUS = min({$(DETECTED_CPUS), $(DETECTED_CPUS_LIMIT)})" },
];

/// The schedd's start conditions, each with the attribute that it may bound and the knob that the bound sets.
const START_CONDITIONS: &[[&str; 3]] = &[
    ["START_LOCAL_UNIVERSE", "TotalLocalJobsRunning", "MAX_LOCAL_JOBS"],
    ["START_SCHEDULER_UNIVERSE", "TotalSchedulerJobsRunning", "MAX_SCHEDULER_JOBS"],
];

/// Defines the knobs that the aliases in `loader` set.
pub(crate) fn translate_aliases(loader: &mut Loader) -> Result<(), Error> {
    for alias in ALIASES {
        translate_alias(loader, alias).or_else(|error| loader.handle_error(error))?;
    }
    for names in START_CONDITIONS {
        translate_start_condition(loader, *names).or_else(|error| loader.handle_error(error))?;
    }
    define_collector_port(loader).or_else(|error| loader.handle_error(error))
}

fn translate_alias(loader: &mut Loader, alias: &Alias) -> Result<(), Error> {
    let Some(origin) = loader.state().find_definition(Some(alias.daemon), alias.name).map(|found| found.origin.clone())
    else {
        return Ok(());
    };
    if loader.expand_macro(Some(alias.daemon), alias.name)?.is_empty() {
        return Ok(());
    }
    match alias.overridden_by.filter(|knob| loader.state().find_definition(Some(alias.daemon), knob).is_some()) {
        Some(knob) => loader.record_ignored(alias.name, &format!("`{knob}` is set, and takes precedence"), &origin),
        None => macros::read(alias.lines, &origin, loader)?,
    }
    Ok(())
}

fn translate_start_condition(loader: &mut Loader, [name, attribute, limit_knob]: [&str; 3]) -> Result<(), Error> {
    let find_origin = |name| loader.state().find_definition(Some("SCHEDD"), name).map(|found| found.origin.clone());
    let Some(origin) = find_origin(name) else { return Ok(()) };
    if find_origin(limit_knob).is_some() {
        loader.record_ignored(name, &format!("`{limit_knob}` is set, and takes precedence"), &origin);
        return Ok(());
    }
    let text = loader.expand_macro(Some("SCHEDD"), name)?;
    let limit = match (text.split_once('<'), bool::parse(&text)) {
        (Some((left, right)), _) if left.trim().eq_ignore_ascii_case(attribute) && i64::parse(right).is_ok() => {
            right.trim()
        }
        (_, Ok(false)) => "0",
        (_, Ok(true)) => return Ok(()),
        _ if text.is_empty() => return Ok(()),
        _ => return Err(origin.error(format!("{name} is supported only as true, false or `{attribute} < N`"))),
    };
    loader.define(Definition { name: limit_knob.into(), text: limit.into(), origin })
}

/// A manager listens on the port that a `COLLECTOR_HOST` with one entry gives.
fn define_collector_port(loader: &mut Loader) -> Result<(), Error> {
    let find_definition = |name| loader.state().find_definition(Some("NEGOTIATOR"), name);
    let (Some(definition), None) = (find_definition("COLLECTOR_HOST"), find_definition("COLLECTOR_PORT")) else {
        return Ok(());
    };
    let origin = definition.origin.clone();
    let text = loader.expand_macro(Some("NEGOTIATOR"), "COLLECTOR_HOST")?;
    let [address] = macros::split_list(&text).collect::<Vec<_>>()[..] else { return Ok(()) };
    match crate::split_address(address).1 {
        Some(port) => loader.define(Definition { name: "COLLECTOR_PORT".into(), text: port.to_string(), origin }),
        None => Ok(()),
    }
}
