//! Rules translate submit commands into job attributes. A rule must read all its inputs through its [`JobBuilder`]. A
//! new command needs only a name in `commands` and a rule here.

mod affinity;
mod arguments;
mod executable;
mod files;
mod gang;
mod gpus;
mod machine_attributes;
mod memory_retries;
mod policy;
mod requirements;
mod resources;
mod scheduling;
mod sizes;
mod transfer;
mod universe;

use kuntur_classad::{Name, Value};
use kuntur_config::Error;
use kuntur_config::htcondor::{NO_MAIL_REASON, is_accepted_value};
pub use requirements::RequirementsKey;
pub use resources::Amount;

pub use self::resources::parse_request_command;
use crate::commands::UnimplementedCommand;
use crate::job::JobBuilder;
use crate::{commands, extensions, lints};

pub type Rule = fn(&mut JobBuilder<'_>) -> Result<(), Error>;

pub const ALL: &[Rule] = &[
    universe::set_universe,
    gang::set_gang,
    transfer::set_transfer_mode,
    transfer::check_restart_mode,
    files::set_initial_directory,
    files::set_umask,
    executable::set_executable,
    files::set_input,
    files::set_output,
    files::set_error,
    files::set_log,
    transfer::set_input_files,
    transfer::set_output_files,
    transfer::set_output_remaps,
    arguments::set_arguments,
    arguments::set_environment,
    sizes::set_image_size,
    sizes::set_disk_usage,
    resources::set_requests,
    memory_retries::set_memory_retries,
    gpus::set_gpu_requirements,
    requirements::set_requirements,
    scheduling::set_rank,
    scheduling::set_priority,
    scheduling::set_priority_class,
    scheduling::set_accounting,
    scheduling::set_concurrency_limits,
    scheduling::set_names,
    scheduling::set_initial_status,
    scheduling::set_eviction,
    scheduling::set_disruption_budget,
    affinity::set_affinities,
    scheduling::set_lease,
    machine_attributes::set_machine_attributes,
    policy::set_policy_expressions,
    policy::set_retries,
    set_notification,
    warn_of_shadowed_commands,
    lints::check_missing_attributes,
];

/// [`affinity::set_affinities`] warns for the placement commands.
fn warn_of_shadowed_commands(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    for command in extensions::OTHER_COMMANDS {
        if let Some(variable) = job.get_shadowing_variable(command)? {
            job.warn_of_shadowed_command(&variable);
        }
    }
    Ok(())
}

fn set_notification(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let Some(value) = job.get_value(commands::NOTIFICATION)? else { return Ok(()) };
    if value.strip_quotes().eq_ignore_ascii_case("never") {
        job.set("JobNotification", 0);
    } else {
        job.warn(&value, format!("this has no effect: {NO_MAIL_REASON}"));
    }
    Ok(())
}

/// Rejects `command` or warns of it, unless its value is `false` or another that `entry` accepts.
pub fn check_unimplemented_command(
    job: &mut JobBuilder<'_>,
    command: &str,
    entry: &UnimplementedCommand,
) -> Result<(), Error> {
    let Some(value) = job.get_value_by_name(command)? else { return Ok(()) };
    if value.text.eq_ignore_ascii_case("false") || is_accepted_value(entry.accepted_values, &value.text) {
        return Ok(());
    } else if entry.is_unsupported {
        return Err(value.origin.error(format!("{} is not supported: {}", value.name, entry.reason)));
    }
    job.warn(&value, format!("this has no effect: {}", entry.reason));
    Ok(())
}

/// `+Name = expression`; an empty one makes the attribute undefined.
pub fn set_custom_attribute(job: &mut JobBuilder<'_>, command: &str, name: &Name) -> Result<(), Error> {
    let Some(value) = job.get_value_by_name(command)? else {
        job.set(name.clone(), Value::Undefined);
        return Ok(());
    };
    if !is_attribute_name(name.as_str()) {
        return Err(value.error(
            "an attribute name may contain only letters, digits and underscores, and must not start with a digit",
        ));
    }
    let expr = value.parse_expression()?;
    if job.is_first {
        lints::check_unquoted_string(job, &value, &expr);
    }
    if name == "SingularityImage" && !job.options.config.is_set("SINGULARITY_JOB") {
        let condition = "this starts a container only on a machine that sets SINGULARITY_JOB";
        job.warn(&value, format!("{condition}; for any machine, write container_image = {}", value.strip_quotes()));
    }
    job.set(name.clone(), expr);
    Ok(())
}

/// Returns whether `name`, which is a macro name or its suffix, is also a valid attribute name.
fn is_attribute_name(name: &str) -> bool {
    !name.contains('.') && !name.starts_with(|c: char| c.is_ascii_digit())
}
