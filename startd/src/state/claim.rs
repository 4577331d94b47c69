//! A claim's life cycle: wait for resources, request a job, run it, report the result, and request the next.

use std::sync::Arc;
use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_model::{
    ClaimId, ClaimInfo, ClaimStage, ConcurrencyLimits, DisruptionBudget, Now, PlacementInfo, PreemptionReason, Refusal,
    RunId, attr,
};
use kuntur_protocol::messages;
use kuntur_protocol::messages::{ClaimEnd, Match, ResourceUsage, RunOutcome, StartdToSchedd, VacateMode};
use nix::sys::signal::Signal;

use super::Effect;
use super::prefetch::PrefetchQueue;
use super::run::{KillPolicy, LEASE_EXPIRED, Lease, Run, build_eviction};
use super::slot::{SUSPENDED, SlotStatus};
use super::slots::ClaimAllocation;

/// A run's lease starts at the last acknowledged message to the schedd, and may be as short as 10 s.
const GANG_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
const SUSPENDED_FOR_RANK: &str = "the machine's RANK prefers another job, and SUSPEND_VICTIMS is true";

pub struct Claim {
    /// The part that is reported to the negotiator.
    pub record: messages::Claim,
    pub phase: ClaimPhase,
    pub prefetch: PrefetchQueue,
    pub allocation: ClaimAllocation,
    /// The current job, or else the previous or the matched one.
    pub job: Arc<Ad>,
    /// The monotonic time at which it was bound to its slot.
    pub bound_at: Duration,
    /// The claim that last preempted this one.
    pub preempted_by: Option<(ClaimId, PreemptionReason)>,
    pub release_reason: Option<ReleaseReason>,
    /// The eviction reason to report if the rebalancer is moving its job.
    pub move_reason: Option<String>,
    /// Whether its job has been signalled to vacate, which is irreversible.
    pub was_signalled: bool,
    /// Whether one of its victims has been signalled.
    pub has_signalled_victim: bool,
    /// Whether it is a gang member whose other members may still be rejected.
    pub is_tentative: bool,
    /// When it last sent a message that the schedd may answer with a `Run`. The run's lease starts at this time.
    last_request_at: Duration,
    /// When it sends its next heartbeat while it waits for its gang.
    next_gang_heartbeat_at: Duration,
}

/// Why a claim must be released, independently of any preempting claim.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReleaseReason {
    /// The owner's `PREEMPT` expression became true.
    Preempt,
    Vacate(VacateMode),
}

/// The claim's state in the protocol with its schedd.
pub enum ClaimPhase {
    /// It has not had a job. It requests one once it is bound, and ends unused at `deadline`.
    Matched {
        ticket: String,
        /// Once bound: its slot's ad and the ad that was offered.
        slot: Option<(Ad, Ad)>,
        deadline: Duration,
    },
    Running(Run),
    /// All processes have exited, and the schedd has not yet acknowledged the result.
    Reporting {
        run: RunId,
        outcome: RunOutcome,
        usage: ResourceUsage,
        accepts_next_job: bool,
        lease: Lease,
    },
}

/// The timer of a claim that has expired.
pub enum ClaimTimer {
    LeaseRenewal,
    GangHeartbeat,
    Kill,
    Expiry,
}

impl Claim {
    pub fn new(matched: Match, allocation: ClaimAllocation, slot: String, now: Now) -> Claim {
        let Match {
            claim: id,
            schedd,
            submitter,
            slot: parent_slot,
            job_id,
            job,
            ticket,
            valid_for,
            gang_position,
            ..
        } = matched;
        let limits = ConcurrencyLimits::from_ad(&job);
        let placement = PlacementInfo::from_ad(&job);
        let info = ClaimInfo { stage: ClaimStage::Waiting, limits, placement, ..ClaimInfo::default() };
        Claim {
            record: messages::Claim {
                id,
                schedd,
                submitter,
                parent_slot,
                slot,
                job: Some(job_id),
                info,
                gang_position,
            },
            phase: ClaimPhase::Matched { ticket, slot: None, deadline: now.monotonic.saturating_add(valid_for) },
            prefetch: PrefetchQueue::default(),
            allocation,
            job: Arc::new(job),
            bound_at: now.monotonic,
            preempted_by: None,
            release_reason: None,
            move_reason: None,
            was_signalled: false,
            has_signalled_victim: false,
            is_tentative: gang_position.is_some(),
            last_request_at: now.monotonic,
            next_gang_heartbeat_at: now.monotonic + GANG_HEARTBEAT_INTERVAL,
        }
    }

    pub fn stage(&self) -> ClaimStage {
        self.record.info.stage
    }

    pub fn parent_slot(&self) -> &str {
        &self.record.parent_slot
    }

    pub fn slot(&self) -> &str {
        &self.record.slot
    }

    pub fn has_victim(&self, victim: ClaimId) -> bool {
        self.record.info.victims.iter().any(|(id, _)| *id == victim)
    }

    pub fn run(&self) -> Option<&Run> {
        if let ClaimPhase::Running(run) = &self.phase { Some(run) } else { None }
    }

    pub fn run_mut(&mut self) -> Option<&mut Run> {
        if let ClaimPhase::Running(run) = &mut self.phase { Some(run) } else { None }
    }

    /// Returns the job's ad for the owner's policy, with the usage of its run.
    pub fn get_measured_job(&self) -> &Ad {
        self.run().and_then(|run| run.usage.as_ref()?.job.as_ref()).unwrap_or(&self.job)
    }

    /// Returns the run that is executing or being reported.
    pub fn run_id(&self) -> Option<RunId> {
        match &self.phase {
            ClaimPhase::Matched { .. } => None,
            ClaimPhase::Running(Run { id: run, .. }) | ClaimPhase::Reporting { run, .. } => Some(*run),
        }
    }

    /// Returns true if it is bound to its slot and waits for the other gang members.
    pub fn is_waiting_for_gang(&self) -> bool {
        self.record.gang_position.is_some() && matches!(self.phase, ClaimPhase::Matched { slot: Some(_), .. })
    }

    /// Makes a gang member that is preempted before its gang has started expire at the next flush.
    pub fn expire_if_preempted_gang_member(&mut self) {
        let must_end = self.is_waiting_for_gang() && self.stage() != ClaimStage::Running;
        if must_end && let ClaimPhase::Matched { deadline, .. } = &mut self.phase {
            *deadline = Duration::ZERO;
        }
    }

    /// Replaces the ticket and its deadline, and resends the job request if the claim is bound.
    pub fn renew_ticket(&mut self, new_ticket: String, new_deadline: Duration, effects: &mut Vec<Effect>) {
        if let ClaimPhase::Matched { ticket, deadline, .. } = &mut self.phase {
            *ticket = new_ticket;
            *deadline = new_deadline;
            self.is_tentative = false;
            self.expire_if_preempted_gang_member();
            // The response to the previous request may be in transit, so the lease must still start at that request.
            self.report_state(self.last_request_at, effects);
        }
    }

    pub fn get_status(&self) -> SlotStatus {
        let is_leaving = self.stage() == ClaimStage::Leaving;
        match self.run() {
            None if is_leaving => ("Preempting", "Vacating"),
            None => ("Claimed", "Idle"),
            Some(run) if self.was_signalled && run.get_kill_time().is_none() => ("Preempting", "Killing"),
            Some(_) if self.was_signalled => ("Preempting", "Vacating"),
            Some(run) if run.is_stopped => ("Claimed", SUSPENDED),
            Some(_) if is_leaving => ("Claimed", "Retiring"),
            Some(_) => ("Claimed", "Busy"),
        }
    }

    /// Updates the claim info for a job that starts at `now`. Returns true if the change affects preemption or
    /// affinity.
    pub fn update_job_info(&mut self, rank: f64, now: Now) -> bool {
        let job = &self.job;
        let info = &mut self.record.info;
        let priority = Some(get_job_priority(job));
        let budget = DisruptionBudget::from_ad(job);
        let placement = PlacementInfo::from_ad(job);
        // With a time limit, each new job changes the claim's expected end.
        let has_new_placement = placement != info.placement || placement.time_limit.is_some();
        let has_changed =
            has_new_placement || (rank, priority, &budget) != (info.rank, info.job_priority, &info.disruption_budget);
        info.placement = placement;
        info.rank = rank;
        info.job_priority = priority;
        info.disruption_budget = budget;
        info.started = now.unix();
        info.protected_until = now.unix().saturating_add(job.int(&*attr::PRIORITY_GRACE).unwrap_or(0));
        has_changed
    }

    /// Schedules an evaluation of the owner's policy for the next flush.
    pub fn request_policy_evaluation(&mut self) {
        if let Some(run) = self.run_mut() {
            run.next_policy_evaluation_at = Some(Duration::ZERO);
        }
    }

    /// Sends the claim's current state to the schedd.
    pub fn report_state(&mut self, now: Duration, effects: &mut Vec<Effect>) {
        let claim = self.record.id;
        let message = match &self.phase {
            ClaimPhase::Matched { ticket, slot: Some((slot, offered)), .. } => {
                StartdToSchedd::Fetch { claim, ticket: ticket.clone(), slot: slot.clone(), offered: offered.clone() }
            }
            ClaimPhase::Running(run) if run.has_started() && run.has_exited => {
                StartdToSchedd::Exited { claim, run: run.id }
            }
            ClaimPhase::Running(run) if run.has_started() => StartdToSchedd::Started { claim, run: run.id },
            ClaimPhase::Matched { .. } | ClaimPhase::Running(_) => return,
            &ClaimPhase::Reporting { run, ref outcome, usage, accepts_next_job, .. } => {
                StartdToSchedd::Ended { claim, run, outcome: outcome.clone(), usage, accepts_next_job }
            }
        };
        self.last_request_at = now;
        effects.push(Effect::ToSchedd(self.record.schedd.clone(), message));
        self.repeat_suspension_report(effects);
    }

    /// Sends `Suspended` if the machine has suspended the run.
    pub fn repeat_suspension_report(&self, effects: &mut Vec<Effect>) {
        if self.run().and_then(Run::get_machine_suspension).is_some() {
            self.report_suspension(effects);
        }
    }

    fn report_suspension(&self, effects: &mut Vec<Effect>) {
        if let Some(run) = self.run().filter(|run| run.has_started()) {
            let reason = run.get_machine_suspension().map(str::to_owned);
            let message = StartdToSchedd::Suspended { claim: self.record.id, run: run.id, reason };
            effects.push(Effect::ToSchedd(self.record.schedd.clone(), message));
        }
    }

    /// Records that the claim is bound to the slot with `ad`, and requests its first job.
    pub fn request_first_job(&mut self, ad: Ad, offered: Ad, now: Duration, effects: &mut Vec<Effect>) {
        if let ClaimPhase::Matched { slot, .. } = &mut self.phase {
            *slot = Some((ad, offered));
            self.bound_at = now;
            self.report_state(now, effects);
        }
    }

    /// Records the run that the schedd sent. The error is the reason why it must not be started.
    pub fn accept_run(&mut self, id: RunId, lease: Duration, now: Duration) -> Result<(), String> {
        let is_unrequested = matches!(self.phase, ClaimPhase::Reporting { accepts_next_job: false, .. });
        let lease = Lease { duration: lease, start: self.last_request_at, last_attempt_at: self.last_request_at };
        self.phase = ClaimPhase::Running(Run::new(id, lease, now));
        self.prefetch.open();
        self.record.job = None;
        if is_unrequested {
            Err("the claim accepts no more jobs".to_owned())
        } else if self.stage() != ClaimStage::Running {
            Err("the claim is being released".to_owned())
        } else if lease.get_kill_time() <= now {
            Err("the job's lease expired before it arrived".to_owned())
        } else {
            Ok(())
        }
    }

    pub fn record_start(&mut self, now: Duration, effects: &mut Vec<Effect>) {
        if let Some(run) = self.run_mut() {
            run.started_at = Some(now);
            self.report_state(now, effects);
        }
    }

    pub fn record_exit(&mut self, now: Duration, effects: &mut Vec<Effect>) {
        if let Some(run) = self.run_mut() {
            run.has_exited = true;
            self.report_state(now, effects);
        }
    }

    /// Sends `SIGSTOP` or `SIGCONT` if the run's suspension state must change. An evicted run is resumed so that it can
    /// handle its signal.
    pub fn reconcile_suspension(&mut self, now: Duration, effects: &mut Vec<Effect>) {
        let is_preempted = self.stage() == ClaimStage::Suspended;
        let Some(run) = self.run_mut().filter(|run| run.get_kill_time().is_some()) else { return };
        let reason = run.owner_suspension.as_deref().or(is_preempted.then_some(SUSPENDED_FOR_RANK));
        let reason = reason.filter(|_| run.eviction.is_none());
        let must_stop = reason.is_some() || (run.is_suspended_by_user && run.eviction.is_none());
        let has_new_reason = reason != run.get_machine_suspension();
        if has_new_reason {
            run.set_machine_suspension(reason.map(str::to_owned), now);
        }
        if std::mem::replace(&mut run.is_stopped, must_stop) != must_stop {
            self.send_signal(if must_stop { Signal::SIGSTOP } else { Signal::SIGCONT }, effects);
        }
        if has_new_reason {
            self.report_suspension(effects);
        }
    }

    pub fn evict(&mut self, outcome: RunOutcome, kill_policy: KillPolicy, now: Duration, effects: &mut Vec<Effect>) {
        if let Some(signal) = self.run_mut().and_then(|run| run.evict(outcome, kill_policy, now)) {
            self.send_signal(signal, effects);
        }
    }

    fn send_signal(&self, signal: Signal, effects: &mut Vec<Effect>) {
        effects.push(Effect::Signal { claim: self.record.id, signal: signal as i32 });
    }

    /// Records that all of the run's processes have exited. `can_reuse_claim` is whether the machine allows another
    /// job.
    pub fn record_end(&mut self, outcome: RunOutcome, mut usage: ResourceUsage, can_reuse_claim: bool) {
        let Some(run) = self.run_mut() else { return };
        let accepts_next_job =
            can_reuse_claim && !matches!(outcome, RunOutcome::Refused { .. } | RunOutcome::Evicted { .. });
        let outcome = match (run.eviction.take(), outcome) {
            // A job that exits after an eviction signal has not completed.
            (Some(eviction), RunOutcome::Exited(_) | RunOutcome::Signalled(_)) if !run.has_exited => eviction.outcome,
            (Some(eviction), RunOutcome::Evicted { .. }) if run.has_exited => eviction.outcome,
            (_, outcome) => outcome,
        };
        if let Some(measured_usage) = &run.usage {
            measured_usage.add_to_final_usage(&mut usage);
        }
        self.phase = ClaimPhase::Reporting { run: run.id, outcome, usage, accepts_next_job, lease: run.lease };
    }

    /// Renews the lease, given that the schedd has received a message that was sent at `sent_at`.
    pub fn renew_lease(&mut self, sent_at: Duration) {
        match &mut self.phase {
            ClaimPhase::Running(Run { lease, .. }) | ClaimPhase::Reporting { lease, .. } => {
                lease.start = lease.start.max(sent_at)
            }
            ClaimPhase::Matched { .. } => self.last_request_at = self.last_request_at.max(sent_at),
        }
    }

    /// Returns the `ClaimEnd` for releasing the claim now. `reason` is used only if it never had a job.
    pub fn to_claim_end(&self, reason: impl Into<Refusal>) -> ClaimEnd {
        if self.run_id().is_some() { ClaimEnd::Served } else { ClaimEnd::Unused(reason.into()) }
    }

    /// Returns the time of the claim's next timer or policy evaluation.
    pub fn next_deadline(&self) -> Duration {
        match &self.phase {
            ClaimPhase::Matched { deadline, .. } if self.is_waiting_for_gang() => {
                self.next_gang_heartbeat_at.min(*deadline)
            }
            ClaimPhase::Matched { deadline, .. } => *deadline,
            ClaimPhase::Reporting { lease, .. } => lease.get_renewal_time().min(lease.get_expiry_time()),
            ClaimPhase::Running(run) => [run.get_kill_time(), run.next_policy_evaluation_at]
                .into_iter()
                .flatten()
                .fold(run.lease.get_renewal_time(), Duration::min),
        }
    }

    /// Returns one timer that has expired at `now`, if any.
    pub fn poll_timer(&mut self, now: Duration, effects: &mut Vec<Effect>) -> Option<ClaimTimer> {
        let needs_heartbeat = self.is_waiting_for_gang() && self.next_gang_heartbeat_at <= now;
        let lease = match &mut self.phase {
            ClaimPhase::Running(run) if run.get_kill_time().is_some_and(|time| time <= now) => {
                self.evict(build_eviction(LEASE_EXPIRED, None), KillPolicy::IMMEDIATE, now, effects);
                return Some(ClaimTimer::Kill);
            }
            ClaimPhase::Running(run) => &mut run.lease,
            ClaimPhase::Reporting { lease, .. } if now < lease.get_expiry_time() => lease,
            ClaimPhase::Matched { deadline, .. } if now < *deadline => {
                return needs_heartbeat.then(|| {
                    self.next_gang_heartbeat_at = now + GANG_HEARTBEAT_INTERVAL;
                    ClaimTimer::GangHeartbeat
                });
            }
            _ => return Some(ClaimTimer::Expiry),
        };
        (lease.get_renewal_time() <= now).then(|| {
            lease.last_attempt_at = now;
            ClaimTimer::LeaseRenewal
        })
    }
}

pub fn get_job_priority(job: &Ad) -> i32 {
    job.int(&*attr::JOB_PRIO).unwrap_or(0).clamp(i32::MIN.into(), i32::MAX.into()) as i32
}
