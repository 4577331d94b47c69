//! The records of all jobs that the administrator has asked for: `EVENT_LOG` and `PER_JOB_HISTORY_DIR`.

use kuntur_classad::Ad;
use kuntur_model::event_log::Event;
use kuntur_model::{JobId, Now};

use super::derived::set_run_values;
use crate::event_log::{Append, Record};
use crate::state::{Redaction, Schedd};

impl Schedd {
    pub(super) fn log_pool_event(&mut self, id: JobId, build_event: impl Fn(&Ad) -> Event, now: Now) {
        if let Some((log, format)) = &self.settings.pool_files.event_log {
            let event = build_event(&self.queue.get_job(id).ad);
            self.effects.records.push(Record::for_pool_log(log, *format, id, now.unix(), event));
        }
    }

    /// Exports the final `ad` of job `id` as another user would see it.
    pub(super) fn export_history_ad(&mut self, id: JobId, ad: &Ad) {
        if let Some(directory) = &self.settings.pool_files.history_directory {
            let mut ad = Redaction::for_other_users().redact_job(ad).expect("a job's ad has a base");
            set_run_values(&mut ad);
            self.effects.history_files.push(Append::from_history_ad(directory, id, &ad));
        }
    }
}
