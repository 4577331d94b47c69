//! `request_cpus`, `request_memory`, `request_disk`, `request_gpus` and custom resources.

use std::borrow::Cow;

use kuntur_classad::{Expr, Name, Node};
use kuntur_config::{Error, Setting, format_suggestion};
use kuntur_model::attr;

use super::transfer;
use crate::command_value::CommandValue;
use crate::commands::{self, Command};
use crate::job::JobBuilder;

pub const KIB: f64 = 1024.0;
pub const MIB: f64 = KIB * KIB;

struct StandardResource {
    name: &'static str,
    command: Command,
    /// For a size, the unit of a number without a suffix, in bytes.
    unit: Option<f64>,
    default_knob: Option<&'static str>,
}

const STANDARD_RESOURCES: [StandardResource; 4] = [
    StandardResource {
        name: "Disk",
        command: commands::REQUEST_DISK,
        unit: Some(KIB),
        default_knob: Some("JOB_DEFAULT_REQUESTDISK"),
    },
    StandardResource {
        name: "Memory",
        command: commands::REQUEST_MEMORY,
        unit: Some(MIB),
        default_knob: Some("JOB_DEFAULT_REQUESTMEMORY"),
    },
    StandardResource {
        name: "Cpus",
        command: commands::REQUEST_CPUS,
        unit: None,
        default_knob: Some("JOB_DEFAULT_REQUESTCPUS"),
    },
    StandardResource { name: "GPUs", command: commands::REQUEST_GPUS, unit: None, default_knob: None },
];

pub struct Request<'a> {
    /// The slot's attribute.
    pub name: &'a str,
    pub amount: Amount,
}

#[derive(Clone)]
pub enum Amount {
    Fixed(i64),
    Computed(Expr),
}

impl Amount {
    pub fn as_fixed(&self) -> Option<i64> {
        if let Self::Fixed(amount) = self { Some(*amount) } else { None }
    }

    pub fn into_expr(self) -> Expr {
        match self {
            Self::Fixed(amount) => amount.into(),
            Self::Computed(expr) => expr,
        }
    }
}

pub fn set_requests(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    for Request { name, mut amount } in collect_requests(job)? {
        // The default is raised to 1.25 times the size of the inputs.
        if let ("Disk", Amount::Fixed(disk @ 1..)) = (name, &mut amount)
            && get_request_value(job, commands::REQUEST_DISK)?.is_none()
        {
            *disk = (*disk).max((transfer::measure_inputs(job)? as f64 * 1.25 / KIB).ceil() as i64);
        }
        // Without this attribute, a personal pool sets no memory limit on a job whose `RequestMemory` equals the default.
        if name == "Memory"
            && get_request_value(job, commands::REQUEST_MEMORY)?.is_some()
            && get_default_amount(job, "JOB_DEFAULT_REQUESTMEMORY", Some(MIB))?
                .as_fixed()
                .is_some_and(|mib| Some(mib) == amount.as_fixed())
        {
            job.set(&*attr::HAS_EXPLICIT_REQUEST_MEMORY, true);
        }
        job.set(get_request_attribute(name), amount.into_expr());
    }
    Ok(())
}

/// Returns the job attribute that requests `resource`.
pub fn get_request_attribute(resource: &str) -> Name {
    ["Request", resource].concat().into()
}

/// If `command` is a standard request such as `request_memory`, returns its job attribute. Also returns the amount in
/// that attribute's unit, if `text` is a number or a size.
pub fn parse_request_command(command: &str, text: &str) -> Option<(Name, Option<i64>)> {
    let is_requested =
        |resource: &&StandardResource| command.eq_ignore_ascii_case(&format!("request_{}", resource.name));
    let resource = STANDARD_RESOURCES.iter().find(is_requested)?;
    let amount = parse_quantity(text, resource.unit).filter(|amount| (0.0..i64::MAX as f64).contains(amount));
    Some((get_request_attribute(resource.name), amount.map(|amount| amount.ceil() as i64)))
}

/// Returns all of the job's requests, including defaults.
pub fn collect_requests<'a>(job: &mut JobBuilder<'a>) -> Result<Vec<Request<'a>>, Error> {
    let mut requests = Vec::with_capacity(STANDARD_RESOURCES.len());
    for StandardResource { name, command, unit, default_knob } in STANDARD_RESOURCES {
        let amount = match (get_request_value(job, command)?, default_knob) {
            (Some(value), _) => parse_amount(&value, unit)?,
            (None, Some(knob)) => get_default_amount(job, knob, unit)?,
            (None, None) => continue,
        };
        requests.push(Request { name, amount });
    }
    for name in job.resources {
        if let Some(value) = job.get_value_by_name(&format!("request_{name}"))? {
            check_name(job, name, &value)?;
            // `request_memroy = 1GB` fails because of its unit, but the real error is the name.
            let amount = parse_amount(&value, None)
                .map_err(|error| find_misspelling(name, &value).map_or(error, |message| value.error(message)))?;
            requests.push(Request { name, amount });
        }
    }
    Ok(requests)
}

/// Returns the value of a request command. `undefined` counts as absent, so the default applies.
pub fn get_request_value<'a>(job: &JobBuilder<'a>, command: Command) -> Result<Option<CommandValue<'a>>, Error> {
    Ok(job.get_value(command)?.filter(|value| !value.text.eq_ignore_ascii_case("undefined")))
}

fn get_default_amount(job: &mut JobBuilder<'_>, knob: &'static str, unit: Option<f64>) -> Result<Amount, Error> {
    if let Some(amount) = job.cache.default_requests.get(knob) {
        return Ok(amount.clone());
    }
    let config = job.options.config;
    let value =
        CommandValue { name: knob, text: Cow::Owned(config.get_required(knob)?), origin: &config.get_origin(knob) };
    let amount = parse_amount(&value, unit)?;
    job.cache.default_requests.insert(knob, amount.clone());
    Ok(amount)
}

fn check_name(job: &mut JobBuilder<'_>, name: &str, value: &CommandValue<'_>) -> Result<(), Error> {
    if !super::is_attribute_name(name) {
        return Err(value.error(
            "a resource name may contain only letters, digits and underscores, and must not start with a digit",
        ));
    }
    if job.is_first
        && let Some(warning) = find_misspelling(name, value)
    {
        job.warn(value, warning);
    }
    Ok(())
}

fn find_misspelling(name: &str, value: &CommandValue<'_>) -> Option<String> {
    let hint = format_suggestion(value.name, STANDARD_RESOURCES.map(|resource| resource.command[1]));
    (!hint.is_empty()).then(|| format!("this requests a custom resource called {name}{hint}"))
}

/// A number is rounded up to whole units. An expression that references attributes is kept for the negotiator.
pub fn parse_amount(value: &CommandValue<'_>, unit: Option<f64>) -> Result<Amount, Error> {
    let number = match parse_quantity(&value.text, unit) {
        Some(number) => number,
        None => {
            let expr = value.parse()?;
            if has_attribute_references(&expr) {
                return Ok(Amount::Computed(expr));
            }
            f64::parse(&value.text).map_err(|message| value.error(message))?
        }
    };
    if !(0.0..i64::MAX as f64).contains(&number) {
        return Err(value.error(format!("`{}` is out of range", value.text)));
    }
    Ok(Amount::Fixed(number.ceil() as i64))
}

/// Parses a constant size. `unit` is the size of the result's unit in bytes.
pub fn parse_fixed_size(value: &CommandValue<'_>, unit: f64) -> Result<i64, Error> {
    let amount = parse_amount(value, Some(unit))?.as_fixed();
    amount.ok_or_else(|| value.error(format!("expected a size such as 4 GB, not `{}`", value.text)))
}

fn has_attribute_references(expr: &Expr) -> bool {
    expr.node().is_some_and(|node| {
        matches!(node, Node::Attribute(_) | Node::Scoped(..)) || node.children().any(has_attribute_references)
    })
}

/// Parses a plain number, or a size such as `4G`, `1.5 gb` or `512 MiB`. All prefixes are powers of 1024.
fn parse_quantity(text: &str, unit: Option<f64>) -> Option<f64> {
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let number: f64 = digits.trim_end().parse().ok()?;
    let suffix = text[digits.len()..].to_ascii_uppercase();
    let power = match suffix.as_bytes() {
        [] => return Some(number),
        [b'B'] => 0,
        [letter] | [letter, b'B'] | [letter, b'I'] | [letter, b'I', b'B'] => {
            1 + b"KMGTP".iter().position(|known| known == letter)?
        }
        _ => return None,
    };
    Some(number * KIB.powi(power as i32) / unit?)
}
