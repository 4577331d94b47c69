//! Starts the nodes whose parents have finished, and marks the descendants of a failed node as futile.

use std::collections::VecDeque;

use super::{Engine, NodeStatus};
use crate::{NodeId, NodeKind};

impl Engine {
    /// Derives all parent counts and futile nodes from the nodes that have finished. Takes linear time.
    pub(super) fn resolve_dependencies(&mut self) {
        let mut roots = Vec::new();
        let mut finished = VecDeque::new();
        for node in 0..self.nodes.len() as NodeId {
            if self.get_status(node) == NodeStatus::Futile || self.dag.get_kind(node) == NodeKind::Join {
                self.set_status(node, NodeStatus::NotReady);
            }
            let parent_count = self.dag.graph.get_parents(node).len() as u32;
            self.nodes[node as usize].pending_parent_count = parent_count;
            match self.get_status(node) {
                NodeStatus::Done | NodeStatus::Failed => finished.push_back(node),
                NodeStatus::NotReady if parent_count == 0 && Some(node) != self.dag.final_node => roots.push(node),
                _ => {}
            }
        }
        for node in roots {
            self.release_node(node, &mut finished);
        }
        self.propagate_results(finished);
    }

    /// Applies the result of each `finished` node to its descendants.
    pub(super) fn propagate_results(&mut self, mut finished: VecDeque<NodeId>) {
        let dag = self.dag.clone();
        while let Some(node) = finished.pop_front() {
            let status = self.get_status(node);
            for child in dag.graph.get_children(node) {
                let is_satisfied = status == NodeStatus::Done || (status == NodeStatus::Failed && child.is_weak);
                let state = &mut self.nodes[child.node as usize];
                state.pending_parent_count -= u32::from(is_satisfied);
                if state.status != NodeStatus::NotReady {
                    continue;
                }
                if !is_satisfied {
                    self.set_status(child.node, NodeStatus::Futile);
                    finished.push_back(child.node);
                } else if state.pending_parent_count == 0 {
                    self.release_node(child.node, &mut finished);
                }
            }
        }
    }

    fn release_node(&mut self, node: NodeId, finished: &mut VecDeque<NodeId>) {
        if self.dag.get_kind(node) == NodeKind::Join {
            self.set_status(node, NodeStatus::Done);
            finished.push_back(node);
        } else {
            self.start_attempt(node);
        }
    }
}
