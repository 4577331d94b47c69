//! Formatting of times and counts.

use std::fmt::{self, Display};
use std::sync::LazyLock;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use kuntur_classad::Value;
pub use kuntur_model::escape_control_characters;
use kuntur_model::{JobId, format};

/// Formats a Unix time as `3/4  10:00`, in local time.
pub fn format_date(unix_time: Option<i64>) -> impl Display {
    static ZONE: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);
    let time =
        unix_time.filter(|unix_time| *unix_time > 0).and_then(|unix_time| Timestamp::from_second(unix_time).ok());
    fmt::from_fn(move |f| match time.map(|time| ZONE.to_datetime(time)) {
        Some(time) => write!(f, "{:>2}/{:<2} {:02}:{:02}", time.month(), time.day(), time.hour(), time.minute()),
        None => f.write_str("??/?? ??:??"),
    })
}

/// Formats `seconds` as `0+00:01:40`.
pub fn format_duration(seconds: i64) -> impl Display {
    let seconds = seconds.max(0);
    let days = seconds / 86400;
    let hours = seconds / 3600 % 24;
    let minutes = seconds / 60 % 60;
    fmt::from_fn(move |f| write!(f, "{days}+{hours:02}:{minutes:02}:{:02}", seconds % 60))
}

/// Formats `number` with at most three decimals, or as a dash for `None`.
pub fn format_number(number: Option<f64>) -> String {
    number.map_or("-".into(), format::format_number)
}

/// Formats `value`, without quotes if it is a string.
pub fn format_value(value: &Value) -> String {
    match value {
        Value::String(text) => text.to_string(),
        other => other.to_string(),
    }
}

/// Returns `1 job` or `2 jobs`.
pub fn format_job_count(count: usize) -> String {
    format::format_count(count, "job")
}

/// Returns `Job 12.0 (and 2 more)`, where `count` includes `first`.
pub fn format_job_group(first: JobId, count: usize) -> String {
    if count > 1 { format!("Job {first} (and {} more)", count - 1) } else { format!("Job {first}") }
}
