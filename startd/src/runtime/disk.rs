//! Monitoring the disk usage of a scratch directory.

use std::convert::Infallible;
use std::path::Path;
use std::time::{Duration, Instant};

use kuntur_server::run_on_thread;

use crate::starter::scratch;

pub const INITIAL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(15);
/// The interval is at least this multiple of the previous scan's duration, which bounds the cost of large directories.
const MIN_INTERVAL_TO_SCAN_RATIO: u32 = 50;

pub async fn measure_used_kib(directory: &Path) -> u64 {
    let directory = directory.to_owned();
    run_on_thread(move || scratch::measure_used_bytes(&directory)).await.flatten().unwrap_or(0) / 1024
}

/// Passes the usage of `directory` in KiB to `report`, at growing intervals.
pub async fn measure_repeatedly(directory: &Path, report: impl Fn(u64)) -> Infallible {
    let mut interval = INITIAL_INTERVAL;
    let mut scan_duration = Duration::ZERO;
    loop {
        tokio::time::sleep(interval.max(scan_duration * MIN_INTERVAL_TO_SCAN_RATIO)).await;
        let start_time = Instant::now();
        report(measure_used_kib(directory).await);
        scan_duration = start_time.elapsed();
        interval = MAX_INTERVAL.min(interval * 2);
    }
}
