//! Parses DAG files.
//!
//! A command may name a node that is defined later, so each scope takes two passes: the first runs the `definitions`
//! and `directives`, and the second the `edges` and `node_commands`.

mod definitions;
mod directives;
mod edges;
mod node_commands;
pub(crate) mod words;

use std::path::{Path, PathBuf};

use edges::Splice;
use indexmap::IndexMap;
use kuntur_config::{Error, Origin, format_suggestion};
pub(crate) use node_commands::parse_retry;
use words::{Lines, Words};

use crate::dag::{Dag, DagSource, NodeKind, Scope};
use crate::graph::{Edge, Graph, NodeId};

const MAX_NODES: usize = 10_000_000;
const MAX_EDGES: usize = 100_000_000;
/// The limit on nested `SPLICE` and `INCLUDE` commands.
const MAX_DEPTH: usize = 50;
/// A file counts once for each time that it is spliced or included.
const MAX_FILE_COUNT: usize = 1_000_000;
/// The limit on the size of all files, counted in the same way, and of the nodes' names and directories.
const MAX_TOTAL_BYTES: usize = 1 << 30;
const MAX_NAME_BYTES: usize = 1000;
const MAX_LISTED_CYCLE_NODES: usize = 50;
const MAX_WARNINGS: usize = 100;

#[derive(Clone, Copy, PartialEq)]
enum Keyword {
    Node(NodeKind),
    SubmitDescription,
    Splice,
    Include,
    Parent,
    Weak,
    Done,
    MaxJobs,
    ForNode(node_commands::Parser),
    Directive(directives::Parser),
    Unsupported,
}

const KEYWORDS: [(&str, Keyword); 31] = {
    use directives::Parser as Directive;
    use node_commands::Parser as ForNode;
    [
        ("JOB", Keyword::Node(NodeKind::Job)),
        ("PARENT", Keyword::Parent),
        ("VARS", Keyword::ForNode(ForNode::Variables)),
        ("RETRY", Keyword::ForNode(ForNode::Retry)),
        ("SCRIPT", Keyword::ForNode(ForNode::Script)),
        ("CATEGORY", Keyword::ForNode(ForNode::Category)),
        ("PRIORITY", Keyword::ForNode(ForNode::Priority)),
        ("ABORT-DAG-ON", Keyword::ForNode(ForNode::AbortOn)),
        ("PRE_SKIP", Keyword::ForNode(ForNode::PreSkip)),
        ("SAVE_POINT_FILE", Keyword::ForNode(ForNode::SavePoint)),
        ("TOLERANCE", Keyword::ForNode(ForNode::Tolerance)),
        ("SUBDAG", Keyword::Node(NodeKind::SubDag)),
        ("FINAL", Keyword::Node(NodeKind::Final)),
        ("SERVICE", Keyword::Node(NodeKind::Service)),
        ("SUBMIT-DESCRIPTION", Keyword::SubmitDescription),
        ("SPLICE", Keyword::Splice),
        ("INCLUDE", Keyword::Include),
        ("WEAK", Keyword::Weak),
        ("DONE", Keyword::Done),
        ("MAXJOBS", Keyword::MaxJobs),
        ("CONFIG", Keyword::Directive(Directive::Config)),
        ("ENV", Keyword::Directive(Directive::Environment)),
        ("SET_JOB_ATTR", Keyword::Directive(Directive::JobAttribute)),
        ("NODE_STATUS_FILE", Keyword::Directive(Directive::StatusFile)),
        ("JOBSTATE_LOG", Keyword::Directive(Directive::JobStateLog)),
        ("DOT", Keyword::Directive(Directive::Dot)),
        ("REJECT", Keyword::Directive(Directive::Reject)),
        ("PROVISIONER", Keyword::Unsupported),
        ("CONNECT", Keyword::Unsupported),
        ("PIN_IN", Keyword::Unsupported),
        ("PIN_OUT", Keyword::Unsupported),
    ]
};

#[derive(Clone, Copy)]
struct Location {
    /// An index into `Parser::file_origins`.
    file: u32,
    line: u32,
}

struct Parser<'a> {
    source: &'a DagSource,
    read_file: &'a dyn Fn(&Path) -> Result<String, String>,
    dag: Dag,
    edges: Vec<Edge>,
    /// For each `PARENT` line, the index of its first edge.
    edge_locations: Vec<(u32, Location)>,
    file_origins: Vec<Origin>,
    total_bytes: usize,
    depth: usize,
}

/// The state of one DAG file or splice while it is parsed.
#[derive(Default)]
struct ScopeState {
    index: u32,
    /// The prefix of its nodes' names.
    prefix: String,
    directory: PathBuf,
    is_splice: bool,
    nodes: Vec<NodeId>,
    splices: IndexMap<String, Splice>,
    descriptions: IndexMap<String, u32>,
    /// The commands for the second pass, each with its index in `KEYWORDS` and its end in `deferred_text`.
    deferred_commands: Vec<(Location, u8, u32)>,
    deferred_text: String,
}

pub(crate) fn parse_dag(source: &DagSource, read_file: &dyn Fn(&Path) -> Result<String, String>) -> Result<Dag, Error> {
    let mut parser = Parser {
        source,
        read_file,
        dag: Dag::default(),
        edges: Vec::new(),
        edge_locations: Vec::new(),
        file_origins: Vec::new(),
        total_bytes: 0,
        depth: 0,
    };
    for (index, file) in source.files.iter().enumerate() {
        let mut scope = ScopeState::default();
        if source.files.len() > 1 {
            scope.prefix = format!("{index}.");
        }
        if source.uses_dag_directory {
            scope.directory = Path::new(file).parent().map_or_default(Path::to_owned);
        }
        parser.parse_scope(&mut scope, Path::new(file), &Origin::new("DAG file"))?;
    }
    parser.finish()
}

impl Parser<'_> {
    /// Returns the index of the scope's first own edge. `referrer` is where `path` is named.
    fn parse_scope(&mut self, scope: &mut ScopeState, path: &Path, referrer: &Origin) -> Result<usize, Error> {
        scope.index = self.dag.scopes.len() as u32;
        self.dag.scopes.push(Scope::default());
        self.run_first_pass(scope, path, referrer)?;
        self.resolve_descriptions(scope);
        let first_edge = self.edges.len();
        let text = std::mem::take(&mut scope.deferred_text);
        let mut start = 0;
        for (location, keyword_index, end) in std::mem::take(&mut scope.deferred_commands) {
            let (name, keyword) = KEYWORDS[keyword_index as usize];
            let mut words = Words(&text[start..end as usize]);
            start = end as usize;
            let result = match keyword {
                Keyword::Parent | Keyword::Weak => self.parse_edges(scope, &mut words, keyword, location),
                Keyword::ForNode(parser) => self.parse_node_command(scope, &mut words, parser),
                Keyword::Done => self.parse_done(scope, &mut words),
                _ => self.parse_max_jobs(scope, &mut words),
            };
            result.and_then(|()| words.expect_end()).map_err(|message| self.to_error(location, name, &message))?;
        }
        Ok(first_edge)
    }

    fn run_first_pass(&mut self, scope: &mut ScopeState, path: &Path, referrer: &Origin) -> Result<(), Error> {
        let text = self.load_file(path).map_err(|message| referrer.error(message))?;
        let file = self.file_origins.len() as u32;
        self.file_origins.push(Origin::new(&path.to_string_lossy()));
        self.depth += 1;
        let mut lines = Lines::new(&text);
        while let Some((number, command)) = lines.next_command() {
            let location = Location { file, line: number as u32 };
            let mut words = Words(&command);
            let Some(first_word) = words.next() else { continue };
            let keyword_index =
                find_keyword(first_word, &command).map_err(|message| self.to_origin(location).error(message))?;
            let (name, keyword) = KEYWORDS[keyword_index];
            let result = match keyword {
                Keyword::Node(kind) => self.parse_node(scope, &mut words, &mut lines, kind, location),
                Keyword::SubmitDescription => self.parse_named_description(scope, &mut words, &mut lines, location),
                Keyword::Directive(parser) => self.parse_directive(scope, &mut words, parser, location),
                Keyword::Unsupported => Err("this command is not supported".to_owned()),
                Keyword::Splice => {
                    self.parse_splice(scope, &mut words, location)?;
                    Ok(())
                }
                Keyword::Include => {
                    let path = words.read_path("a file").map_err(|message| self.to_error(location, name, &message))?;
                    self.run_first_pass(scope, &scope.directory.join(path), &self.to_origin(location))?;
                    Ok(())
                }
                _ => {
                    scope.deferred_text.push_str(words.0);
                    scope.deferred_commands.push((location, keyword_index as u8, scope.deferred_text.len() as u32));
                    continue;
                }
            };
            result.and_then(|()| words.expect_end()).map_err(|message| self.to_error(location, name, &message))?;
        }
        self.depth -= 1;
        Ok(())
    }

    fn load_file(&mut self, path: &Path) -> Result<String, String> {
        if self.depth > MAX_DEPTH {
            return Err(format!("splices and includes nest more than {MAX_DEPTH} deep; does a file contain itself?"));
        } else if self.file_origins.len() >= MAX_FILE_COUNT {
            return Err(format!("the workflow has more than {MAX_FILE_COUNT} splices and includes"));
        }
        let text = (self.read_file)(&self.source.directory.join(path))?;
        self.charge_bytes(text.len())?;
        Ok(text)
    }

    fn charge_bytes(&mut self, byte_count: usize) -> Result<(), String> {
        self.total_bytes += byte_count;
        if self.total_bytes > MAX_TOTAL_BYTES {
            return Err(format!(
                "with all its splices, the workflow exceeds the limit of {} GiB",
                MAX_TOTAL_BYTES >> 30
            ));
        }
        Ok(())
    }

    /// Returns the node that `scope` calls `name`.
    fn find_node(&self, scope: &ScopeState, name: &str) -> Result<NodeId, String> {
        let node = match scope.prefix.is_empty() {
            true => self.dag.find_node(name),
            false => self.dag.find_node(&format!("{}{name}", scope.prefix)),
        };
        node.filter(|node| self.dag.nodes[*node as usize].scope == scope.index).ok_or_else(|| {
            if scope.splices.contains_key(name) {
                return format!("{name} is a splice, and this command needs a node");
            }
            let names = scope.nodes.iter().map(|node| &self.dag.get_name(*node)[scope.prefix.len()..]);
            format!("there is no node {name:.100}{}", format_suggestion(name, names))
        })
    }

    fn warn(&mut self, location: Location, message: &str) {
        if self.dag.warnings.len() < MAX_WARNINGS {
            self.dag.warnings.push(self.to_origin(location).warning(message));
        }
    }

    fn to_origin(&self, location: Location) -> Origin {
        Origin { line: Some(location.line as usize), ..self.file_origins[location.file as usize].clone() }
    }

    fn to_error(&self, location: Location, command: &str, message: &str) -> Error {
        self.to_origin(location).error(format!("{command}: {message}"))
    }

    fn finish(mut self) -> Result<Dag, Error> {
        self.dag.graph = Graph::new(self.dag.nodes.len(), &self.edges);
        match self.dag.graph.find_cycle() {
            Some(cycle) => Err(self.describe_cycle(&cycle)),
            None => Ok(self.dag),
        }
    }

    /// Locates the error at the cycle's last `PARENT` line.
    fn describe_cycle(&self, cycle: &[NodeId]) -> Error {
        let successors = cycle.iter().copied().cycle().skip(1);
        let cycle_edges: rustc_hash::FxHashMap<_, _> = cycle.iter().copied().zip(successors).collect();
        let last_edge = self.edges.iter().rposition(|edge| cycle_edges.get(&edge.parent) == Some(&edge.child));
        let line_count = self.edge_locations.partition_point(|(first_edge, _)| Some(*first_edge as usize) <= last_edge);
        let mut nodes: Vec<_> = cycle.iter().filter(|node| self.dag.get_kind(**node) != NodeKind::Join).collect();
        nodes.extend(nodes.first().copied());
        let mut names: Vec<_> =
            nodes.iter().take(MAX_LISTED_CYCLE_NODES).map(|node| self.dag.get_name(**node)).collect();
        names.extend((nodes.len() > names.len()).then_some("..."));
        let path = if names.is_empty() { "an empty splice depends on itself".to_owned() } else { names.join(" -> ") };
        self.to_origin(self.edge_locations[line_count - 1].1).error(format!("this edge completes a cycle: {path}"))
    }
}

/// Returns the index in `KEYWORDS` of `word`, which is the first of `command`.
fn find_keyword(word: &str, command: &str) -> Result<usize, String> {
    if command.contains(['\0', '\r']) {
        return Err("expected UTF-8 text with lines that end in LF or CRLF".to_owned());
    }
    KEYWORDS.iter().position(|(name, _)| name.eq_ignore_ascii_case(word)).ok_or_else(|| {
        let suggestion = format_suggestion(word, KEYWORDS.map(|(name, _)| name));
        format!("{word:.100} is not a DAG command{suggestion}")
    })
}
