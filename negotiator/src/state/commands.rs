//! Forwards the commands of admins and machine owners to other daemons, and collects the responses.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use kuntur_matchmaker::BUDGET_EXHAUSTED;
use kuntur_model::{Now, attr};
use kuntur_protocol::api::{CommandResponses, MachineCommandRequest, Reconfig};
use kuntur_protocol::messages::*;

use super::Negotiator;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Recipient {
    Schedd(String),
    Startd(String),
}

impl fmt::Display for Recipient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Recipient::Schedd(name) => write!(f, "schedd {name}"),
            Recipient::Startd(name) => write!(f, "startd {name}"),
        }
    }
}

#[derive(Default)]
pub struct CommandTracker {
    pending: BTreeMap<CommandId, PendingCommand>,
    last_id: u64,
    /// The pending commands that move a job.
    pending_moves: BTreeSet<CommandId>,
}

struct PendingCommand {
    recipients: BTreeSet<Recipient>,
    responses: CommandResponses,
    deadline: Duration,
}

impl CommandTracker {
    pub fn get_next_deadline(&self) -> Option<Duration> {
        self.pending.values().map(|command| command.deadline).min()
    }

    fn register_command(&mut self, recipients: BTreeSet<Recipient>, now: Now) -> CommandId {
        self.last_id += 1;
        self.pending.insert(
            CommandId(self.last_id),
            PendingCommand {
                recipients,
                responses: CommandResponses::default(),
                deadline: now.monotonic + RESPONSE_TIMEOUT,
            },
        );
        CommandId(self.last_id)
    }
}

impl PendingCommand {
    fn record_response(&mut self, recipient: &Recipient, response: CommandResult) {
        if self.recipients.remove(recipient) {
            self.responses.0.push((recipient.to_string(), response));
        }
    }
}

impl Negotiator {
    /// Tells the startds and schedds that `request` selects to reload their configuration.
    pub fn broadcast_reconfig(&mut self, request: &Reconfig, now: Now) -> CommandId {
        let startds =
            self.collector.connected_startds().filter(|name| request.selects(name)).cloned().map(Recipient::Startd);
        let schedds = self.schedds.keys().filter(|name| request.selects(name)).cloned().map(Recipient::Schedd);
        let recipients: BTreeSet<_> = startds.chain(schedds).collect();
        let id = self.commands.register_command(recipients.clone(), now);
        for recipient in recipients {
            match recipient {
                Recipient::Schedd(name) => self.effects.to_schedds.push((name, NegotiatorToSchedd::Reconfig(id))),
                Recipient::Startd(name) => self.effects.to_startds.push((name, NegotiatorToStartd::Reconfig(id))),
            }
        }
        id
    }

    /// Forwards `command` to the startd that `name` identifies. If `name` is a slot, a `Vacate` applies only to that
    /// slot.
    pub fn send_machine_command(
        &mut self,
        MachineCommandRequest { name, mut command }: MachineCommandRequest,
        now: Now,
    ) -> Result<CommandId, String> {
        let by_name =
            self.collector.connected_startds().find(|startd| startd.eq_ignore_ascii_case(&name)).map(String::as_str);
        let startd =
            by_name.or_else(|| self.collector.get_startd(&name).filter(|startd| self.collector.is_connected(startd)));
        let startd = startd.ok_or_else(|| {
            format!("no machine or slot named {name:?} is connected; `kuntur status` lists the slots")
        })?;
        if let (MachineCommand::Vacate { slot, .. }, None) = (&mut command, by_name) {
            *slot = Some(name);
        }
        let is_move = matches!(command, MachineCommand::Move { .. });
        if let MachineCommand::Move { slot, .. } = &command {
            self.check_disruption_budget(slot)?;
        }
        let id = self.send_to_startd(startd.to_owned(), |id| NegotiatorToStartd::Command(id, command), now)?;
        self.commands.pending_moves.extend(is_move.then_some(id));
        Ok(id)
    }

    /// Forwards the `command` of a machine owner to `startd` only. An error reveals nothing about other startds.
    pub fn send_owner_command(
        &mut self,
        startd: String,
        MachineCommandRequest { name, mut command }: MachineCommandRequest,
        now: Now,
    ) -> Result<CommandId, String> {
        let names_machine = name.eq_ignore_ascii_case(&startd);
        if !names_machine && self.collector.get_startd(&name) != Some(&startd) {
            return Err(format!(
                "the token of {startd} is valid only for that machine and its slots, not for {name:?}"
            ));
        }
        match &mut command {
            MachineCommand::Move { .. } => return Err("only an admin may move a job".into()),
            MachineCommand::Vacate { slot, .. } if !names_machine => *slot = Some(name),
            _ => {}
        }
        self.send_to_startd(startd, |id| NegotiatorToStartd::Command(id, command), now)
    }

    pub fn reconfigure_startd(&mut self, startd: String, now: Now) -> Result<CommandId, String> {
        self.send_to_startd(startd, NegotiatorToStartd::Reconfig, now)
    }

    fn send_to_startd(
        &mut self,
        startd: String,
        build_message: impl FnOnce(CommandId) -> NegotiatorToStartd,
        now: Now,
    ) -> Result<CommandId, String> {
        if !self.collector.is_connected(&startd) {
            return Err(format!("startd {startd} is not connected to the negotiator; check that it is running"));
        }
        let id = self.commands.register_command([Recipient::Startd(startd.clone())].into(), now);
        self.effects.to_startds.push((startd, build_message(id)));
        Ok(id)
    }

    /// Rechecks the disruption budget of the job on `slot`. Since the move was planned, another job may have ended or
    /// another rebalancer run may have started.
    fn check_disruption_budget(&self, slot: &str) -> Result<(), String> {
        let parent = self.collector.get_ad(slot).and_then(|ad| ad.string(&*attr::PARENT_SLOT));
        // A startd reports a vacating claim before it responds, so only pending moves are not counted yet.
        match self.matchmaker.get_allowed_disruptions(parent.as_deref().unwrap_or(slot), slot) {
            Some(allowed_disruptions) if allowed_disruptions <= self.commands.pending_moves.len() as i64 => {
                Err(BUDGET_EXHAUSTED.into())
            }
            _ => Ok(()),
        }
    }

    pub(super) fn handle_response(&mut self, id: CommandId, recipient: Recipient, response: CommandResult) {
        if let Some(command) = self.commands.pending.get_mut(&id) {
            command.record_response(&recipient, response);
        }
    }

    /// Records an error response for each command that waits for `recipient`, which has disconnected.
    pub(super) fn cancel_pending_responses(&mut self, recipient: &Recipient) {
        for command in self.commands.pending.values_mut() {
            command.record_response(recipient, Err("the connection closed before the daemon responded".into()));
        }
    }

    pub(super) fn complete_commands(&mut self, now: Now) {
        for (id, mut command) in self
            .commands
            .pending
            .extract_if(.., |_, command| command.recipients.is_empty() || command.deadline <= now.monotonic)
        {
            for recipient in command.recipients.clone() {
                command.record_response(&recipient, Err(format!("no response within {RESPONSE_TIMEOUT:?}")));
            }
            self.commands.pending_moves.remove(&id);
            self.effects.completed_commands.push((id, command.responses));
        }
    }
}
