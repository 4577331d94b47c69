//! The sizes of a job that has not run yet, which formulas such as `request_memory = ImageSize / 1024` read.

use kuntur_config::Error;
use kuntur_model::attr;

use super::resources::{self, KIB};
use super::{executable, transfer};
use crate::commands::{self, Command};
use crate::job::JobBuilder;

pub fn set_image_size(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let executable_kib = to_kib(executable::measure_executable(job)?);
    let image_kib = get_size_kib(job, commands::IMAGE_SIZE)?.unwrap_or(executable_kib);
    job.set("ExecutableSize", executable_kib);
    job.set(&*attr::IMAGE_SIZE, image_kib);
    Ok(())
}

pub fn set_disk_usage(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let total_kib = to_kib(executable::measure_executable(job)? + transfer::measure_inputs(job)?);
    let disk_kib = get_size_kib(job, commands::DISK_USAGE)?.unwrap_or(total_kib.max(1));
    job.set("TransferInputSizeMB", total_kib / 1024);
    job.set("DiskUsage", disk_kib);
    Ok(())
}

fn to_kib(bytes: u64) -> i64 {
    bytes.div_ceil(1024) as i64
}

/// A value that is not a size gets only a warning, because it may be a variable such as `image_size = 224x224`.
fn get_size_kib(job: &mut JobBuilder<'_>, command: Command) -> Result<Option<i64>, Error> {
    let Some(value) = job.get_value(command)? else { return Ok(None) };
    let size_kib = resources::parse_fixed_size(&value, KIB).ok();
    if size_kib.is_none() {
        job.warn(&value, "this has no effect as a command, because it is not a size");
    }
    Ok(size_kib)
}
