//! The event loop, which owns the state machine and the store while this negotiator is the leader.

mod authentication;

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use kuntur_config::Config;
use kuntur_matchmaker::Policy;
use kuntur_model::{Clock, Now, StateMachine};
use kuntur_protocol::api::{CommandResponses, Reconfig};
use kuntur_protocol::credentials::PoolKey;
use kuntur_protocol::messages::{CommandId, NegotiatorToSchedd, NegotiatorToStartd};
use kuntur_protocol::{ApiError, CertificatePin, Daemon};
use kuntur_server::Authenticator;
use kuntur_server::link::Links;
use kuntur_server::metrics::Histogram;
use tokio::sync::oneshot;

use super::event_sender::{Input, Reply};
use crate::Negotiator;
use crate::state::Effects;
use crate::store::{Change, Store};
use crate::tokens::TokenRegistry;

/// The maximum number of queued inputs between two flushes, so that a stream of events cannot delay a cycle
/// indefinitely.
const MAX_BATCH_SIZE: usize = 10_000;
/// A larger difference between elapsed wall time and elapsed monotonic time means that the wall clock was set.
const MAX_CLOCK_JUMP: Duration = Duration::from_secs(30);

pub enum LoopExit {
    /// Holds the result of the final commit.
    Stopped(Result<()>),
    Restart(ApiError),
}

pub struct EventLoop {
    pub negotiator: Negotiator,
    pub config: Config,
    pub clock: Clock,
    pub tokens: TokenRegistry,
    pub cycle_times: Histogram,
    pub last_cycle_duration: Duration,
    key: PoolKey,
    authenticator: Authenticator,
    store: Box<dyn Store>,
    last_clock_reading: Now,
    next_token_maintenance: Duration,
    startds: Links<NegotiatorToStartd>,
    schedds: Links<NegotiatorToSchedd>,
    /// The certificate pins of the schedds in a shared pool.
    schedd_pins: HashMap<String, CertificatePin>,
    response_senders: HashMap<CommandId, oneshot::Sender<CommandResponses>>,
}

impl EventLoop {
    pub fn new(
        config: Config,
        key: PoolKey,
        mut store: Box<dyn Store>,
        authenticator: Authenticator,
    ) -> Result<EventLoop> {
        let clock = Clock::start();
        let mut stored = store.load()?;
        let tokens = TokenRegistry::new(std::mem::take(&mut stored.tokens));
        let mut policy = Policy::new(&config)?;
        resolve_uid_domain(&mut policy, &config, stored.domain.take(), &mut *store)?;
        let negotiator = Negotiator::new(policy, key.clone(), stored, clock.now());
        let mut event_loop = EventLoop {
            negotiator,
            config,
            last_clock_reading: clock.now(),
            clock,
            tokens,
            cycle_times: Default::default(),
            last_cycle_duration: Duration::ZERO,
            key,
            authenticator,
            store,
            next_token_maintenance: Duration::ZERO,
            startds: Links::default(),
            schedds: Links::default(),
            schedd_pins: HashMap::new(),
            response_senders: HashMap::new(),
        };
        event_loop.initialize_authenticator();
        Ok(event_loop)
    }

    pub fn run(&mut self, inputs: &Receiver<Input>) -> LoopExit {
        loop {
            let deadline = self.negotiator.next_deadline().unwrap_or(Duration::MAX).min(self.next_token_maintenance);
            let first_input = match inputs.recv_timeout(deadline.saturating_sub(self.clock.now().monotonic)) {
                Ok(input) => Some(input),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => Some(Input::Stop),
            };
            let mut replies = Vec::new();
            let mut batch = first_input.into_iter().chain(inputs.try_iter().take(MAX_BATCH_SIZE));
            let batch_exit = batch.find_map(|input| self.handle_input(input, &mut replies));
            if let Some(exit) = batch_exit.or_else(|| self.commit_batch(replies)).or_else(|| self.detect_clock_jump()) {
                return exit;
            }
        }
    }

    fn handle_input(&mut self, input: Input, replies: &mut Vec<Reply>) -> Option<LoopExit> {
        let event = match input {
            Input::Startd(notification) => self
                .startds
                .handle_notification(notification)
                .and_then(|(name, event)| self.validate_startd_event(name, event)),
            Input::Schedd(notification) => self
                .schedds
                .handle_notification(notification)
                .map(|(name, event)| self.register_schedd_credentials(name, event)),
            Input::Task(task) => {
                replies.push(task(self));
                None
            }
            Input::LeadershipLost => {
                return Some(LoopExit::Restart(ApiError::NotLeader("this negotiator is no longer the leader".into())));
            }
            Input::Stop => return Some(LoopExit::Stopped(self.save_all())),
        };
        if let Some(event) = event {
            self.negotiator.handle(event, self.clock.now());
        }
        None
    }

    fn commit_batch(&mut self, replies: Vec<Reply>) -> Option<LoopExit> {
        self.maintain_tokens();
        let mut effects = self.flush_and_record_duration();
        effects.changes.append(&mut self.tokens.changes);
        let result = self.store.commit(&effects.changes);
        let result = result.map_err(|error| format!("the negotiator cannot write to its store: {error:#}"));
        if result.is_ok() {
            self.send_effects(effects);
        }
        for reply in replies {
            reply(result.clone().map_err(ApiError::Unavailable));
        }
        result.err().map(|reason| LoopExit::Restart(ApiError::NotLeader(reason)))
    }

    fn flush_and_record_duration(&mut self) -> Effects {
        let start = self.clock.now();
        let cycle_count = self.negotiator.stats().cycle_count;
        let effects = self.negotiator.flush(start);
        if self.negotiator.stats().cycle_count > cycle_count {
            self.last_cycle_duration = self.clock.now().monotonic - start.monotonic;
            self.cycle_times.observe(self.last_cycle_duration);
        }
        effects
    }

    /// Sends the messages and responses in `effects`, whose changes have been committed.
    fn send_effects(&mut self, effects: Effects) {
        self.update_authenticator(&effects.changes);
        // Cycle results are sent first, so that the schedd has its reuse permission before a claim's first job can end.
        for (schedd, message) in effects.to_schedds {
            self.schedds.send(&schedd, message);
        }
        for (startd, message) in effects.to_startds {
            if let Some(token_message) = self.issue_scoped_token(&startd, &message) {
                self.startds.send(&startd, token_message);
            }
            self.startds.send(&startd, message);
        }
        for (id, responses) in effects.completed_commands {
            if let Some(sender) = self.response_senders.remove(&id) {
                _ = sender.send(responses);
            }
        }
    }

    /// Restarts the event loop after a wall clock jump, because backoffs, eviction rate limits and account timestamps
    /// use that clock.
    fn detect_clock_jump(&mut self) -> Option<LoopExit> {
        let now = self.clock.now();
        let previous = std::mem::replace(&mut self.last_clock_reading, now);
        let jump = now.wall.abs_diff(previous.wall + (now.monotonic - previous.monotonic));
        (jump > MAX_CLOCK_JUMP).then(|| {
            _ = self.save_all();
            LoopExit::Restart(ApiError::NotLeader(format!(
                "the wall clock has jumped by {} s, so the negotiator reloads its state",
                jump.as_secs()
            )))
        })
    }

    fn save_all(&mut self) -> Result<()> {
        self.store.commit(&self.negotiator.stop(self.clock.now()))
    }

    pub fn subscribe_to_responses(&mut self, id: CommandId) -> oneshot::Receiver<CommandResponses> {
        let (response_sender, responses) = oneshot::channel();
        self.response_senders.insert(id, response_sender);
        responses
    }

    /// Returns the negotiator's own response and, unless that is an error, a receiver for the responses of the other
    /// daemons.
    pub fn reconfigure(
        &mut self,
        request: &Reconfig,
    ) -> (CommandResponses, Option<oneshot::Receiver<CommandResponses>>) {
        let mut local_names =
            ["FULL_HOSTNAME", "NETWORK_HOSTNAME"].into_iter().filter_map(|knob| self.config.get_text(knob));
        let local_response = local_names.any(|name| request.selects(&name)).then(|| self.reload_config());
        let has_failed = matches!(local_response, Some(Err(_)));
        let local_responses =
            CommandResponses(Vec::from_iter(local_response.map(|response| (Daemon::Negotiator.to_string(), response))));
        if has_failed {
            return (local_responses, None);
        }
        let id = self.negotiator.broadcast_reconfig(request, self.clock.now());
        (local_responses, Some(self.subscribe_to_responses(id)))
    }

    /// Reloads the configuration, and returns its warnings.
    fn reload_config(&mut self) -> Result<Vec<String>, String> {
        let reloaded = self.config.reload().and_then(|config| Ok((Policy::new(&config)?, config)));
        let (mut policy, config) = reloaded.map_err(|error| error.to_string())?;
        config.load_user_maps("NEGOTIATOR").map_err(|error| error.to_string())?.install("NEGOTIATOR");
        policy.uid_domain = self.negotiator.matchmaker().policy().uid_domain.clone();
        self.negotiator.set_policy(policy, self.clock.now());
        self.config = config;
        Ok(self.config.warnings().iter().map(ToString::to_string).collect())
    }
}

/// Keeps the `stored` domain unless `UID_DOMAIN` is set explicitly. Account names end in the domain, and its default is
/// the host name, which differs on a standby and may change.
fn resolve_uid_domain(
    policy: &mut Policy,
    config: &Config,
    stored: Option<String>,
    store: &mut dyn Store,
) -> Result<()> {
    match stored {
        Some(domain) if domain == policy.uid_domain || !config.for_daemon("NEGOTIATOR").is_set("UID_DOMAIN") => {
            policy.uid_domain = domain;
            return Ok(());
        }
        Some(domain) => tracing::warn!(
            "UID_DOMAIN is {} and was {domain}, so every user has a new account, without their usage, factor, floor or ceiling",
            policy.uid_domain
        ),
        None => {}
    }
    store.commit(&[Change::SetDomain(policy.uid_domain.clone())])
}
