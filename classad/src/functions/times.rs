//! Time functions.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use jiff::tz::{Offset, TimeZone};

use super::{convert, get_text_argument};
use crate::eval::Operand::{self, Error, Int, RelTime};
use crate::eval::{EvalResult, Evaluator, FrameId};
use crate::time::{DAY, format_clock, parse_rel_time};
use crate::{AbsTime, Ad};

/// Returns an absolute time unchanged, or converts Unix seconds to a time in the local time zone.
fn to_abs_time(operand: Operand<'_>) -> EvalResult<'_, AbsTime> {
    match operand {
        Operand::AbsTime(seconds, offset) => Ok(AbsTime { seconds, offset }),
        Int(_) | Operand::Real(_) => AbsTime::local(convert::to_int(operand, f64::trunc)?).ok_or(Error),
        _ => Err(Error),
    }
}

fn get_first_argument_or_now<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    args.first().map_or_else(|| ev.now().map(Int), |first| Ok(*first))
}

/// Returns the relative time that `part` computes from the current Unix time and the local UTC offset.
pub(super) fn get_current_time_part<'a>(ev: &mut Evaluator<'a>, part: fn(i64, i64) -> i64) -> EvalResult<'a> {
    let now = to_abs_time(Int(ev.now()?))?;
    Ok(RelTime(part(now.seconds, now.offset.into()) as f64))
}

pub(super) fn absolute<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    let offset = args.get(1).map(|&offset| convert::to_int(offset, f64::trunc)).transpose()?;
    let time = match get_first_argument_or_now(ev, args)?.require_defined()? {
        text @ Operand::String(_) => AbsTime::parse(text.utf8()?).ok_or(Error)?,
        RelTime(seconds) => to_abs_time(Operand::Real(seconds))?,
        other => to_abs_time(other)?,
    };
    Ok(Operand::abs_time(AbsTime::new(time.seconds, offset.unwrap_or(time.offset.into()))))
}

pub(super) fn relative(operand: Operand<'_>) -> EvalResult<'_> {
    Ok(Operand::rel_time(match operand {
        Operand::String(_) => parse_rel_time(operand.utf8()?).ok_or(Error)?,
        Operand::Bool(_) => return Err(Error),
        _ => convert::to_real(operand)?,
    }))
}

pub(super) fn interval<'a>(ev: &mut Evaluator<'a>, seconds: Operand<'a>) -> EvalResult<'a> {
    let seconds = convert::to_int(seconds, f64::trunc)?;
    ev.allocate_string(format!("{}{}", if seconds < 0 { "-" } else { "" }, format_clock(seconds.unsigned_abs(), 1)))
}

/// The `get*` functions convert an absolute time to the local time zone, ignoring its own offset.
fn to_local_zone(time: Operand<'_>) -> EvalResult<'_, AbsTime> {
    if let Operand::AbsTime(seconds, _) = time { to_abs_time(Int(seconds)) } else { Err(Error) }
}

pub(super) fn get_calendar_field<T: Into<i64>>(time: Operand<'_>, field: fn(DateTime) -> T) -> EvalResult<'_> {
    Ok(Int(field(to_local_zone(time)?.civil()).into()))
}

pub(super) fn get_days(time: Operand<'_>) -> EvalResult<'_> {
    if let RelTime(seconds) = time { Ok(Int(seconds as i64 / DAY)) } else { Err(Error) }
}

/// Returns the time of day, or the relative time, in units of `unit` seconds, modulo `modulus`.
pub(super) fn get_clock_field(time: Operand<'_>, unit: i64, modulus: i64) -> EvalResult<'_> {
    let seconds = match time {
        RelTime(seconds) => seconds as i64,
        _ => to_local_zone(time).map(|local| (local.seconds + i64::from(local.offset)).rem_euclid(DAY))?,
    };
    Ok(Int(seconds / unit % modulus))
}

const CIVIL_FIELDS: [&str; 6] = ["Year", "Month", "Day", "Hours", "Minutes", "Seconds"];

pub(super) fn split<'a>(ev: &mut Evaluator<'a>, time: Operand<'a>) -> EvalResult<'a> {
    let ad = if let RelTime(seconds) = time { split_relative(seconds) } else { split_absolute(to_abs_time(time)?) };
    ev.spend(ad.len())?;
    Ok(ev.push_detached_ad(ad))
}

fn split_absolute(time: AbsTime) -> Ad {
    let datetime = time.civil();
    let fields_after_year =
        [datetime.month(), datetime.day(), datetime.hour(), datetime.minute(), datetime.second()].map(i64::from);
    let mut ad = Ad::new().with("Type", "AbsoluteTime");
    ad.extend(CIVIL_FIELDS.into_iter().zip([datetime.year().into()].into_iter().chain(fields_after_year)));
    ad.with("Offset", time.offset)
}

/// The sign is applied to the first non-zero field.
fn split_relative(seconds: f64) -> Ad {
    let whole_seconds = seconds.abs() as i64;
    let mut fields = [whole_seconds / DAY, whole_seconds / 3600 % 24, whole_seconds / 60 % 60];
    let mut rest = seconds.abs() % 60.0;
    match fields.iter_mut().find(|field| **field != 0) {
        Some(first) => *first *= seconds.signum() as i64,
        None => rest = seconds,
    }
    let mut ad = Ad::new().with("Type", "RelativeTime");
    ad.extend(["Days", "Hours", "Minutes"].into_iter().zip(fields));
    ad.with("Seconds", rest)
}

/// Builds a time from an ad in the format that `splitTime` returns.
fn assemble_time<'a>(ev: &mut Evaluator<'a>, frame_id: FrameId) -> Option<AbsTime> {
    let mut field = |name: &str| ev.get_ad(frame_id).get(name).and_then(|expr| ev.evaluate(expr, frame_id).int().ok());
    let [year, rest @ ..] = CIVIL_FIELDS.map(&mut field);
    let [month, day, hour, minute, second] = rest.map(|field| i8::try_from(field?).ok());
    let civil = DateTime::new(year?.try_into().ok()?, month?, day?, hour?, minute?, second?, 0).ok()?;
    AbsTime::from_civil(civil, field("Offset").and_then(|offset| Offset::from_seconds(offset.try_into().ok()?).ok()))
}

pub(super) fn format<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    let time = match get_first_argument_or_now(ev, args)? {
        Operand::Ad(frame_id) => assemble_time(ev, frame_id).ok_or(Error)?,
        other => to_abs_time(other)?,
    };
    let pattern = get_text_argument(args, 1, b"%c")?;
    // Field widths let a short pattern produce long output.
    ev.spend(2 * pattern.len())?;
    let text = strftime(time, pattern).map_err(|_| Error)?;
    ev.allocate_string(text)
}

fn strftime(time: AbsTime, pattern: &[u8]) -> Result<String, jiff::Error> {
    let instant = Timestamp::from_second(time.seconds)?;
    let offset = Offset::from_seconds(time.offset)?;
    // Only the system time zone has a name for `%Z`.
    let zone = Some(TimeZone::system()).filter(|zone| zone.to_offset(instant) == offset);
    let zoned = instant.to_zoned_datetime(zone.unwrap_or(TimeZone::fixed(offset)));
    BrokenDownTime::from(&zoned).to_string_with_config(&Config::new().custom(PosixCustom::new()).lenient(true), pattern)
}
