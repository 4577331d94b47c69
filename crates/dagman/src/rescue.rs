//! Rescue files, which list the nodes that a later run skips. Save point files have the same format.

use std::io::{self, Write};
use std::path::Path;

use kuntur_config::{Error, Origin};

use crate::dag::NodeCommand;
use crate::engine::NodeStatus;
use crate::parse::parse_retry;
use crate::parse::words::{Lines, Words};
use crate::{Dag, DagSource, Engine, NodeKind};

impl Dag {
    /// Applies the `DONE` and `RETRY` lines of the rescue file at `path`.
    pub(crate) fn apply_rescue_file(&mut self, path: &Path) -> Result<(), Error> {
        let text = kuntur_config::macros::read_file(path).map_err(|error| Origin::new("rescue file").error(error))?;
        let mut lines = Lines::new(&text);
        while let Some((number, command)) = lines.next_command() {
            self.apply_rescue_command(&mut Words(&command)).map_err(|message| {
                Origin { line: Some(number), ..Origin::new(&path.to_string_lossy()) }.error(message)
            })?;
        }
        Ok(())
    }

    fn apply_rescue_command(&mut self, words: &mut Words) -> Result<(), String> {
        let is_done = words.read_option(&[("DONE", true), ("RETRY", false)]).ok_or("expected DONE or RETRY")?;
        let name = words.read_word("a node name")?;
        let node = self.find_node(name).ok_or_else(|| {
            format!("the workflow has no node {name:.100}; delete this line, or start from the beginning with -force")
        })?;
        match is_done {
            true => self.nodes[node as usize].is_done = self.get_kind(node) != NodeKind::Final,
            false => self.add_command(node, NodeCommand::Retry(parse_retry(words)?)),
        }
        words.expect_end()
    }
}

pub(crate) fn write_rescue_file(out: &mut dyn Write, engine: &Engine, source: &DagSource) -> io::Result<()> {
    let dag = engine.dag();
    let progress = engine.get_progress();
    let files = kuntur_model::escape_control_characters(&source.files.join(" ")).into_owned();
    writeln!(out, "# Rescue DAG file, created after running\n#   the {files} DAG file")?;
    writeln!(out, "# Created {} UTC", jiff::Timestamp::now().strftime("%-m/%-d/%Y %H:%M:%S"))?;
    writeln!(out, "# Rescue DAG version: 2.0.1 (partial)\n#\n# Total number of Nodes: {}", progress.node_count)?;
    writeln!(out, "# Nodes premarked DONE: {}", progress.count(NodeStatus::Done))?;
    write!(out, "# Nodes that failed: {}\n#   ", progress.count(NodeStatus::Failed))?;
    for (node, _) in engine.iter_failures() {
        write!(out, "{},", dag.get_name(node))?;
    }
    writeln!(out, "<ENDLIST>\n")?;
    write_done_nodes(out, engine)?;
    for node in dag.iter_nodes().filter(|node| engine.get_status(*node) != NodeStatus::Done) {
        let retry = dag.get_settings(node).retry;
        if retry.max_count > 0 {
            let used_count = if engine.settings().resets_retries { 0 } else { engine.get_retry_count(node) };
            write!(out, "RETRY {} {}", dag.get_name(node), retry.max_count.saturating_sub(used_count))?;
            writeln!(out, "{}", retry.unless_exit.map_or_default(|code| format!(" UNLESS-EXIT {code}")))?;
        }
    }
    Ok(())
}

pub(crate) fn write_done_nodes(out: &mut dyn Write, engine: &Engine) -> io::Result<()> {
    for node in engine.dag().iter_nodes().filter(|node| engine.get_status(*node) == NodeStatus::Done) {
        write_done_node(out, engine.dag(), node)?;
    }
    Ok(())
}

/// FINAL and SERVICE nodes are omitted, because every run has them.
pub(crate) fn write_done_node(out: &mut dyn Write, dag: &Dag, node: crate::NodeId) -> io::Result<()> {
    match dag.get_kind(node) {
        NodeKind::Job | NodeKind::SubDag => writeln!(out, "DONE {}", dag.get_name(node)),
        _ => Ok(()),
    }
}
