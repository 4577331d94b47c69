//! Absolute and relative times, with their parsing and formatting.

use std::fmt;
use std::ops::Range;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::{Offset, TimeZone};

pub(crate) const DAY: i64 = 86_400;

/// From the start of the year 1 to two days before the end of 9999.
const VALID_SECONDS: Range<i64> = -62_135_596_800..253_402_128_000;

/// Relative times below this magnitude are formatted with exact whole seconds.
pub(crate) const MAX_REL_TIME: f64 = 1e15;

/// An instant, with the UTC offset at which it is displayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AbsTime {
    pub(crate) seconds: i64,
    pub(crate) offset: i32,
}

impl AbsTime {
    /// Creates the instant at Unix time `seconds`, displayed `offset` seconds east of UTC. Returns `None` outside the
    /// years 1 to 9999, or if `offset` is a day or more.
    pub fn new(seconds: i64, offset: i64) -> Option<Self> {
        (VALID_SECONDS.contains(&seconds) && (1 - DAY..DAY).contains(&offset))
            .then_some(Self { seconds, offset: offset as i32 })
    }

    /// Returns the Unix time in seconds.
    pub fn seconds(self) -> i64 {
        self.seconds
    }

    /// Returns the offset in seconds east of UTC.
    pub fn offset(self) -> i32 {
        self.offset
    }

    /// Creates the instant at Unix time `seconds` with the local time zone's offset.
    pub(crate) fn local(seconds: i64) -> Option<Self> {
        let offset = TimeZone::system().to_offset(Timestamp::from_second(seconds).ok()?);
        Self::new(seconds, offset.seconds().into())
    }

    pub(crate) fn from_civil(civil: DateTime, offset: Option<Offset>) -> Option<Self> {
        let zone = offset.map_or_else(TimeZone::system, TimeZone::fixed);
        let instant = zone.to_timestamp(civil).ok()?;
        Self::new(instant.as_second(), zone.to_offset(instant).seconds().into())
    }

    /// Parses an ISO 8601 date with an optional time and offset.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let pieces = Pieces::parse(text.trim()).ok()?;
        let civil = DateTime::from_parts(pieces.date(), pieces.time().unwrap_or_default());
        Self::from_civil(civil, pieces.to_numeric_offset())
    }

    /// Returns the civil date and time at this instant's offset.
    pub(crate) fn civil(self) -> DateTime {
        let shifted = Timestamp::from_second(self.seconds + i64::from(self.offset));
        Offset::UTC.to_datetime(shifted.expect("`new` keeps times a day inside the calendar"))
    }
}

impl fmt::Display for AbsTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.offset > 0 { '+' } else { '-' };
        let offset = self.offset.abs();
        write!(f, "{}{sign}{:02}:{:02}", self.civil(), offset / 3600, offset / 60 % 60)?;
        if offset % 60 == 0 { Ok(()) } else { write!(f, ":{:02}", offset % 60) }
    }
}

/// Formats `seconds` as `[days+][[hh:]mm:]ss`, with the first field padded to `width` digits.
pub(crate) fn format_clock(seconds: u64, width: usize) -> String {
    match (seconds / DAY as u64, seconds / 3600 % 24, seconds / 60 % 60, seconds % 60) {
        (0, 0, 0, s) => format!("{s:0width$}"),
        (0, 0, m, s) => format!("{m:0width$}:{s:02}"),
        (0, h, m, s) => format!("{h:0width$}:{m:02}:{s:02}"),
        (d, h, m, s) => format!("{d}+{h:02}:{m:02}:{s:02}"),
    }
}

pub(crate) fn format_rel_time(seconds: f64) -> String {
    let sign = if seconds.is_sign_negative() { "-" } else { "" };
    let digits = seconds.to_string();
    let fraction = digits.find('.').map_or("", |point| &digits[point..]);
    format!("{sign}{}{fraction}", format_clock(seconds.abs() as u64, 2))
}

/// Parses `[-][days+][[hh:]mm:]ss[.fff]`, or the same with units, as in `1d 2h 3m 4s`.
pub(crate) fn parse_rel_time(text: &str) -> Option<f64> {
    let text = text.trim();
    let (sign, text) = text.strip_prefix('-').map_or(("", text), |rest| ("-", rest));
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let mut colons = whole.matches(':').count();
    let mut seconds = 0u64;
    for field in whole.split_inclusive(|c: char| !c.is_ascii_digit() && c != ' ') {
        let count = field.trim_end_matches(|c: char| !c.is_ascii_digit());
        let unit = match (field[count.len()..].trim(), colons) {
            ("+" | "d" | "D", _) => DAY as u64,
            ("h" | "H", _) | (":", 2) => 3600,
            ("m" | "M", _) | (":", 1) => 60,
            ("s" | "S" | "", _) => 1,
            _ => return None,
        };
        colons -= usize::from(field.ends_with(':'));
        seconds = count.trim().parse::<u64>().ok()?.checked_mul(unit)?.checked_add(seconds)?;
    }
    let seconds: f64 = format!("{sign}{seconds}.{}", fraction.trim_end_matches(['s', 'S'])).parse().ok()?;
    (!text.is_empty() && seconds.abs() < MAX_REL_TIME).then_some(seconds)
}
