//! The schedd's state machine. It performs no I/O and reads no clock.
//!
//! A job passes through `admission` into the `queue`, which the `negotiator` session advertises. A matched startd
//! fetches it under one of the `claims`, or several do if it is a `gang`. `job` has its status transitions, which
//! `policy` can trigger, and `query` serves readers.

mod admission;
pub(crate) mod batch;
mod claims;
mod dag;
mod disabled_users;
mod gang;
mod job;
mod negotiator;
mod policy;
mod query;
mod queue;
mod settings;

use std::collections::BTreeMap;
use std::time::Duration;

pub(crate) use admission::Admission;
pub(crate) use admission::formulas::fold_submission;
use admission::staging::StagedSubmission;
pub use admission::staging::{SubmissionId, SubmissionPhase};
pub(crate) use admission::submit::PreparedSubmission;
use admission::submit::ReservedClusterIds;
use anyhow::Result;
use claims::ClaimTable;
use claims::local::LocalMatches;
use claims::prefetch::PrefetchTable;
use claims::suspension::PendingResumes;
use claims::throttle::StartWindow;
use dag::DagJournals;
use gang::GangTable;
use gang::barrier::GangBarriers;
pub(crate) use job::derived::set_run_values;
use kuntur_config::Config;
use kuntur_model::{ClaimId, Now, RunId, StateMachine};
use kuntur_protocol::messages::{
    CommandId, CommandResult, LinkEvent, NegotiatorToSchedd, NegotiatorToStartd, ScheddToNegotiator, ScheddToStartd,
    StartdToSchedd,
};
use negotiator::NegotiatorSession;
use policy::schedule::PolicySchedule;
pub use query::listing::Listing;
pub(crate) use query::listing::QueryFilter;
pub(crate) use query::redaction::Redaction;
pub use query::selectors::derive_selectors;
pub(crate) use query::selectors::derive_statuses;
pub(crate) use queue::MIN_JOB_ID;
use queue::Queue;
use queue::stats::RunOutcomeCounts;
use settings::Settings;
pub(crate) use settings::TransferLimits;
pub use settings::{ScheddIdentity, check_config};

use crate::event_log::{Append, Record, Rotation};
use crate::store::{Change, StoredState};

/// A change of a connection, or a message on it. Client requests are method calls, because they return a response.
#[derive(Debug)]
pub enum Event {
    Negotiator(LinkEvent<NegotiatorToSchedd>),
    Startd(String, LinkEvent<StartdToSchedd>),
}

/// The effects of a batch of events, which the runtime applies in field order. Responses to calls are sent with the
/// messages.
///
/// If the commit fails, the runtime discards all effects, closes every connection and builds a new [`Schedd`].
#[derive(Debug, Default)]
pub struct Effects {
    pub changes: Vec<Change>,
    pub records: Vec<Record>,
    /// The files for `PER_JOB_HISTORY_DIR`.
    pub history_files: Vec<Append>,
    /// Each message is for the connection that is open when the batch is flushed.
    pub to_startds: Vec<(String, ScheddToStartd)>,
    pub to_negotiator: Vec<ScheddToNegotiator>,
    /// Matches for local universe jobs.
    pub to_local_startd: Vec<NegotiatorToStartd>,
    /// Commands to reload the configuration and pass it to [`Schedd::reconfigure`].
    pub reconfig_commands: Vec<CommandId>,
}

pub struct Schedd {
    identity: ScheddIdentity,
    settings: Settings,
    cluster_ids: ReservedClusterIds,
    staged_submissions: BTreeMap<SubmissionId, StagedSubmission>,
    queue: Queue,
    claims: ClaimTable,
    prefetches: PrefetchTable,
    barriers: GangBarriers,
    gangs: GangTable,
    pending_resumes: PendingResumes,
    dag_journals: DagJournals,
    negotiator: NegotiatorSession,
    schedule: PolicySchedule,
    local_matches: LocalMatches,
    outcome_counts: RunOutcomeCounts,
    start_window: StartWindow,
    /// The wall time at which the monotonic clock was zero. Tickets expire by the sum of both, which wall clock jumps
    /// do not affect.
    epoch: Duration,
    effects: Effects,
}

impl Schedd {
    /// Restores the state from `stored`. Stored runs stay current, with a new lease.
    pub fn new(identity: ScheddIdentity, config: Config, stored: StoredState, now: Now) -> Result<Schedd> {
        let settings = Settings::new(config)?;
        let mut queue = Queue::new(identity.uid_domain.clone());
        queue.disabled_users.extend(stored.disabled_users);
        let mut claims = ClaimTable::new(stored.closed_claims);
        let mut schedule = PolicySchedule::default();
        for cluster in stored.clusters {
            schedule.schedule_scan_if_needed(&cluster, &settings.rules);
            queue.add_jobs(cluster);
        }
        for (record, run) in stored.claims {
            queue.edit(run.id.job, |job| job.claim = Some(record.ticket.claim));
            claims.assign_run(claims.share_slot_ad(record), run, now.monotonic);
        }
        let mut schedd = Schedd {
            identity,
            settings,
            cluster_ids: ReservedClusterIds::starting_after(stored.last_cluster),
            staged_submissions: BTreeMap::new(),
            queue,
            claims,
            prefetches: PrefetchTable::default(),
            barriers: GangBarriers::default(),
            gangs: GangTable::default(),
            pending_resumes: PendingResumes::default(),
            dag_journals: DagJournals::default(),
            negotiator: NegotiatorSession::default(),
            schedule,
            local_matches: LocalMatches::default(),
            outcome_counts: RunOutcomeCounts::default(),
            start_window: StartWindow::default(),
            epoch: now.wall.saturating_sub(now.monotonic),
            effects: Effects::default(),
        };
        schedd.recover_staged_clusters(stored.staged_clusters, now);
        for (claim, runs) in stored.prefetched_runs {
            schedd.restore_prefetched_runs(claim, runs);
        }
        schedd.restore_gangs(stored.gangs, now);
        Ok(schedd)
    }

    fn get_ticket_time(&self, now: Now) -> i64 {
        (self.epoch + now.monotonic).as_secs() as i64
    }

    /// Replaces the settings if `config` is valid, and returns the response to the command.
    pub fn reconfigure(&mut self, command_id: CommandId, config: Result<Config>) -> ScheddToNegotiator {
        let response: CommandResult =
            config.and_then(Settings::new).map_err(|error| format!("{error:#}")).map(|settings| {
                self.settings = settings;
                if self.settings.rules.has_system_periodic_rules() {
                    for cluster in self.queue.cluster_ids() {
                        self.schedule.schedule_scan(cluster, Duration::ZERO);
                    }
                }
                self.settings.config.warnings().iter().map(ToString::to_string).collect()
            });
        ScheddToNegotiator::CommandResult(command_id, response)
    }

    /// Returns the current configuration.
    pub fn config(&self) -> &Config {
        &self.settings.config
    }

    pub(crate) fn get_event_log_rotation(&self) -> Rotation {
        self.settings.pool_files.rotation
    }

    pub(crate) fn get_transfer_limits(&self) -> TransferLimits {
        self.settings.transfer_limits
    }

    /// Returns each open claim and its run.
    pub fn runs(&self) -> impl Iterator<Item = (ClaimId, RunId)> {
        self.claims.iter().map(|claim| (claim.id(), claim.run.id))
    }

    /// Deletes expired closed claims and old history, but only in a commit that is needed anyway.
    fn collect_garbage(&mut self, now: Now) {
        let ticket_time = self.get_ticket_time(now);
        let changes = &mut self.effects.changes;
        if changes.is_empty() {
            return;
        }
        changes.extend(self.claims.remove_expired_closed_claims(ticket_time).map(Change::DeleteClosedClaim));
        let archived_count = changes.iter().filter(|change| matches!(change, Change::ArchiveJob { .. })).count();
        if archived_count > 0 {
            // Trim twice as fast as the history grows, so that a lowered limit is reached without a long commit.
            let max_deleted = 2 * archived_count as i64;
            changes.push(Change::TrimHistory { keep_count: self.settings.max_history_jobs, max_deleted });
        }
    }
}

impl StateMachine for Schedd {
    type Event = Event;
    type Effects = Effects;

    fn handle(&mut self, event: Event, now: Now) {
        match event {
            Event::Negotiator(event) => self.handle_negotiator_event(event, now),
            Event::Startd(startd, event) => self.handle_startd_event(&startd, event, now),
        }
    }

    fn flush(&mut self, now: Now) -> Effects {
        while let Some(claim) = self.claims.pop_expired_claim(now.monotonic) {
            self.handle_claim_loss(claim, "its lease expired without a message from its machine", now);
        }
        self.expire_pending_resumes(now);
        self.expire_replacement_timeouts(now);
        self.run_due_policy_tasks(now);
        self.reject_obsolete_barriers(now);
        self.match_local_jobs(now);
        self.flush_dag_journals(now);
        self.flush_prefetches(now);
        self.collect_garbage(now);
        self.start_window.expire(now);
        self.send_queue_update(now);
        std::mem::take(&mut self.effects)
    }

    fn next_deadline(&self) -> Option<Duration> {
        let deadlines = [
            self.claims.next_deadline(),
            self.prefetches.next_deadline(),
            self.pending_resumes.next_deadline(),
            self.negotiator.next_deadline(),
            self.schedule.next_deadline(),
            self.local_matches.next_deadline(),
            self.gangs.next_deadline(),
            self.start_window.next_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }
}
