//! The queue with a row for each job.

use std::fmt::Display;

use anyhow::Result;
use kuntur_classad::Ad;

use super::totals::Totals;
use crate::output::Align::{Left, Right};
use crate::output::{Job, Table, View, text};

#[derive(Clone, Copy, PartialEq)]
pub enum Columns {
    Standard,
    /// The standard columns, and each job's `WaitingCode`.
    WithReasons,
    Held,
    Running,
}

pub struct JobListView {
    columns: Columns,
    table: Table,
    totals: Totals,
}

impl JobListView {
    pub fn new(columns: Columns, owner_heading: &'static str, mut totals: Totals) -> JobListView {
        let submitted = ("SUBMITTED", Right);
        let run_time = ("RUN_TIME", Right);
        let remaining_columns = match columns {
            Columns::Standard | Columns::WithReasons => {
                let reason = (columns == Columns::WithReasons).then_some(("WHY", Left));
                let leading_columns = [submitted, run_time, ("ST", Left), ("PRI", Right), ("SIZE", Right)];
                leading_columns.into_iter().chain(reason).chain([("CMD", Left)]).collect()
            }
            Columns::Held => vec![("HELD_SINCE", Right), ("CODE/SUB", Right), ("HOLD_REASON", Left)],
            Columns::Running => vec![submitted, run_time, ("HOST(S)", Left)],
        };
        totals.legend = (columns == Columns::WithReasons)
            .then_some("PRI is job priority: higher runs first among one user's jobs.");
        JobListView {
            columns,
            table: Table::new([(" ID", Left), (owner_heading, Left)].into_iter().chain(remaining_columns)),
            totals,
        }
    }
}

impl View for JobListView {
    fn add(&mut self, ad: &Ad) -> Result<()> {
        self.totals.record_job(ad);
        let job = Job(ad);
        let id = &job.padded_id();
        let owner = &job.owner();
        let table = &mut self.table;
        Ok(match self.columns {
            Columns::Standard | Columns::WithReasons => {
                let status = &job.status_letter();
                let priority = &job.priority();
                let leading_columns: [&dyn Display; 7] =
                    [id, owner, &job.submitted(), &job.run_time(), status, priority, &job.size()];
                let reason = (self.columns == Columns::WithReasons).then(|| job.waiting_code().unwrap_or("_".into()));
                let reason = reason.as_ref().map(|reason| reason as &dyn Display);
                table.add_cells(leading_columns.into_iter().chain(reason).chain([&job.command() as &dyn Display]))
            }
            Columns::Held => table.add_row(&[
                id,
                owner,
                &text::format_date(job.status_entry_time()),
                &job.hold_code(),
                &job.hold_reason(),
            ]),
            Columns::Running => {
                table.add_row(&[id, owner, &job.submitted(), &job.run_time(), &job.slot().unwrap_or_default()])
            }
        }?)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(self.totals.write(self.table.finish()?)?)
    }
}
