//! The edges between nodes, as adjacency arrays in both directions.

/// A node's index. Nodes are numbered in the order of their definitions.
pub type NodeId = u32;

/// One end of an edge.
#[derive(Clone, Copy, Debug, Default)]
pub struct Neighbour {
    pub node: NodeId,
    /// The child may also start after its parent has failed.
    pub is_weak: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Edge {
    pub parent: NodeId,
    pub child: NodeId,
    pub is_weak: bool,
}

#[derive(Debug, Default)]
pub struct Graph {
    children: Adjacency,
    parents: Adjacency,
}

#[derive(Debug, Default)]
struct Adjacency {
    /// The neighbours of node `n` are `neighbours[offsets[n]..offsets[n + 1]]`.
    offsets: Vec<u32>,
    neighbours: Vec<Neighbour>,
}

impl Adjacency {
    /// `get_ends` returns an edge's key and its neighbour. Neighbours keep the order of `edges`.
    fn new(node_count: usize, edges: &[Edge], get_ends: fn(&Edge) -> (NodeId, NodeId)) -> Adjacency {
        let mut offsets = vec![0; node_count + 1];
        for edge in edges {
            offsets[get_ends(edge).0 as usize] += 1;
        }
        for index in 1..offsets.len() {
            offsets[index] += offsets[index - 1];
        }
        let mut neighbours = vec![Neighbour::default(); edges.len()];
        for edge in edges.iter().rev() {
            let (key, node) = get_ends(edge);
            offsets[key as usize] -= 1;
            neighbours[offsets[key as usize] as usize] = Neighbour { node, is_weak: edge.is_weak };
        }
        Adjacency { offsets, neighbours }
    }

    fn get(&self, node: NodeId) -> &[Neighbour] {
        &self.neighbours[self.offsets[node as usize] as usize..self.offsets[node as usize + 1] as usize]
    }
}

impl Graph {
    pub fn new(node_count: usize, edges: &[Edge]) -> Graph {
        Graph {
            children: Adjacency::new(node_count, edges, |edge| (edge.parent, edge.child)),
            parents: Adjacency::new(node_count, edges, |edge| (edge.child, edge.parent)),
        }
    }

    pub fn get_children(&self, node: NodeId) -> &[Neighbour] {
        self.children.get(node)
    }

    pub fn get_parents(&self, node: NodeId) -> &[Neighbour] {
        self.parents.get(node)
    }

    pub fn edge_count(&self) -> usize {
        self.children.neighbours.len()
    }

    /// Returns the nodes of one cycle, each a parent of the next and the last of the first. Takes linear time.
    pub fn find_cycle(&self) -> Option<Vec<NodeId>> {
        let node_count = self.parents.offsets.len() as NodeId - 1;
        let mut parent_counts: Vec<u32> = (0..node_count).map(|node| self.get_parents(node).len() as u32).collect();
        let mut roots: Vec<NodeId> = (0..node_count).filter(|node| parent_counts[*node as usize] == 0).collect();
        while let Some(node) = roots.pop() {
            for child in self.get_children(node) {
                parent_counts[child.node as usize] -= 1;
                if parent_counts[child.node as usize] == 0 {
                    roots.push(child.node);
                }
            }
        }
        // Each remaining node has a remaining parent, so a walk along parents must repeat a node.
        let is_remaining = |node: &NodeId| parent_counts[*node as usize] > 0;
        let mut path = indexmap::IndexSet::new();
        let mut node = (0..node_count).find(is_remaining)?;
        while path.insert(node) {
            node = self.get_parents(node).iter().map(|parent| parent.node).find(is_remaining)?;
        }
        let start = path.get_index_of(&node)?;
        Some([node].into_iter().chain(path.into_iter().skip(start + 1).rev()).collect())
    }
}
