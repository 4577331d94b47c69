//! Measures the use of GPUs with `nvidia-smi`.

use anyhow::Result;
use kuntur_config::Config;

use super::input::EventSender;
use super::nvidia::CSV_FORMAT;
use super::task::Task;
use super::tool::Tool;
use crate::{Event, GpuMeasurement};

const USAGE_QUERY: &str = "--query-gpu=uuid,utilization.gpu,memory.used";

pub struct GpuMonitor {
    smi: Tool,
    measurement: Option<Task>,
}

impl GpuMonitor {
    /// Returns `None` if `NVIDIA_SMI` is not installed.
    pub fn from_config(config: &Config) -> Result<Option<GpuMonitor>> {
        Ok(Tool::from_knob(config, "NVIDIA_SMI")?.map(|smi| GpuMonitor { smi, measurement: None }))
    }

    /// Sends `Event::GpusMeasured` once the tool has succeeded. Does nothing while a previous call is in progress.
    pub fn start_measurement(&mut self, event_sender: EventSender) {
        if self.measurement.as_ref().is_some_and(|task| !task.is_finished()) {
            return;
        }
        let smi = self.smi.clone();
        self.measurement = Some(Task::spawn(async move {
            match smi.run(&[USAGE_QUERY, CSV_FORMAT]).await {
                Ok(output) => {
                    event_sender.send_event(Event::GpusMeasured(output.lines().flat_map(parse_line).collect()))
                }
                Err(error) => tracing::debug!("cannot measure the GPUs: {error:#}"),
            }
        }));
    }
}

/// Returns `None` for a card that lacks a value, as one in MIG mode does.
fn parse_line(line: &str) -> Option<GpuMeasurement> {
    let [uuid, percentage, memory_mib] = line.split(',').map(str::trim).collect::<Vec<_>>().try_into().ok()?;
    Some(GpuMeasurement {
        uuid: uuid.strip_prefix("GPU-")?.to_owned(),
        utilization: f64::from(percentage.parse::<u8>().ok()?) / 100.0,
        memory_mib: memory_mib.parse().ok()?,
    })
}
