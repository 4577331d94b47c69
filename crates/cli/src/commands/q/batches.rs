//! The queue with a row for each batch: a user's jobs of one batch name, or else a cluster.

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};
use kuntur_classad::Ad;
use kuntur_model::dag::attr as dag_attr;
use kuntur_model::{JobId, JobStatus};

use super::totals::{StatusCounts, Totals};
use crate::output::Align::{Left, Right};
use crate::output::{Job, Table, View};

pub struct BatchView {
    /// Keyed by owner and batch name, in the order of their first jobs.
    batches: IndexMap<(String, String), Batch>,
    /// True if the query returns every queued job of a cluster. Only then can missing jobs be counted as done.
    has_complete_clusters: bool,
    totals: Totals,
}

struct Batch {
    submitted: String,
    first: JobId,
    last: JobId,
    counts: StatusCounts,
    /// The number of jobs that its clusters were submitted with.
    size: usize,
    /// The done nodes and all nodes of its outermost DAG jobs, which replace the counts of done jobs and all jobs.
    node_counts: Option<[usize; 2]>,
    /// The distinct `WaitingCode` values of its jobs.
    waiting_codes: IndexSet<String>,
}

impl BatchView {
    pub fn new(has_complete_clusters: bool, totals: Totals) -> BatchView {
        BatchView { batches: IndexMap::new(), has_complete_clusters, totals }
    }
}

impl View for BatchView {
    fn add(&mut self, ad: &Ad) -> Result<()> {
        let job_count = self.totals.record_job(ad);
        let job = Job(ad);
        let id = Job(ad).id();
        let name = job.batch_name().unwrap_or_else(|| format!("ID: {}", id.cluster));
        let new_batch = || Batch {
            submitted: job.submitted().to_string(),
            first: id,
            last: id,
            counts: StatusCounts::default(),
            size: 0,
            node_counts: None,
            waiting_codes: IndexSet::new(),
        };
        let batch = self.batches.entry((job.owner(), name)).or_insert_with(new_batch);
        if ad.contains(&*dag_attr::DAG_NODES_TOTAL) && batch.add_dag_job(ad) {
            return Ok(());
        }
        if batch.counts.total() == 0 {
            batch.first = id;
        }
        if batch.first == id || batch.last.cluster != id.cluster {
            batch.size = batch.size.saturating_add(job.cluster_size().unwrap_or(0));
        }
        batch.last = batch.last.max(if self.totals.is_grouped { job.last_id_in_group() } else { id });
        batch.counts.add(ad, job_count);
        if self.totals.shows_reasons() {
            batch.waiting_codes.extend(job.waiting_code());
        }
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let any_held = self.totals.counts().get(JobStatus::Held) > 0;
        let headings = ["OWNER", "BATCH_NAME", "SUBMITTED", "DONE", "RUN", "IDLE", "HOLD", "TOTAL", "JOB_IDS", "WHY"];
        let aligns = [Left, Left, Right, Right, Right, Right, Right, Right, Left, Left];
        let is_shown = |column: &usize| match headings[*column] {
            "HOLD" => any_held,
            "WHY" => self.batches.values().any(|batch| !batch.waiting_codes.is_empty()),
            _ => true,
        };
        let columns: Vec<usize> = (0..headings.len()).filter(is_shown).collect();
        let mut table = Table::new(columns.iter().map(|&column| (headings[column], aligns[column])));
        for ((owner, name), batch) in &self.batches {
            let [done, run, idle, hold, total] = batch
                .get_column_counts(self.has_complete_clusters)
                .map(|count| if count == 0 { "_".into() } else { count.to_string() });
            let reasons = batch.waiting_codes.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
            let cells =
                [owner, name, &batch.submitted, &done, &run, &idle, &hold, &total, &batch.format_job_ids(), &reasons];
            table.add_cells(columns.iter().map(|&column| cells[column]))?;
        }
        Ok(self.totals.write(table.finish()?)?)
    }
}

impl Batch {
    /// Returns true if the DAG job is running, so that only its node jobs are shown.
    fn add_dag_job(&mut self, job: &Ad) -> bool {
        if !job.contains(&*dag_attr::DAGMAN_JOB_ID) {
            let names = [&*dag_attr::DAG_NODES_DONE, &*dag_attr::DAG_NODES_TOTAL];
            for (count, name) in self.node_counts.get_or_insert_default().iter_mut().zip(names) {
                *count = count.saturating_add(job.int(name).and_then(|count| count.try_into().ok()).unwrap_or(0));
            }
        }
        JobStatus::from_ad(job) == Some(JobStatus::Running)
    }

    /// Returns the counts of done, running or suspended, idle, held and all jobs.
    fn get_column_counts(&self, has_complete_clusters: bool) -> [usize; 5] {
        let total = self.size.max(self.counts.total());
        let departed_count = if has_complete_clusters { total - self.counts.total() } else { 0 };
        let count = |status| self.counts.get(status);
        let done_count = departed_count + count(JobStatus::Completed) + count(JobStatus::Removed);
        let [done_count, total] = self.node_counts.unwrap_or([done_count, total]);
        [done_count, self.counts.running_or_suspended(), count(JobStatus::Idle), count(JobStatus::Held), total]
    }

    fn format_job_ids(&self) -> String {
        match (self.first, self.last) {
            (first, last) if first == last => first.to_string(),
            (first, last) if first.cluster == last.cluster => format!("{first}-{}", last.proc),
            (first, last) => format!("{first} ... {last}"),
        }
    }
}
