//! The functions of `PRINTAS`.

use anyhow::{Context, Result};
use indexmap::IndexSet;
use kuntur_classad::{Ad, Value};
use kuntur_model::Clock;

use crate::output::text::{format_date, format_duration, format_value};
use crate::output::{Job, slot};

/// Formats the value of a column in an ad. `None` means undefined.
pub type PrintFunction = fn(&Ad, &Value) -> Option<String>;

/// The slot attributes that the functions read, besides a column's own expression.
pub const SLOT_ATTRIBUTES: [&str; 4] = ["Activity", "Arch", "OpSysAndVer", "State"];

const STATUS_NAMES: [&str; 8] = ["Unknown", "Idle", "Running", "Removed", "Complete", "Held", "XferOut", "Suspend"];
const UNIVERSE_NAMES: [(i64, &str); 7] =
    [(5, "vanilla"), (7, "scheduler"), (9, "grid"), (10, "java"), (11, "parallel"), (12, "local"), (13, "vm")];

const FUNCTIONS: &[(&str, PrintFunction)] = &[
    ("ACTIVITY_CODE", |ad, _| Some(slot::format_state_code(ad))),
    ("ACTIVITY_TIME", format_elapsed_time),
    ("BATCH_NAME", |ad, _| Job(ad).batch_name().or_else(|| Some(format!("ID: {}", Job(ad).id().cluster)))),
    ("CONDOR_VERSION", |_, value| Some(value.as_str()?.split_whitespace().nth(1)?.to_owned())),
    ("CPU_TIME", |ad, _| Some(Job(ad).run_time().to_string())),
    ("CPU_UTIL", |ad, _| {
        let committed_seconds = ad.number("CommittedTime").filter(|seconds| *seconds > 0.0)?;
        Some(format!("{:.1}", 100.0 * ad.number("RemoteUserCpu")? / committed_seconds))
    }),
    ("DAG_OWNER", |ad, _| Some(Job(ad).owner())),
    ("DATE", format_timestamp),
    ("ELAPSED_TIME", format_elapsed_time),
    ("JOB_COMMAND", |ad, _| Some(Job(ad).full_command().to_string())),
    ("JOB_DESCRIPTION", |ad, _| ad.string("JobDescription").or_else(|| Some(Job(ad).command().to_string()))),
    ("JOB_ID", |ad, _| Some(Job(ad).id().to_string())),
    ("JOB_STATUS", |ad, _| Some(Job(ad).status_letter().to_string())),
    ("JOB_STATUS_RAW", |_, value| Some(STATUS_NAMES.get(usize::try_from(value.as_int()?).ok()?)?.to_string())),
    ("JOB_UNIVERSE", |_, value| {
        let universe = UNIVERSE_NAMES.iter().find(|(number, _)| Some(*number) == value.as_int());
        Some(universe.map_or("Unknown", |(_, name)| name).to_owned())
    }),
    ("LOAD_AVG", |_, value| Some(format!("{:.3}", value.as_number()?))),
    ("MEMORY_USAGE", |ad, _| Some(Job(ad).size().to_string())),
    ("OWNER", |ad, _| Some(Job(ad).owner())),
    ("PLATFORM", |ad, _| Some(slot::format_platform(ad))),
    ("QDATE", format_timestamp),
    ("READABLE_BYTES", |_, value| Some(format_size(value.as_number()?))),
    ("READABLE_KB", |_, value| Some(format_size(value.as_number()? * 1024.0))),
    ("READABLE_MB", |_, value| Some(format_size(value.as_number()? * 1024.0 * 1024.0))),
    ("REMOTE_HOST", |ad, _| Job(ad).slot()),
    ("RUNTIME", |ad, _| Some(Job(ad).run_time().to_string())),
    ("STRINGS_FROM_LIST", |_, value| Some(value.as_list()?.iter().map(format_value).collect::<Vec<_>>().join(", "))),
    ("TIME", |_, value| Some(format_duration(value.as_number()? as i64).to_string())),
    ("UNIQUE", |_, value| {
        let members: IndexSet<_> = value.as_list()?.iter().map(format_value).collect();
        Some(Vec::from_iter(members).join(", "))
    }),
];

pub fn find_function(name: &str) -> Result<PrintFunction> {
    let function = FUNCTIONS.iter().find(|(known_name, _)| known_name.eq_ignore_ascii_case(name));
    function.map(|(_, function)| *function).with_context(|| {
        let names: Vec<_> = FUNCTIONS.iter().map(|(name, _)| *name).collect();
        format!("PRINTAS {name} is not supported; the functions are {}", names.join(", "))
    })
}

fn format_timestamp(_: &Ad, unix_time: &Value) -> Option<String> {
    Some(format_date(Some(unix_time.as_int()?)).to_string())
}

fn format_elapsed_time(_: &Ad, start_time: &Value) -> Option<String> {
    Some(format_duration(Clock::unix().saturating_sub(start_time.as_int()?)).to_string())
}

fn format_size(bytes: f64) -> String {
    let mut amount = bytes;
    let mut units = &["B", "KB", "MB", "GB", "TB"][..];
    while amount > 1024.0 && units.len() > 1 {
        amount /= 1024.0;
        units = &units[1..];
    }
    format!("{amount:.1} {}", units[0])
}
