//! The history of each match, which traces an eviction to its preemptor.

use std::collections::BTreeMap;
use std::time::Duration;

use kuntur_model::{ClaimId, GangPosition};
use kuntur_protocol::messages::{NegotiatorToStartd, StartdToNegotiator};

use super::{GlobalJobId, RunRecord};
use crate::Host;

/// The maximum time for a change to reach all daemons in a pool without faults.
pub const MAX_PROPAGATION_DELAY: Duration = Duration::from_secs(1);

struct Match {
    job: GlobalJobId,
    startd: Host,
    victims: Vec<ClaimId>,
    matched_at: Duration,
    ended_at: Option<Duration>,
    member: Option<GangPosition>,
    has_fetched: bool,
    has_run: bool,
}

/// The target of a user's or admin's command.
#[derive(PartialEq)]
enum Target {
    Job(GlobalJobId),
    Machine(Host),
}

#[derive(Default)]
pub struct MatchHistory {
    by_claim: BTreeMap<ClaimId, Match>,
    interventions: Vec<(Duration, Target)>,
}

impl MatchHistory {
    pub fn record_sent_message(&mut self, startd: Host, message: &NegotiatorToStartd, now: Duration) {
        match message {
            NegotiatorToStartd::Match(sent_match) => {
                let job = GlobalJobId { schedd: Host::from_name(&sent_match.schedd), id: sent_match.job_id };
                let victims = sent_match.victims.iter().map(|(victim, _)| *victim).collect();
                let record = Match {
                    job,
                    startd,
                    victims,
                    matched_at: now,
                    ended_at: None,
                    member: sent_match.gang_position,
                    has_fetched: false,
                    has_run: false,
                };
                assert!(
                    self.by_claim.insert(sent_match.claim, record).is_none(),
                    "two matches have the id {}",
                    sent_match.claim
                );
            }
            NegotiatorToStartd::Renew { claim, job, .. } => {
                _ = self.by_claim.entry(*claim).and_modify(|record| record.job.id = *job)
            }
            NegotiatorToStartd::Command(..) => self.interventions.push((now, Target::Machine(startd))),
            _ => {}
        }
    }

    pub fn record_startd_update(&mut self, message: &StartdToNegotiator, now: Duration) {
        if let StartdToNegotiator::Update(update) = message {
            for (claim, _) in &update.ended {
                self.by_claim.entry(*claim).and_modify(|record| record.ended_at = Some(now));
            }
        }
    }

    pub fn record_job_action(&mut self, job: GlobalJobId, now: Duration) {
        self.interventions.push((now, Target::Job(job)));
    }

    pub fn record_start(&mut self, claim: ClaimId) {
        self.by_claim.entry(claim).and_modify(|record| record.has_run = true);
    }

    pub fn record_fetch(&mut self, claim: ClaimId) {
        self.by_claim.entry(claim).and_modify(|record| record.has_fetched = true);
    }

    /// Returns the match of `claim` and the other matches of its gang.
    fn list_gang_matches(&self, claim: ClaimId) -> impl Iterator<Item = (&ClaimId, &Match)> {
        let get_first_claim = |record: &Match| record.member.map(|member| member.first_claim);
        let first_claim = get_first_claim(&self.by_claim[&claim]);
        let later_matches = self.by_claim.range(first_claim.unwrap_or(claim)..);
        later_matches.take_while(move |(id, record)| {
            **id == claim || (first_claim.is_some() && get_first_claim(record) == first_claim)
        })
    }

    /// Checks that a gang member's claim is not reused, and that all members have fetched their job before `run`
    /// starts.
    pub fn check_all_have_claimed(&self, run: &RunRecord) {
        let Match { member, has_run, .. } = self.by_claim[&run.claim];
        assert!(
            member.is_some() == run.gang_node.is_some() && !(member.is_some() && has_run),
            "a reused claim: {run:?}"
        );
        let fetched_count = self.list_gang_matches(run.claim).filter(|(_, record)| record.has_fetched).count();
        assert!(
            member.is_none_or(|member| member.member_count as usize == fetched_count),
            "{fetched_count} members have claimed: {run:?}"
        );
    }

    pub fn count(&self) -> usize {
        self.by_claim.len()
    }

    pub fn get_schedd(&self, claim: ClaimId) -> Host {
        self.by_claim[&claim].job.schedd
    }

    /// Returns the time at which `claim` was matched, and whether it has run a job.
    pub fn get_claim_history(&self, claim: ClaimId) -> (Duration, bool) {
        (self.by_claim[&claim].matched_at, self.by_claim[&claim].has_run)
    }

    /// Returns true if a match that evicted `victim` ran a job, was displaced by a match that did, or lost its job or
    /// machine to a command or another claim. The members of a gang count as one match.
    pub fn was_eviction_justified(&self, victim: ClaimId, runs: &[RunRecord]) -> bool {
        self.by_claim
            .iter()
            .filter(|(_, preemptor)| preemptor.victims.contains(&victim))
            .flat_map(|(claim, _)| self.list_gang_matches(*claim))
            .any(|(claim, preemptor)| {
                let lifetime = preemptor.matched_at.saturating_sub(MAX_PROPAGATION_DELAY)
                    ..preemptor.ended_at.map_or(Duration::MAX, |end| end + MAX_PROPAGATION_DELAY);
                let targets = [Target::Job(preemptor.job), Target::Machine(preemptor.startd)];
                preemptor.has_run
                    || self
                        .interventions
                        .iter()
                        .any(|(time, target)| lifetime.contains(time) && targets.contains(target))
                    || runs.iter().any(|run| run.job == preemptor.job && lifetime.contains(&run.started))
                    || self.was_eviction_justified(*claim, runs)
            })
    }
}
