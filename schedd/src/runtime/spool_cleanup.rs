//! Deletes the spooled and staged files of jobs that have left the queue.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use kuntur_classad::Ad;
use kuntur_model::{Gang, JobId, to_node_ad};
use kuntur_sandbox::{OutputIndex, OutputStaging};
use kuntur_server::run_on_thread;
use tokio::sync::mpsc;

use super::event_loop::Input;
use crate::store::{Change, HistoryReader};
use crate::{Schedd, Users};

/// At startup, cleanup is repeated for this many of the most recently archived jobs.
const STARTUP_CLEANUP_JOB_COUNT: usize = 10_000;

pub(super) struct SpoolCleaner {
    pub users: Users,
    pub input_sender: mpsc::UnboundedSender<Input>,
}

impl SpoolCleaner {
    /// Deletes the spooled and staged files of the jobs that `committed_changes` archive.
    pub fn remove_spooled_files(&self, committed_changes: &[Change]) {
        let to_job_with_spooled_files = |change: &Change| match change {
            Change::ArchiveJob { id, ad, .. } if OutputStaging::may_need_cleanup(ad) => Some((*id, ad.clone())),
            _ => None,
        };
        let jobs: Vec<_> = committed_changes.iter().filter_map(to_job_with_spooled_files).collect();
        if !jobs.is_empty() {
            let users = self.users.clone();
            drop(run_on_thread(move || {
                for (id, job) in &jobs {
                    remove_job_files(&users, *id, job);
                }
            }));
        }
    }

    /// Deletes the [`OutputIndex`] of each cluster whose last job has left the queue.
    pub fn remove_output_indexes(&self, schedd: &Schedd, committed_changes: &[Change]) {
        let archived_jobs = committed_changes.iter().filter_map(|change| match change {
            Change::ArchiveJob { id, ad, .. } => Some((*id, &**ad)),
            _ => None,
        });
        remove_unused_indexes(&self.users, schedd, archived_jobs);
    }

    /// Repeats the cleanup of recently archived jobs. A crash may have interrupted it, or happened during the upload of
    /// a lost run.
    pub fn clean_up_after_restart(&self, store_path: PathBuf) {
        let users = self.users.clone();
        let input_sender = self.input_sender.clone();
        drop(run_on_thread(move || {
            let mut job_count = 0;
            let mut jobs_by_cluster = HashMap::new();
            HistoryReader::open(&store_path)?.scan(&[], |job| {
                if let Some(id) = JobId::from_ad(job) {
                    if OutputStaging::may_need_cleanup(job) {
                        remove_job_files(&users, id, job);
                    }
                    if OutputIndex::is_needed(job) {
                        jobs_by_cluster.entry(id.cluster).or_insert_with(|| (id, job.clone()));
                    }
                }
                job_count += 1;
                job_count < STARTUP_CLEANUP_JOB_COUNT
            })?;
            drop(input_sender.send(Input::Call(Box::new(move |schedd, _| {
                remove_unused_indexes(&users, schedd, jobs_by_cluster.values().map(|(id, job)| (*id, job)));
                Box::new(drop)
            }))));
            anyhow::Ok(())
        }));
    }
}

/// Deletes the [`OutputIndex`] of each cluster of `archived_jobs` that has no job in the queue.
fn remove_unused_indexes<'a>(users: &Users, schedd: &Schedd, archived_jobs: impl Iterator<Item = (JobId, &'a Ad)>) {
    let mut clusters = HashSet::new();
    let jobs: Vec<_> = archived_jobs
        .filter(|(id, job)| {
            clusters.insert(id.cluster) && schedd.get_progress(id.cluster).is_none() && OutputIndex::is_needed(job)
        })
        .map(|(id, job)| (id, job.clone()))
        .collect();
    if !jobs.is_empty() {
        let users = users.clone();
        drop(run_on_thread(move || {
            for (id, job) in jobs {
                _ = users.run_as_job_owner(&job, |spool| OutputIndex::new(id, &job, spool).remove_directory());
            }
        }));
    }
}

fn remove_job_files(users: &Users, id: JobId, job: &Ad) {
    let remove_files =
        |job: &Ad| _ = users.run_as_job_owner(job, |spool| OutputStaging::new(id, job, spool).remove_all());
    match Gang::from_ad(job) {
        Ok(Some(gang)) => {
            for node in 0..gang.max_size {
                remove_files(&to_node_ad(job, node));
            }
        }
        _ => remove_files(job),
    }
}
