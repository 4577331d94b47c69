//! Records the simulated processes, and checks the pool's invariants against that record.

mod caps;
mod final_state;
mod gangs;
mod matches;
mod queue;
mod shares;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_model::{
    AffinityKind, ClaimId, ConcurrencyLimits, Gang, GangFailurePolicy, JobId, JobStatus, MemberLossAction,
    PlacementInfo, PreemptionReason, attr, get_submitter,
};
use kuntur_protocol::messages::{RunOutcome, StartdToSchedd};
use kuntur_schedd::store::Change;
use nix::sys::signal::Signal;

pub use self::caps::Caps;
use self::caps::Charge;
pub use self::gangs::GangNode;
use self::matches::MatchHistory;
use self::queue::QueueAudit;
pub use self::shares::ShareOutcome;
use crate::Host;

/// Identifies a job across schedds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GlobalJobId {
    pub schedd: Host,
    pub id: JobId,
}

impl fmt::Display for GlobalJobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "job {} of {}", self.id, self.schedd)
    }
}

/// The record of one simulated process. Times are relative to the start of the simulation.
#[derive(Clone, Debug, PartialEq)]
pub struct RunRecord {
    pub job: GlobalJobId,
    pub attempt: u32,
    pub gang_node: Option<GangNode>,
    pub submitter: String,
    pub startd: Host,
    pub claim: ClaimId,
    pub slot: String,
    pub cores: i64,
    pub memory: i64,
    pub limits: ConcurrencyLimits,
    pub placement: PlacementInfo,
    pub started: Duration,
    /// When it received its first termination signal.
    pub signalled: Option<Duration>,
    pub ended: Option<(Duration, RunEnd)>,
    /// The preemption reason that its startd reported.
    pub preempted: Option<PreemptionReason>,
    pub is_suspended: bool,
    pub suspension_count: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunEnd {
    /// It ran to completion.
    Finished,
    Killed,
}

impl RunRecord {
    /// Returns true if this run has an anti-affinity rule against `other`. Only rules with the topology key `Machine`
    /// are checked.
    fn has_anti_affinity_to(&self, other: &RunRecord) -> bool {
        let Some((own_affinities, other_affinities)) =
            self.placement.affinities.as_ref().zip(other.placement.affinities.as_ref())
        else {
            return false;
        };
        let mut rules = own_affinities
            .rules
            .iter()
            .filter(|rule| rule.kind == AffinityKind::AntiAffinity && rule.topology_key == *attr::MACHINE);
        (self.startd, &self.submitter) == (other.startd, &other.submitter)
            && rules.any(|rule| other_affinities.has_label(&rule.label))
    }

    fn to_charge(&self) -> Charge<'_> {
        Charge { submitter: &self.submitter, weight: self.cores as f64, limits: &self.limits }
    }
}

#[derive(Default)]
pub struct Auditor {
    pub runs: Vec<RunRecord>,
    /// Indexes into `runs`: `running` of live processes, and `attempts` of every attempt at a job.
    running: BTreeMap<ClaimId, usize>,
    attempts: BTreeMap<(GlobalJobId, u32), usize>,
    /// Each machine's cores and memory.
    pub machine_sizes: BTreeMap<Host, [i64; 2]>,
    pub uid_domain: String,
    pub queue: QueueAudit,
    pub caps: Caps,
    /// The priority factors that were set, by submitter.
    pub factors: BTreeMap<String, f64>,
    pub matches: MatchHistory,
    /// Whether any fault has been injected: a partition, a restart or a message delay.
    pub had_faults: bool,
}

impl Auditor {
    pub fn running_processes(&self) -> impl Iterator<Item = &RunRecord> {
        self.running.values().map(|index| &self.runs[*index])
    }

    pub fn record_start(
        &mut self,
        (startd, claim): (Host, ClaimId),
        (job, attempt): (GlobalJobId, u32),
        ad: &Ad,
        slot: &Ad,
        now: Duration,
    ) {
        let size = |name| slot.int(name).expect("a slot has a size");
        let run = RunRecord {
            job,
            attempt,
            gang_node: GangNode::from_ad(ad),
            submitter: get_submitter(ad, &self.uid_domain).expect("a job has an owner"),
            startd,
            claim,
            slot: slot.string(&*attr::NAME).expect("a slot has a name"),
            cores: size(&*attr::CPUS),
            memory: size(&*attr::MEMORY),
            limits: ConcurrencyLimits::from_ad(ad),
            placement: PlacementInfo::from_ad(ad),
            started: now,
            signalled: None,
            ended: None,
            preempted: None,
            is_suspended: false,
            suspension_count: 0,
        };
        tracing::trace!("{now:.4?} starts {run:?}");
        self.check_start(&run, ad);
        self.running.insert(claim, self.runs.len());
        self.attempts.insert((job, attempt), self.runs.len());
        self.runs.push(run);
        self.matches.record_start(claim);
    }

    fn check_start(&self, run: &RunRecord, ad: &Ad) {
        let RunRecord { job, slot, .. } = run;
        assert!(!self.attempts.contains_key(&(*job, run.attempt)), "one attempt at {job} is started twice");
        for other in self.running_processes() {
            let is_peer =
                run.gang_node.zip(other.gang_node).is_some_and(|(gang_node, other)| gang_node.can_run_with(other));
            assert!(other.job != *job || is_peer, "{job} runs on both {slot} and {}", other.slot);
            assert!(other.slot != *slot && other.claim != run.claim, "{slot} has both {job} and {}", other.job);
            assert!(
                !run.has_anti_affinity_to(other) && !other.has_anti_affinity_to(run),
                "{job} and {} may not share a host",
                other.job
            );
        }
        self.matches.check_all_have_claimed(run);
        let get_request = |name| ad.int(name).unwrap_or(0);
        assert!(
            get_request("RequestCpus") <= run.cores && get_request("RequestMemory") <= run.memory,
            "{job} requests more than {slot} has"
        );
        let charges: Vec<_> = self.running_processes().chain([run]).map(RunRecord::to_charge).collect();
        if let Some(exceeded_cap) =
            self.caps.find_exceeded_cap(run.to_charge(), &charges, self.get_earliest_decision_time(run))
        {
            panic!("starting {job} on {slot} exceeds {exceeded_cap}");
        }
    }

    /// Returns the earliest time at which the negotiator can have allowed `run`. A cap that was reduced later does not
    /// apply to it.
    fn get_earliest_decision_time(&self, run: &RunRecord) -> Duration {
        let (matched, is_reuse) = self.matches.get_claim_history(run.claim);
        let max_staleness = if self.had_faults { self.caps.max_reuse_delay } else { Duration::from_secs(1) };
        if is_reuse { matched.max(run.started.saturating_sub(max_staleness)) } else { matched }
    }

    /// Checks that the processes on `startd` fit its cores and memory. A suspended process uses only memory.
    pub fn check_capacity(&self, startd: Host) {
        let local_runs = || self.running_processes().filter(|run| run.startd == startd);
        let cores: i64 = local_runs().filter(|run| !run.is_suspended).map(|run| run.cores).sum();
        let memory = local_runs().map(|run| run.memory).sum::<i64>();
        let size = self.machine_sizes[&startd];
        assert!(cores <= size[0] && memory <= size[1], "{startd} runs jobs with {cores} cores and {memory} MiB");
    }

    pub fn record_signal(&mut self, claim: ClaimId, signal: i32, now: Duration) {
        tracing::trace!("{now:.4?} signal {signal} to {claim:?}");
        let run = &mut self.runs[self.running[&claim]];
        match Signal::try_from(signal) {
            Ok(Signal::SIGSTOP) => {
                run.is_suspended = true;
                run.suspension_count += 1;
            }
            // A process that is resumed only so that it can exit does not count as using cores.
            Ok(Signal::SIGCONT) => run.is_suspended &= run.signalled.is_some(),
            _ => _ = run.signalled.get_or_insert(now),
        }
    }

    pub fn record_end(&mut self, claim: ClaimId, end: RunEnd, now: Duration) {
        tracing::trace!("{now:.4?} the process of {claim:?} ends: {end:?}");
        self.runs[self.running.remove(&claim).expect("the claim has a process")].ended = Some((now, end));
    }

    pub fn record_startd_report(&mut self, report: &StartdToSchedd) {
        if let StartdToSchedd::Fetch { claim, .. } = report {
            self.matches.record_fetch(*claim);
        }
        if let StartdToSchedd::Ended { claim, run, outcome: RunOutcome::Evicted { preemption_reason, .. }, .. } = report
            && let Some(index) =
                self.attempts.get(&(GlobalJobId { schedd: self.matches.get_schedd(*claim), id: run.job }, run.attempt))
        {
            self.runs[*index].preempted = *preemption_reason;
        }
    }

    /// Checks that a job is archived once, and only because it was removed or its latest run completed.
    pub fn record_schedd_change(&mut self, schedd: Host, change: &Change) {
        let Change::ArchiveJob { id, ad, .. } = change else { return };
        let job = GlobalJobId { schedd, id: *id };
        let is_completed = JobStatus::from_ad(ad) == Some(JobStatus::Completed);
        let has_failed = GangFailurePolicy::from_ad(ad).is_ok_and(|gang| gang.on_member_loss == MemberLossAction::Fail)
            && ad.holds("NumMembersLost");
        self.queue.record_archival(job, is_completed || has_failed);
        if is_completed && Gang::is_gang_job(ad) {
            self.check_gang_completed(job);
        } else if is_completed {
            let latest = self.attempts.range((job, 0)..=(job, u32::MAX)).next_back();
            let end = latest.and_then(|(_, index)| self.runs[*index].ended);
            assert!(
                matches!(end, Some((_, RunEnd::Finished))),
                "{job} is completed, but its last run's end is {end:?}"
            );
        }
    }
}
