//! `job_machine_attrs`: the slot attributes that the schedd copies into the job at each start.

use kuntur_config::Error;
use kuntur_config::macros::{is_name, split_list};
use kuntur_model::attr::{self, MAX_JOB_MACHINE_ATTRS, MAX_MACHINE_ATTRS_HISTORY};

use crate::command_value::CommandValue;
use crate::commands;
use crate::job::JobBuilder;

pub fn set_machine_attributes(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    job.set_from_commands(&[(commands::JOB_MACHINE_ATTRS, &*attr::JOB_MACHINE_ATTRS)], parse_names)?;
    job.set_from_commands(
        &[(commands::JOB_MACHINE_ATTRS_HISTORY_LENGTH, &*attr::JOB_MACHINE_ATTRS_HISTORY_LENGTH)],
        |value| value.parse_in_range(0, MAX_MACHINE_ATTRS_HISTORY),
    )
}

fn parse_names(value: &CommandValue<'_>) -> Result<String, Error> {
    let names: Vec<_> = split_list(value.strip_quotes()).collect();
    if let Some(name) = names.iter().find(|name| !is_name(name) || !super::is_attribute_name(name)) {
        return Err(value.error(format!("`{name}` is not the name of an attribute")));
    } else if names.len() > MAX_JOB_MACHINE_ATTRS {
        return Err(value.error(format!("the list has more than {MAX_JOB_MACHINE_ATTRS} names")));
    }
    Ok(names.join(","))
}
