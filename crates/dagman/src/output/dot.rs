//! The Graphviz file of `DOT`. A join node is a point.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use kuntur_model::Clock;

use crate::engine::NodeStatus;
use crate::{Engine, NodeId, NodeKind};

pub(super) fn write_dot(out: &mut dyn Write, engine: &Engine, header_path: Option<&Path>) -> io::Result<()> {
    let dag = engine.dag();
    let escape_name = |node| dag.get_name(node).replace('\\', "\\\\").replace('"', "\\\"");
    let is_shown = |node: &NodeId| {
        let is_connected = !dag.graph.get_parents(*node).is_empty() && !dag.graph.get_children(*node).is_empty();
        dag.get_kind(*node) != NodeKind::Join || is_connected
    };
    let shown_nodes = (0..dag.nodes.len() as NodeId).filter(is_shown);
    writeln!(out, "digraph DAG {{\n    label=\"DAGMan Job status at {}\";\n", super::format_time(Clock::unix()))?;
    if let Some(path) = header_path {
        io::copy(&mut File::open(path)?, out)?;
    }
    for node in shown_nodes.clone() {
        let name = escape_name(node);
        let (shape, suffix, style) = match engine.get_status(node) {
            _ if dag.get_kind(node) == NodeKind::Join => {
                writeln!(out, "    \"{name}\" [shape=point];")?;
                continue;
            }
            NodeStatus::NotReady | NodeStatus::Ready | NodeStatus::Futile => ("ellipse", "I", ""),
            NodeStatus::PreScript => ("ellipse", "Pre", " style=dotted"),
            NodeStatus::Submitted => ("ellipse", "R", " peripheries=2"),
            NodeStatus::PostScript => ("ellipse", "Post", " style=dotted"),
            NodeStatus::Done => ("ellipse", "Done", " style=bold"),
            NodeStatus::Failed => ("box", "E", ""),
        };
        writeln!(out, "    \"{name}\" [shape={shape} label=\"{name} ({suffix})\"{style}];")?;
    }
    writeln!(out)?;
    for node in shown_nodes {
        for child in dag.graph.get_children(node).iter().filter(|child| is_shown(&child.node)) {
            let style = if child.is_weak { " [style=dashed]" } else { "" };
            writeln!(out, "    \"{}\" -> \"{}\"{style};", escape_name(node), escape_name(child.node))?;
        }
    }
    writeln!(out, "}}")
}
