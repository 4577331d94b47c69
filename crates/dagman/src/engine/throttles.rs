//! Starts the waiting jobs and scripts that the limits allow.

use std::collections::BinaryHeap;

use super::{Engine, NodeStatus, Note};
use crate::{Limit, NodeId, NodeKind, ScriptKind};

/// The maximum number of nodes that one flush starts, which bounds the size of a commit.
const MAX_BATCH_NODES: usize = 1000;

/// The greatest goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ReadyNode {
    priority: i32,
    order: i64,
    node: NodeId,
}

#[derive(Default)]
struct Category {
    submitted_count: usize,
    /// The ready nodes that reached the front of the queue while the category was full.
    deferred: BinaryHeap<ReadyNode>,
}

pub(super) struct ReadyQueue {
    nodes: BinaryHeap<ReadyNode>,
    categories: Vec<Category>,
    last_sequence_number: i64,
}

impl ReadyQueue {
    pub fn new(category_count: usize) -> ReadyQueue {
        let categories = std::iter::repeat_with(Category::default).take(category_count).collect();
        ReadyQueue { nodes: BinaryHeap::new(), categories, last_sequence_number: 0 }
    }

    /// Counts a node of category `index` that has entered or left the schedd's queue.
    pub fn update_category(&mut self, index: u32, has_entered: bool) {
        let category = &mut self.categories[index as usize];
        if has_entered {
            category.submitted_count += 1;
        } else {
            category.submitted_count -= 1;
            self.nodes.extend(category.deferred.pop());
        }
    }

    pub fn clear(&mut self) {
        self.nodes.clear();
        for category in &mut self.categories {
            category.deferred.clear();
        }
    }
}

impl Engine {
    /// Makes `node` ready. If `is_first`, it goes before the other nodes of its priority.
    pub(super) fn enqueue_job(&mut self, node: NodeId, is_first: bool) {
        if self.is_stopping(node) {
            return self.set_status(node, NodeStatus::NotReady);
        }
        self.set_status(node, NodeStatus::Ready);
        let is_service = self.dag.get_kind(node) == NodeKind::Service;
        let priority = if is_service { i32::MAX } else { self.dag.get_settings(node).priority };
        self.ready.last_sequence_number += 1;
        let order = if is_first { self.ready.last_sequence_number } else { -self.ready.last_sequence_number };
        self.ready.nodes.push(ReadyNode { priority, order, node });
    }

    /// Returns why no PRE script or job may start.
    fn find_pause_reason(&self) -> Option<&'static str> {
        match self.stop {
            None if self.is_halted => Some("the DAG's halt file exists"),
            None if self.is_paused == Some(true) => Some("the DAG is paused"),
            _ => None,
        }
    }

    fn get_idle_capacity(&self) -> usize {
        self.settings.get_capacity(Limit::Idle, self.job_counts.idle + self.job_counts.held)
    }

    /// Returns the limit that keeps every ready node from being submitted.
    fn find_job_limit(&self) -> Option<Limit> {
        if self.settings.get_capacity(Limit::Jobs, self.count(NodeStatus::Submitted)) == 0 {
            return Some(Limit::Jobs);
        }
        (self.get_idle_capacity() == 0).then_some(Limit::Idle)
    }

    fn is_category_full(&self, category: u32) -> bool {
        let max_count = self.dag.categories[category as usize];
        max_count > 0 && self.ready.categories[category as usize].submitted_count >= max_count
    }

    pub(super) fn can_start_job(&self) -> bool {
        !self.ready.nodes.is_empty() && self.find_pause_reason().is_none() && self.find_job_limit().is_none()
    }

    pub(super) fn start_ready_jobs(&mut self) {
        self.effects.job_capacity = self.get_idle_capacity();
        let mut started_count = 0;
        while started_count < MAX_BATCH_NODES
            && self.effects.submissions.len() < self.effects.job_capacity
            && self.can_start_job()
            && let Some(ready) = self.ready.nodes.pop()
        {
            let node = ready.node;
            let category = self.dag.get_settings(node).category.filter(|category| self.is_category_full(*category));
            if self.dag.nodes[node as usize].is_noop {
                self.run_noop_job(node);
            } else if let Some(category) = category {
                self.ready.categories[category as usize].deferred.push(ready);
                continue;
            } else {
                self.set_status(node, NodeStatus::Submitted);
                self.effects.submissions.push(node);
            }
            started_count += 1;
        }
    }

    fn is_script_limit_reached(&self, kind: ScriptKind) -> bool {
        self.settings.get_capacity(Limit::for_script(kind), self.running_script_counts[kind as usize]) == 0
    }

    pub(super) fn start_waiting_scripts(&mut self) {
        for kind in ScriptKind::ALL {
            while !self.is_script_limit_reached(kind)
                && (kind != ScriptKind::Pre || self.find_pause_reason().is_none())
                && let Some(node) = self.waiting_scripts[kind as usize].pop_front()
            {
                self.running_script_counts[kind as usize] += 1;
                self.effects.scripts.push(self.build_script_run(node, kind));
                self.add_note(node, Note::ScriptStarted(kind));
            }
        }
    }

    fn describe_limit(&self, limit: Limit) -> String {
        let subject = ["queued nodes", "idle or held jobs", "PRE scripts", "POST scripts", "HOLD scripts"];
        let flag = limit.get_flag().to_ascii_lowercase();
        let count = self.settings.get_limit(limit);
        format!("the DAG has reached its limit on {}, which is {count} ({flag})", subject[limit as usize])
    }

    /// Returns why a ready node in `category` cannot be submitted.
    pub(super) fn describe_job_throttle(&self, category: Option<u32>) -> Option<String> {
        let describe_category = || {
            let index = category.filter(|category| self.is_category_full(*category))?;
            let (name, max_count) = self.dag.categories.get_index(index as usize)?;
            Some(format!("category {name} has reached its limit on queued nodes, which is {max_count} (MAXJOBS)"))
        };
        let pause_reason = self.find_pause_reason().map(str::to_owned);
        pause_reason
            .or_else(|| self.find_job_limit().map(|limit| self.describe_limit(limit)))
            .or_else(describe_category)
    }

    /// Returns why some jobs or scripts are not started, although their nodes' parents have finished.
    pub(super) fn describe_binding_throttle(&self) -> Option<String> {
        let describe_jobs = || {
            let category = self.ready.categories.iter().position(|category| !category.deferred.is_empty());
            self.describe_job_throttle(category.map(|index| index as u32)).filter(|_| self.count(NodeStatus::Ready) > 0)
        };
        let describe_scripts = || {
            let kind = ScriptKind::ALL.into_iter().find(|kind| !self.waiting_scripts[*kind as usize].is_empty())?;
            self.is_script_limit_reached(kind).then(|| self.describe_limit(Limit::for_script(kind)))
        };
        self.find_pause_reason().map(str::to_owned).or_else(describe_jobs).or_else(describe_scripts)
    }
}
