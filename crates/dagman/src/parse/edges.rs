//! `PARENT` lines, and the edges that connect a splice to its join nodes.

use rustc_hash::FxHashSet;

use super::words::Words;
use super::{Keyword, Location, MAX_EDGES, Parser, ScopeState};
use crate::dag::NodeKind;
use crate::graph::{Edge, NodeId};

/// Up to this many, the edges of a `PARENT` line are stored without a join node.
const MAX_DIRECT_EDGES: usize = 16;

/// The join nodes that stand for a splice in an edge.
#[derive(Clone, Copy)]
pub(super) struct Splice {
    /// The parent of its roots.
    entry: NodeId,
    /// The child of its leaves.
    exit: NodeId,
    /// The child of its leaves by weak edges.
    weak_exit: NodeId,
}

impl Splice {
    fn from_node(node: NodeId) -> Splice {
        Splice { entry: node, exit: node, weak_exit: node }
    }
}

impl Parser<'_> {
    pub(super) fn parse_edges(
        &mut self,
        scope: &ScopeState,
        words: &mut Words,
        keyword: Keyword,
        location: Location,
    ) -> Result<(), String> {
        let mut is_weak = keyword == Keyword::Weak;
        if is_weak && !words.skip_keyword("PARENT") {
            return Err("expected PARENT".to_owned());
        }
        let mut parents = smallvec::SmallVec::<[NodeId; 4]>::new();
        while !words.skip_keyword("CHILD") {
            let parent = self.find_endpoint(scope, words.read_word("CHILD and node names")?)?;
            parents.push(if is_weak { parent.weak_exit } else { parent.exit });
        }
        let mut children = smallvec::SmallVec::<[NodeId; 4]>::new();
        for name in words {
            children.push(self.find_endpoint(scope, name)?.entry);
        }
        if parents.is_empty() || children.is_empty() {
            return Err("expected at least one node on each side of CHILD".to_owned());
        }
        self.edge_locations.push((self.edges.len() as u32, location));
        if parents.len().min(children.len()) > 1 && parents.len() * children.len() > MAX_DIRECT_EDGES {
            let join = self.add_join_node(scope)?;
            for parent in std::mem::replace(&mut parents, smallvec::smallvec![join]) {
                self.add_edge(parent, join, is_weak)?;
            }
            is_weak = false;
        }
        for parent in parents {
            for child in &children {
                self.add_edge(parent, *child, is_weak)?;
            }
        }
        Ok(())
    }

    fn find_endpoint(&self, scope: &ScopeState, name: &str) -> Result<Splice, String> {
        if let Some(splice) = scope.splices.get(name) {
            return Ok(*splice);
        }
        let node = self.find_node(scope, name)?;
        match self.dag.get_kind(node) {
            NodeKind::Final | NodeKind::Service => {
                Err(format!("{name} is a FINAL or SERVICE node, which has no edges"))
            }
            _ => Ok(Splice::from_node(node)),
        }
    }

    fn add_edge(&mut self, parent: NodeId, child: NodeId, is_weak: bool) -> Result<(), String> {
        if self.edges.len() >= MAX_EDGES {
            return Err(format!("the workflow has more than {MAX_EDGES} edges"));
        }
        self.edges.push(Edge { parent, child, is_weak });
        Ok(())
    }

    /// Adds the join nodes of `scope`, whose own edges start at the index `first_edge`.
    pub(super) fn connect_splice(&mut self, scope: &ScopeState, first_edge: usize) -> Result<Splice, String> {
        let parents: FxHashSet<_> = self.edges[first_edge..].iter().map(|edge| edge.parent).collect();
        let children: FxHashSet<_> = self.edges[first_edge..].iter().map(|edge| edge.child).collect();
        let nodes = scope.nodes.iter().filter(|node| self.dag.get_kind(**node) != NodeKind::Service);
        let members: Vec<_> = nodes.copied().map(Splice::from_node).chain(scope.splices.values().copied()).collect();
        let entry = self.add_join_node(scope)?;
        if members.is_empty() {
            return Ok(Splice::from_node(entry));
        }
        let splice = Splice { entry, exit: self.add_join_node(scope)?, weak_exit: self.add_join_node(scope)? };
        for member in members {
            if !children.contains(&member.entry) {
                self.add_edge(entry, member.entry, false)?;
            }
            if !parents.contains(&member.exit) && !parents.contains(&member.weak_exit) {
                self.add_edge(member.exit, splice.exit, false)?;
                self.add_edge(member.weak_exit, splice.weak_exit, true)?;
            }
        }
        Ok(splice)
    }
}
