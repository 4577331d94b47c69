//! The negotiator's state machine. It takes events and the time, performs no I/O, and returns what to store and send.
//!
//! - [`collector`] and [`schedds`] handle the messages of startds and schedds.
//! - [`matches`] tracks open matches, and [`waiting_matches`] those that wait for victims.
//! - [`gang_matches`] keeps a gang's matches atomic, and [`gang_claims`] frees its slots together.
//! - [`commands`] forwards admin commands, [`accounts`] edits accounts, and [`queries`] and [`status`] build query
//!   results.

mod accounts;
mod collector;
mod commands;
mod gang_claims;
mod gang_matches;
mod matches;
mod queries;
mod schedds;
mod status;
mod waiting_matches;

use std::collections::BTreeMap;
use std::time::Duration;

use kuntur_matchmaker::{Accountant, Matchmaker, Policy, compute_seed};
use kuntur_model::{ClaimId, Now, StateMachine};
use kuntur_protocol::api::CommandResponses;
use kuntur_protocol::credentials::PoolKey;
use kuntur_protocol::messages::*;

use self::collector::{Collector, is_metrics_only_update};
use self::commands::CommandTracker;
use self::gang_claims::GangClaims;
use self::gang_matches::GangMatches;
use self::matches::MatchTracker;
use self::queries::NegotiatorStats;
use self::schedds::{ScheddSession, SignificantAttributes};
use crate::store::{Change, StoredState};

/// The maximum delay before an account that has changed, or was in use during a cycle, is stored.
const SAVE_INTERVAL: Duration = Duration::from_secs(10);
/// How long a metrics-only slot update waits for a cycle. A large pool sends hundreds of them per second.
const METRICS_UPDATE_DEBOUNCE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub enum Event {
    Startd(String, LinkEvent<StartdToNegotiator>),
    Schedd(String, LinkEvent<ScheddToNegotiator>),
}

/// The output of a flush. `changes` must be committed before any message is sent.
#[derive(Debug, Default)]
pub struct Effects {
    pub changes: Vec<Change>,
    pub to_startds: Vec<(String, NegotiatorToStartd)>,
    pub to_schedds: Vec<(String, NegotiatorToSchedd)>,
    pub completed_commands: Vec<(CommandId, CommandResponses)>,
}

pub struct Negotiator {
    key: PoolKey,
    /// The ticket signing keys of the schedds that have their own.
    schedd_keys: BTreeMap<String, PoolKey>,
    term: u64,
    matchmaker: Matchmaker,
    accountant: Accountant,
    collector: Collector,
    /// The schedds that are connected and have sent `Hello`.
    schedds: BTreeMap<String, ScheddSession>,
    significant_attributes: SignificantAttributes,
    matches: MatchTracker,
    gang_matches: GangMatches,
    gang_claims: GangClaims,
    commands: CommandTracker,
    effects: Effects,
    /// Whether an input of the negotiation cycle has changed since the last cycle.
    needs_cycle: bool,
    stats: NegotiatorStats,
    #[cfg(feature = "audit")]
    verifies_cycles: bool,
    next_cycle: Duration,
    next_save: Duration,
}

impl StateMachine for Negotiator {
    type Event = Event;
    type Effects = Effects;

    fn handle(&mut self, event: Event, now: Now) {
        match &event {
            Event::Startd(_, LinkEvent::Received(StartdToNegotiator::Update(update)))
                if is_metrics_only_update(update) =>
            {
                self.next_cycle = self.next_cycle.min(now.monotonic + METRICS_UPDATE_DEBOUNCE);
            }
            _ => self.needs_cycle = true,
        }
        match event {
            Event::Startd(name, event) => self.handle_startd_event(&name, event, now),
            Event::Schedd(name, event) => self.handle_schedd_event(&name, event, now),
        }
    }

    fn flush(&mut self, now: Now) -> Effects {
        self.expire_ads(now);
        self.process_match_timers(now);
        self.free_expired_slots(now);
        self.complete_commands(now);
        if self.needs_cycle || now.monotonic >= self.next_cycle {
            self.run_cycle(now);
        }
        if now.monotonic >= self.next_save && self.accountant.has_unsaved() {
            self.save_accounts(now);
        }
        std::mem::take(&mut self.effects)
    }

    fn next_deadline(&self) -> Option<Duration> {
        let deadlines = [
            Some(self.next_cycle),
            self.accountant.has_unsaved().then_some(self.next_save),
            self.collector.get_next_deadline(),
            self.matches.get_next_deadline(),
            self.gang_claims.get_next_deadline(),
            self.commands.get_next_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }
}

impl Negotiator {
    pub fn new(policy: Policy, key: PoolKey, stored: StoredState, now: Now) -> Negotiator {
        // Using the wall clock keeps claim ids unique even if the store was deleted while claims were open.
        let first_claim = ClaimId(stored.next_claim.max(now.wall.as_micros() as u64));
        let mut negotiator = Negotiator {
            key,
            schedd_keys: BTreeMap::new(),
            term: stored.term,
            accountant: Accountant::new(policy.priorities.clone(), stored.accounts, now),
            matchmaker: Matchmaker::new(policy, first_claim),
            collector: Collector::default(),
            schedds: BTreeMap::new(),
            significant_attributes: SignificantAttributes::default(),
            matches: MatchTracker::default(),
            gang_matches: GangMatches::default(),
            gang_claims: GangClaims::default(),
            commands: CommandTracker::default(),
            effects: Effects::default(),
            needs_cycle: true,
            stats: NegotiatorStats::starting_at(now),
            #[cfg(feature = "audit")]
            verifies_cycles: false,
            next_cycle: now.monotonic,
            next_save: now.monotonic,
        };
        for record in stored.matches {
            negotiator.restore_match(record, now);
        }
        negotiator
    }

    pub fn set_schedd_key(&mut self, schedd: &str, key: PoolKey) {
        self.schedd_keys.insert(schedd.to_owned(), key);
    }

    pub fn set_policy(&mut self, policy: Policy, now: Now) {
        self.accountant.set_policy(policy.priorities.clone(), now);
        let has_new_constraints = policy.constraints != self.matchmaker.policy().constraints;
        self.matchmaker.set_policy(policy);
        if has_new_constraints {
            self.reload_slots();
            self.significant_attributes.invalidate();
        }
        self.stats.reconfig_time = now.unix();
        self.needs_cycle = true;
    }

    /// Returns the changes to commit before shutdown.
    pub fn stop(&mut self, now: Now) -> Vec<Change> {
        self.charge_usage(now);
        self.accountant.accrue_all(now);
        self.save_accounts(now);
        std::mem::take(&mut self.effects.changes)
    }

    pub fn matchmaker(&self) -> &Matchmaker {
        &self.matchmaker
    }

    /// For simulations: if enabled, a cycle panics unless a matchmaker without caches makes the same decisions.
    #[cfg(feature = "audit")]
    pub fn set_cycle_verification(&mut self, is_enabled: bool) {
        self.verifies_cycles = is_enabled;
    }

    /// For simulations: describes all state that must not exist in a pool without claims.
    #[cfg(feature = "audit")]
    pub fn list_leaked_state(&self) -> Vec<String> {
        let matches =
            self.matches.claim_ids().chain(self.gang_matches.claim_ids()).map(|claim| format!("the match {claim}"));
        matches.chain(self.matchmaker.list_outstanding_charges()).collect()
    }

    fn run_cycle(&mut self, now: Now) {
        self.publish_significant_attributes();
        self.charge_usage(now);
        self.stats.record_cycle(now);
        let seed = compute_seed((now.unix(), self.stats.cycle_count));
        self.reconcile_waiting_matches(now);
        self.reconcile_gang_matches(now);
        let get_priority = |submitter: &str| self.accountant.get_submitter_priority(submitter, now);
        #[cfg(feature = "audit")]
        let reference_plan =
            self.verifies_cycles.then(|| self.matchmaker.plan_without_caches(now.unix(), seed, &get_priority));
        let matches = self.matchmaker.run_cycle(now.unix(), seed, &get_priority);
        #[cfg(feature = "audit")]
        if let Some(reference) = &reference_plan {
            reference.assert_same_plan(&matches);
        }
        self.rematch_to_free_slot(now, seed);
        self.send_matches(matches, now);
        self.charge_usage(now);
        self.send_cycle_results(now, seed);
        #[cfg(feature = "audit")]
        if let Some(reference) = &reference_plan {
            reference.assert_same_reasons(&self.matchmaker);
        }
        self.next_cycle = self.compute_next_cycle_time(now);
        self.needs_cycle = false;
    }

    /// Returns the monotonic time of the next cycle if no event arrives first.
    fn compute_next_cycle_time(&self, now: Now) -> Duration {
        let to_monotonic =
            |unix_time: i64| now.monotonic + Duration::from_secs(unix_time.max(0) as u64).saturating_sub(now.wall);
        let timers = [
            self.matchmaker.get_next_retry_time().map(to_monotonic),
            self.matches.get_next_renewal(),
            self.gang_matches.get_next_deadline(now.monotonic),
        ];
        timers.into_iter().flatten().fold(now.monotonic + self.matchmaker.policy().interval, Duration::min)
    }

    fn charge_usage(&mut self, now: Now) {
        for account in &self.matchmaker.usage_tracker().accounts {
            self.accountant.set_usage(&account.name, account.usage.to_f64(), account.claim_count, now);
        }
    }

    fn save_accounts(&mut self, now: Now) {
        let accounts = self.accountant.take_unsaved(now).into_iter();
        self.effects.changes.extend(accounts.map(|(name, account)| Change::PutAccount(name, account, now.wall)));
        self.effects.changes.extend(self.accountant.remove_expired(now).into_iter().map(Change::DeleteAccount));
        self.effects.changes.extend(self.matches.take_ended());
        self.next_save = now.monotonic + SAVE_INTERVAL;
    }
}
