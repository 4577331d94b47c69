//! Administrative commands: drain, cancel a drain, stop, vacate, move a job, and show the configuration.

use kuntur_model::{ClaimStage, JobId, Now, attr};
use kuntur_protocol::messages::{CommandResult, MachineCommand, VacateMode};

use super::Startd;
use super::claim::ReleaseReason;
use super::run::Run;

pub const DRAINING: &str = "the machine is draining";

pub struct Drain {
    /// `None` lets jobs run to their end.
    pub mode: Option<VacateMode>,
    pub reason: Option<String>,
    /// With `None`, the machine stays drained.
    pub on_completion: Option<DrainCompletion>,
}

/// What happens once a draining machine has no claim.
#[derive(Clone, Copy, PartialEq)]
pub enum DrainCompletion {
    Resume,
    Exit,
    Restart,
}

impl Startd {
    pub(super) fn execute_command(&mut self, command: MachineCommand, now: Now) -> CommandResult {
        match command {
            MachineCommand::Drain { mode, resume, reason } => {
                let on_completion = resume.then_some(DrainCompletion::Resume);
                self.start_draining(Drain { mode: Some(mode), reason, on_completion }, now)
            }
            MachineCommand::Stop { mode, restart, reason } => {
                let (completion, default_reason) = match restart {
                    true => (DrainCompletion::Restart, "the startd restarts when its jobs have ended"),
                    false => (DrainCompletion::Exit, "the startd stops when its jobs have ended"),
                };
                let reason = reason.or(Some(default_reason.to_owned()));
                self.start_draining(Drain { mode, reason, on_completion: Some(completion) }, now)
            }
            MachineCommand::ShowConfigValue { name, verbose } => {
                return self.policy.config.format_value(&name, verbose).map(|text| vec![text]);
            }
            MachineCommand::DumpConfig { substrings, verbose } => {
                return Ok(self.policy.config.format_matching_definitions(&substrings, verbose));
            }
            MachineCommand::CancelDrain if self.drain.is_none() => return Err("it is not draining".to_owned()),
            MachineCommand::CancelDrain => self.stop_draining(now),
            MachineCommand::Vacate { slot, mode } => self.vacate(slot.as_deref(), mode, now)?,
            MachineCommand::Move { slot, job, started, reason } => self.move_job(&slot, (job, started), reason, now)?,
        }
        Ok(Vec::new())
    }

    pub(super) fn get_drain_completion(&self) -> Option<DrainCompletion> {
        self.drain.as_ref()?.on_completion
    }

    pub(super) fn start_draining(&mut self, drain: Drain, now: Now) {
        self.drain = Some(drain);
        self.end_waiting_claims(DRAINING, now);
        for id in self.claims.find_ids(|_| true) {
            self.retire_claim(id, None, now);
        }
        self.republish_all_slots(now);
        self.continue_draining(now);
    }

    /// Call this whenever a claim has ended.
    pub(super) fn continue_draining(&mut self, now: Now) {
        match &self.drain {
            _ if !self.claims.is_empty() => {}
            Some(drain) if drain.on_completion == Some(DrainCompletion::Resume) => self.stop_draining(now),
            _ if self.get_unavailable_reason().is_some() => self.publish_all_slot_availability(now),
            _ => {}
        }
    }

    /// Jobs that have not been signalled keep running.
    fn stop_draining(&mut self, now: Now) {
        self.drain = None;
        for parent_slot in self.list_parent_slots().iter() {
            self.reconcile_slot(parent_slot, now);
        }
        self.republish_all_slots(now);
    }

    /// Vacates `job` if it is still the run that started at `started`. The claim ends with the run, so the negotiator
    /// places the job again.
    fn move_job(&mut self, slot: &str, (job, started): (JobId, i64), reason: String, now: Now) -> Result<(), String> {
        let is_target_run =
            |run: &Run| run.id.job == job && run.has_started() && run.eviction.is_none() && !run.has_exited;
        let claim_ids = self.claims.find_ids(|claim| {
            claim.slot() == slot
                && claim.get_status() == ("Claimed", "Busy")
                && claim.run().is_some_and(is_target_run)
                && self.slots[slot].ad.int(&*attr::JOB_START) == Some(started)
        });
        let id = *claim_ids
            .first()
            .ok_or("the job has ended, been suspended or started to vacate since the move was planned")?;
        self.claims.update(id, |claim| claim.move_reason = Some(reason));
        self.retire_claim(id, Some(ReleaseReason::Vacate(VacateMode::Graceful)), now);
        Ok(())
    }

    fn vacate(&mut self, slot: Option<&str>, mode: VacateMode, now: Now) -> Result<(), String> {
        if let Some(name) = slot.filter(|name| self.slots.get(name).is_none()) {
            return Err(format!("there is no slot {name:?}"));
        }
        let claim_ids = self.claims.find_ids(|claim| {
            claim.stage() != ClaimStage::Waiting
                && slot.is_none_or(|name| name == claim.slot() || name == claim.parent_slot())
        });
        for id in claim_ids {
            self.retire_claim(id, Some(ReleaseReason::Vacate(mode)), now);
        }
        Ok(())
    }
}
