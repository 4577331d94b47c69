//! Unit conversion and rounding for the report.

use std::time::Duration;

pub fn round_to_hundredths(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}

pub fn to_seconds(time: Duration) -> f64 {
    round_to_hundredths(time.as_secs_f64())
}

pub fn to_milliseconds(time: Duration) -> f64 {
    round_to_hundredths(time.as_secs_f64() * 1000.0)
}

pub fn to_mebibytes(bytes: u64) -> f64 {
    round_to_hundredths(bytes as f64 / f64::from(1 << 20))
}

/// Returns the nearest-rank percentile of `times`, in milliseconds.
pub fn get_percentile(times: &mut [Duration], percent: usize) -> f64 {
    times.sort();
    to_milliseconds(times[(times.len() * percent).div_ceil(100) - 1])
}
