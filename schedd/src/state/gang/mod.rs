//! Running gangs: assigning node numbers to members, and finalizing the job when the last member has ended.

pub mod barrier;
mod member_exit;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_model::event_log::Event;
use kuntur_model::{ClaimId, JobId, JobStatus, Now, attr, hold_code, to_node_ad};
use kuntur_protocol::credentials::get_host_name;
use kuntur_protocol::messages::{ResourceUsage, RunOutcome, SampledUsage};

use crate::state::Schedd;
use crate::state::claims::{Claim, RunPhase};
use crate::state::job::completion::has_executed;
use crate::state::job::expansion;
use crate::state::job::transitions::{Hold, increment_counter};
use crate::state::policy::schedule::PolicyTask;
use crate::state::queue::Job;
use crate::store::{Change, ClaimRecord, GangNode, GangState, MemberExit};

#[derive(Default)]
pub struct GangTable {
    running: BTreeMap<JobId, RunningGang>,
    /// The replacement deadline of each gang that has lost a member. A restart resets the timeout.
    replacement_deadlines: BTreeMap<JobId, Duration>,
}

#[derive(Default)]
struct RunningGang {
    state: GangState,
    /// The open claims by node number. Never empty.
    members: BTreeMap<u32, ClaimId>,
}

impl GangTable {
    pub fn get_state(&self, id: JobId) -> Option<&GangState> {
        self.running.get(&id).map(|gang| &gang.state)
    }

    pub fn get_state_mut(&mut self, id: JobId) -> &mut GangState {
        &mut self.running.get_mut(&id).expect("a member has a gang").state
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.replacement_deadlines.values().min().copied()
    }

    /// Iterates over the running gangs, each with its number of open claims.
    pub fn list_sizes(&self) -> impl Iterator<Item = (JobId, usize)> {
        self.running.iter().map(|(id, gang)| (*id, gang.members.len()))
    }

    pub fn has_members(&self, id: JobId) -> bool {
        self.running.get(&id).is_some_and(|gang| !gang.members.is_empty())
    }
}

impl Schedd {
    pub(in crate::state) fn restore_gangs(&mut self, states: Vec<(JobId, GangState)>, now: Now) {
        for claim in self.claims.iter() {
            if let Some(node) = claim.node() {
                self.gangs.running.entry(claim.run.id.job).or_default().members.insert(node, claim.id());
            }
        }
        for (id, state) in states {
            *self.gangs.get_state_mut(id) = state;
            self.reconcile_gang(id, now);
        }
    }

    /// Returns all claims on which job `id` runs.
    pub(in crate::state) fn list_job_claims(&self, id: JobId) -> Vec<ClaimId> {
        match self.gangs.running.get(&id) {
            Some(gang) => gang.members.values().copied().collect(),
            None => {
                self.queue.get(id).and_then(|job| job.claim).filter(|_| !self.is_prefetched(id)).into_iter().collect()
            }
        }
    }

    /// Returns the phase of a job's run. Once the exit of node 0 has completed a gang, its result is pinned.
    pub(in crate::state) fn get_run_phase(&self, id: JobId, job: &Job) -> RunPhase {
        if let Some(run) = self.prefetches.find_run(job.claim, id) {
            return if run.is_committing_outputs { RunPhase::CommittingOutputs } else { RunPhase::Unknown };
        }
        let first_member_phase = self.claims.get_phase(job.claim);
        match self.gangs.get_state(id) {
            Some(GangState { exit: Some(_), failure: None, .. }) if !self.get_failure_policy(id).waits_for_all => {
                RunPhase::CommittingOutputs
            }
            Some(state) if state.has_started && first_member_phase != RunPhase::CommittingOutputs => {
                RunPhase::Executing
            }
            _ => first_member_phase,
        }
    }

    /// Starts all members of a gang, or a replacement member of a running gang.
    fn start_members(&mut self, id: JobId, mut members: Vec<ClaimRecord>, now: Now) -> Result<(), &'static str> {
        let vacant_node = self.gangs.get_state(id).and_then(|state| state.vacant_nodes.first().copied());
        let membership = self.assign_nodes(id, vacant_node, &mut members, now).map_err(|reason| {
            self.hold_job(id, Hold { reason, code: hold_code::CANNOT_START, subcode: 0 }, now);
            "the job was held because it cannot start in the matched slots"
        })?;
        if vacant_node.is_none() {
            let values = members[0].gang_node.iter().flat_map(|gang_node| gang_node.values.own());
            let values =
                values.filter_map(|(name, value)| Some((name.clone(), value.as_literal()?.as_str()?.to_owned())));
            self.dispatch_job(id, &members[0], values.collect(), now);
        }
        let attempts = self.edit_job(id, |job| {
            let ad = job.ad_mut();
            if vacant_node.is_none() {
                ad.remove(&*attr::FAILED_NODE);
                ad.remove(&*attr::FAILED_NODE_CODE);
            }
            ad.update(&membership);
            ad.set(&*attr::GANG_RESTARTS, ad.int(&*attr::GANG_RESTARTS).unwrap_or(0));
            let first_attempt =
                ad.int(&*attr::NUM_SHADOW_STARTS).unwrap_or(0) as u32 + u32::from(vacant_node.is_some());
            ad.set(&*attr::NUM_SHADOW_STARTS, i64::from(first_attempt) + members.len() as i64 - 1);
            first_attempt..
        });
        for ((node, attempt), record) in (vacant_node.unwrap_or(0)..).zip(attempts).zip(members) {
            let gang = self.gangs.running.entry(id).or_default();
            gang.members.insert(node, record.ticket.claim);
            gang.state.vacant_nodes.remove(&node);
            let record = self.open_claim(record);
            self.start_run(record, id, attempt, now);
        }
        self.store_gang_state(id, now);
        Ok(())
    }

    /// Numbers `members` from `vacant_node` or 0, and returns the job attributes that list all slots and hosts.
    fn assign_nodes(
        &self,
        id: JobId,
        vacant_node: Option<u32>,
        members: &mut [ClaimRecord],
        now: Now,
    ) -> Result<Ad, String> {
        let mut job = Ad::clone(&self.queue.get_job(id).ad);
        // A replacement updates the existing lists, and a start replaces them.
        let read_list = |name| -> Vec<String> {
            let list = job.string(name).filter(|_| vacant_node.is_some());
            list.iter().flat_map(|list| list.split(',')).map(str::to_owned).collect()
        };
        let mut slots = read_list(&*attr::GANG_SLOTS);
        let mut hosts = read_list(&*attr::GANG_HOSTS);
        for (node, record) in (vacant_node.unwrap_or(0) as usize..).zip(&*members) {
            let host = record
                .offered_slot
                .string(&*attr::MACHINE)
                .unwrap_or_else(|| get_host_name(&record.ticket.startd).to_owned());
            for (list, name) in [(&mut slots, &record.slot), (&mut hosts, &host)] {
                list.resize(list.len().max(node + 1), String::new());
                list[node] = name.replace(',', "_");
            }
        }
        let membership = Ad::new()
            .with(&*attr::GANG_SIZE, slots.len() as i64)
            .with(&*attr::REMOTE_HOST, slots[0].as_str())
            .with(&*attr::GANG_SLOTS, slots.join(","))
            .with(&*attr::GANG_HOSTS, hosts.join(","));
        membership.check_headroom().map_err(|_| "the names of its members' slots and hosts take more than 1 MiB")?;
        job.update(&membership);
        for (node, record) in (vacant_node.unwrap_or(0)..).zip(members) {
            let mut values = expansion::expand_for_node(&job, node);
            values.extend(expansion::expand_for_run(&to_node_ad(&job, node), record, now)?);
            record.gang_node = Some(GangNode { node, values });
        }
        Ok(membership)
    }

    pub(in crate::state) fn record_member_start(&mut self, claim: &Claim, node: u32, now: Now) {
        let id = claim.run.id.job;
        if !std::mem::replace(&mut self.gangs.get_state_mut(id).has_started, true) {
            self.record_start(claim, now);
            self.store_gang_state(id, now);
        }
        if !claim.run.stopping {
            let host = claim.startd().to_owned();
            let slot = claim.record.slot.clone();
            self.log_event(id, Event::NodeExecuting { node, host, slot }, now);
        }
    }

    /// Handles the `outcome` of a member whose run is known to have ended.
    pub(in crate::state) fn record_member_end(
        &mut self,
        claim: &Claim,
        node: u32,
        outcome: RunOutcome,
        usage: ResourceUsage,
        now: Now,
    ) {
        let id = claim.run.id.job;
        let mut run = claim.run;
        if !run.started && has_executed(&outcome, usage) {
            self.record_member_start(claim, node, now);
            run.started = true;
        }
        let gang = self.gangs.running.get_mut(&id).expect("a member has a gang");
        gang.members.remove(&node);
        add_usage(&mut gang.state.usage, usage);
        let member_exit = MemberExit { record: ClaimRecord::clone(&claim.record), run, outcome };
        if !run.stopping {
            self.handle_member_exit(node, member_exit.clone(), usage, now);
        }
        if self.gangs.has_members(id) { self.store_gang_state(id, now) } else { self.finalize_gang(member_exit, now) }
    }

    /// Finalizes the job as if it had a single run, with the member exit that determines its result.
    fn finalize_gang(&mut self, last_exit: MemberExit, now: Now) {
        let id = last_exit.run.id.job;
        let stopping = last_exit.run.stopping || self.is_held_or_removed(id);
        let state = self.gangs.running.remove(&id).expect("a member has a gang").state;
        self.gangs.replacement_deadlines.remove(&id);
        self.effects.changes.push(Change::PutGangState(id, None));
        let is_complete =
            state.vacant_nodes.is_empty() || (state.exit.is_some() && !self.get_failure_policy(id).waits_for_all);
        let MemberExit { record, mut run, outcome } =
            state.failure.or(state.exit.filter(|_| is_complete)).or(state.last_loss).unwrap_or(last_exit);
        run.started = state.has_started;
        run.stopping = stopping;
        let outcome = match outcome {
            RunOutcome::Refused { reason } if state.has_started => {
                RunOutcome::Evicted { reason, preemption_reason: None }
            }
            other => other,
        };
        let restarts = state.has_started && !stopping && matches!(outcome, RunOutcome::Evicted { .. });
        self.edit_job(id, |job| {
            job.needs_replacement = false;
            if restarts {
                increment_counter(job.ad_mut(), &attr::GANG_RESTARTS);
            }
        });
        self.finalize_run(&Claim::new_closed(Arc::new(record), run), outcome, state.usage, now);
        if restarts {
            self.start_backoff(id, &attr::GANG_RESTARTS, state.usage.wall, now);
        }
    }

    fn is_held_or_removed(&self, id: JobId) -> bool {
        self.queue.get_job(id).status != JobStatus::Running
    }

    /// Records that the gang's members are being stopped, so that it accepts no replacement.
    pub(in crate::state) fn mark_gang_stopping(&mut self, id: JobId) {
        if let Some(gang) = self.gangs.running.get_mut(&id).filter(|gang| !gang.state.is_stopping) {
            gang.state.is_stopping = true;
            self.effects.changes.push(Change::PutGangState(id, Some(Box::new(gang.state.clone()))));
            self.gangs.replacement_deadlines.remove(&id);
            self.queue.edit(id, |job| job.needs_replacement = false);
        }
    }

    fn store_gang_state(&mut self, id: JobId, now: Now) {
        self.effects.changes.push(Change::PutGangState(id, self.gangs.get_state(id).cloned().map(Box::new)));
        self.reconcile_gang(id, now);
    }

    /// Updates the job's claim, replacement request and replacement deadline from the gang's state.
    fn reconcile_gang(&mut self, id: JobId, now: Now) {
        let RunningGang { state, members } = &self.gangs.running[&id];
        let claim = members.values().next().copied();
        let needs_replacement = !state.vacant_nodes.is_empty() && !state.is_stopping;
        let job = self.queue.get_job(id);
        if job.claim != claim || job.needs_replacement != needs_replacement {
            self.queue.edit(id, |job| {
                job.claim = claim;
                job.needs_replacement = needs_replacement;
            });
            self.schedule.schedule_task(PolicyTask::Job(id), Duration::ZERO);
        }
        match self.get_replacement_timeout(id).filter(|_| needs_replacement) {
            Some(timeout) => _ = self.gangs.replacement_deadlines.entry(id).or_insert(now.monotonic + timeout),
            None => _ = self.gangs.replacement_deadlines.remove(&id),
        }
    }
}

/// Adds `member` to `total`. Members run concurrently, so wall time and peak memory are maxima.
fn add_usage(total: &mut ResourceUsage, member: ResourceUsage) {
    total.wall = total.wall.max(member.wall);
    total.peak_memory_kib = total.peak_memory_kib.max(member.peak_memory_kib);
    total.sampled = total.sampled.into_iter().chain(member.sampled).reduce(SampledUsage::merge);
    total.user_cpu = total.user_cpu.saturating_add(member.user_cpu);
    total.system_cpu = total.system_cpu.saturating_add(member.system_cpu);
    total.transfer_stats.input_bytes =
        total.transfer_stats.input_bytes.saturating_add(member.transfer_stats.input_bytes);
    total.transfer_stats.output_bytes =
        total.transfer_stats.output_bytes.saturating_add(member.transfer_stats.output_bytes);
}
