//! Checks that a gang runs with all of its members or with none.

use std::collections::{BTreeMap, BTreeSet};

use kuntur_classad::Ad;
use kuntur_model::{Gang, GangFailurePolicy, MemberLossAction, attr, get_node_number};

use super::matches::MAX_PROPAGATION_DELAY;
use super::{Auditor, GlobalJobId, RunEnd, RunRecord};

/// A process's position in its gang.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GangNode {
    /// The number of times that the whole gang has been started.
    pub run_count: i64,
    pub node: i64,
    pub size: i64,
    pub failure_policy: GangFailurePolicy,
}

impl GangNode {
    pub fn from_ad(job: &Ad) -> Option<GangNode> {
        let gang = Gang::from_ad(job).unwrap()?;
        let failure_policy = GangFailurePolicy::from_ad(job).unwrap();
        let node = get_node_number(job).expect("a member has a number");
        let size = job.int(&*attr::GANG_SIZE).unwrap_or(0);
        assert!((gang.min_size.into()..=gang.max_size.into()).contains(&size) && node < size, "node {node} of {size}");
        Some(GangNode { run_count: job.int("JobRunCount").unwrap_or(0), node, size, failure_policy })
    }

    pub fn can_run_with(self, other: GangNode) -> bool {
        self.run_count == other.run_count && self.node != other.node
    }
}

impl Auditor {
    /// Returns the last process of each node in the latest run of the gang `job`.
    fn get_last_members(&self, job: GlobalJobId) -> BTreeMap<i64, &RunRecord> {
        let runs = self.attempts.range((job, 0)..=(job, u32::MAX)).map(|(_, index)| &self.runs[*index]);
        let member_runs = runs.filter_map(|run| Some((run.gang_node?, run)));
        let run_count = member_runs.clone().map(|(gang_node, _)| gang_node.run_count).max();
        member_runs
            .filter(|(gang_node, _)| Some(gang_node.run_count) == run_count)
            .map(|(gang_node, run)| (gang_node.node, run))
            .collect()
    }

    pub(super) fn check_gang_completed(&self, job: GlobalJobId) {
        let members = self.get_last_members(job);
        let gang_node =
            members.get(&0).and_then(|run| run.gang_node).unwrap_or_else(|| panic!("{job} never had a node 0"));
        for node in 0..if gang_node.failure_policy.waits_for_all { gang_node.size } else { 1 } {
            let end = members.get(&node).and_then(|run| run.ended);
            assert!(matches!(end, Some((_, RunEnd::Finished))), "{job} is completed, but node {node}'s end is {end:?}");
        }
        assert!(self.running_processes().all(|run| run.job != job), "{job} is completed, but a member still runs");
    }

    /// Checks that when a gang loses a member and does not wait for a replacement, the other members are signalled.
    /// Does nothing after an injected fault, which can delay the signals.
    pub fn check_no_partial_gangs(&self) {
        let mut gang_runs = BTreeMap::<_, Vec<_>>::new();
        for (run, gang_node) in
            self.runs.iter().filter(|_| !self.had_faults).filter_map(|run| Some((run, run.gang_node?)))
        {
            gang_runs.entry((run.job, gang_node.run_count)).or_default().push((run, gang_node));
        }
        for members in gang_runs.into_values() {
            let (first, GangNode { size, failure_policy, .. }) = members[0];
            let started_together =
                members.iter().filter(|(run, _)| run.started <= first.started + MAX_PROPAGATION_DELAY);
            let nodes: BTreeSet<_> = started_together.map(|(_, gang_node)| gang_node.node).collect();
            let losses = members.iter().filter_map(|(run, _)| run.ended.filter(|(_, end)| *end == RunEnd::Killed));
            let losses = losses
                .map(|(time, _)| time)
                .filter(|_| !matches!(failure_policy.on_member_loss, MemberLossAction::Wait(_)));
            let Some(failure_time) = losses.chain((nodes.len() as i64 != size).then_some(first.started)).min() else {
                continue;
            };
            for (run, _) in members {
                let signal_time = run.signalled.or(run.ended.map(|(time, _)| time));
                assert!(
                    signal_time.is_some_and(|time| time <= failure_time + MAX_PROPAGATION_DELAY),
                    "a member was not signalled after its gang failed at {failure_time:?}: {run:?}"
                );
            }
        }
    }
}
