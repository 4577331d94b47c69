//! A parsed workflow.
//!
//! Its size is linear in that of its files. A `PARENT` line with many nodes on both sides, and each end of a splice, is
//! one *join node* with no work of its own. A command for `ALL_NODES` is stored once, and merged with a node's own
//! commands when its settings are read.

use std::path::{Path, PathBuf};
use std::time::Duration;

use indexmap::IndexSet;
use kuntur_config::{Error, Origin, Warning};
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::graph::{Graph, NodeId};
use crate::script::{Script, ScriptKind};

pub(crate) type NameSet = IndexSet<Box<str>, FxBuildHasher>;

/// The files that a workflow is read from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DagSource {
    /// The directory against which relative paths are resolved.
    pub directory: PathBuf,
    /// Several files form one workflow, in which each node has its file's index as a prefix.
    pub files: Vec<String>,
    /// Whether the paths in each file are relative to that file's directory.
    pub uses_dag_directory: bool,
}

#[derive(Debug, Default)]
pub struct Dag {
    pub(crate) names: NameSet,
    pub(crate) nodes: Vec<Node>,
    pub(crate) graph: Graph,
    pub(crate) scopes: Vec<Scope>,
    /// The nodes' commands, in the order of the files.
    pub(crate) commands: Vec<NodeCommand>,
    /// The nodes' directories, relative to [`DagSource::directory`].
    pub(crate) directories: NameSet,
    pub(crate) submit_paths: NameSet,
    pub(crate) descriptions: Vec<Description>,
    /// The `MAXJOBS` of each category. 0 is no limit.
    pub(crate) categories: indexmap::IndexMap<Box<str>, usize>,
    pub(crate) final_node: Option<NodeId>,
    pub(crate) directives: Directives,
    pub(crate) warnings: Vec<Warning>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeKind {
    Job,
    SubDag,
    Final,
    Service,
    Join,
}

#[derive(Debug)]
pub(crate) struct Node {
    pub kind: NodeKind,
    pub is_noop: bool,
    pub is_done: bool,
    /// Whether `submit` is an index into `descriptions` instead of `submit_paths`.
    pub is_inline: bool,
    pub submit: u32,
    pub directory: u32,
    pub scope: u32,
    pub commands: SmallVec<[u32; 4]>,
}

/// One DAG file or splice, with the files that it includes.
#[derive(Debug, Default)]
pub(crate) struct Scope {
    pub all_nodes_commands: Vec<u32>,
}

/// A submit description inside a DAG file.
#[derive(Debug)]
pub(crate) struct Description {
    pub text: String,
    pub origin: Origin,
    pub has_queue_statement: bool,
}

#[derive(Debug)]
pub(crate) enum NodeCommand {
    Variables(Variables),
    Script(Box<Script>),
    Retry(Retry),
    Category(u32),
    Priority(i32),
    AbortOn(AbortRule),
    PreSkip(i32),
    SavePoint(Option<Box<str>>),
    Tolerance(Tolerance),
}

#[derive(Debug)]
pub(crate) struct Variables {
    /// `None` leaves it to `DAGMAN_DEFAULT_APPEND_VARS`.
    pub is_appended: Option<bool>,
    /// The definitions, in the submit language.
    pub text: Box<str>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Retry {
    pub max_count: u32,
    pub unless_exit: Option<i32>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AbortRule {
    pub node_exit_code: i32,
    pub dag_exit_code: u8,
}

/// How many jobs of a node's cluster may fail.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tolerance {
    pub amount: u32,
    pub is_percentage: bool,
    /// Whether the other jobs run to their end once the node has failed.
    pub waits: bool,
}

impl Tolerance {
    pub fn is_exceeded(self, failed_count: usize, job_count: usize) -> bool {
        let amount = self.amount as usize;
        failed_count > if self.is_percentage { job_count * amount / 100 } else { amount }
    }
}

/// The result of a node's commands, of which the last of each kind applies.
#[derive(Default)]
pub(crate) struct NodeSettings<'a> {
    pub variables: SmallVec<[&'a Variables; 4]>,
    scripts: [Option<&'a Script>; 3],
    pub retry: Retry,
    pub category: Option<u32>,
    pub priority: i32,
    pub abort_rule: Option<AbortRule>,
    pub pre_skip: Option<i32>,
    /// The inner value is the file's name, if the command has one.
    pub save_point: Option<Option<&'a str>>,
    pub tolerance: Tolerance,
}

impl<'a> NodeSettings<'a> {
    pub fn get_script(&self, kind: ScriptKind) -> Option<&'a Script> {
        self.scripts[kind as usize]
    }
}

/// The commands that apply to the whole workflow.
#[derive(Debug, Default)]
pub(crate) struct Directives {
    pub config_file: Option<PathBuf>,
    pub imported_variables: Vec<String>,
    pub environment: Vec<(String, String)>,
    /// The `name = expression` of each `SET_JOB_ATTR`.
    pub job_attributes: Vec<String>,
    pub status_file: Option<StatusFile>,
    pub job_state_log: Option<PathBuf>,
    pub dot_file: Option<DotFile>,
}

#[derive(Clone, Debug)]
pub(crate) struct StatusFile {
    pub path: PathBuf,
    pub min_interval: Duration,
    pub always_updates: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct DotFile {
    pub path: PathBuf,
    pub updates: bool,
    pub overwrites: bool,
    pub header_path: Option<PathBuf>,
}

impl Dag {
    /// Reads and checks the files of `source`.
    pub fn read(source: &DagSource) -> Result<Dag, Error> {
        Dag::parse(source, &kuntur_config::macros::read_file)
    }

    /// Like [`Dag::read`], with `read_file` as the file system.
    pub fn parse(source: &DagSource, read_file: &dyn Fn(&Path) -> Result<String, String>) -> Result<Dag, Error> {
        crate::parse::parse_dag(source, read_file)
    }

    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// Iterates over all nodes but the join nodes.
    pub fn iter_nodes(&self) -> impl Iterator<Item = NodeId> {
        (0..self.nodes.len() as NodeId).filter(|node| self.get_kind(*node) != NodeKind::Join)
    }

    /// Returns the number of stored edges, including those of join nodes.
    pub fn edge_count(&self) -> usize {
        self.graph.edge_count()
    }

    pub fn find_node(&self, name: &str) -> Option<NodeId> {
        let node = self.names.get_index_of(name)? as NodeId;
        (self.get_kind(node) != NodeKind::Join).then_some(node)
    }

    pub fn get_name(&self, node: NodeId) -> &str {
        &self.names[node as usize]
    }

    pub fn get_kind(&self, node: NodeId) -> NodeKind {
        self.nodes[node as usize].kind
    }

    pub(crate) fn get_directory(&self, node: NodeId) -> &Path {
        Path::new(&*self.directories[self.nodes[node as usize].directory as usize])
    }

    pub(crate) fn get_settings(&self, node: NodeId) -> NodeSettings<'_> {
        let node = &self.nodes[node as usize];
        let mut indexes = node.commands.clone();
        if matches!(node.kind, NodeKind::Job | NodeKind::SubDag) {
            indexes.extend_from_slice(&self.scopes[node.scope as usize].all_nodes_commands);
            indexes.sort_unstable();
        }
        let mut settings = NodeSettings::default();
        for index in indexes {
            match &self.commands[index as usize] {
                NodeCommand::Variables(variables) => settings.variables.push(variables),
                NodeCommand::Script(script) => settings.scripts[script.kind as usize] = Some(script),
                NodeCommand::Retry(retry) => settings.retry = *retry,
                NodeCommand::Category(category) => settings.category = Some(*category),
                NodeCommand::Priority(priority) => settings.priority = *priority,
                NodeCommand::AbortOn(rule) => settings.abort_rule = Some(*rule),
                NodeCommand::PreSkip(code) => settings.pre_skip = Some(*code),
                NodeCommand::SavePoint(name) => settings.save_point = Some(name.as_deref()),
                NodeCommand::Tolerance(tolerance) => settings.tolerance = *tolerance,
            }
        }
        settings
    }

    /// Adds a command for `node`, which takes precedence over all earlier ones.
    pub(crate) fn add_command(&mut self, node: NodeId, command: NodeCommand) {
        self.nodes[node as usize].commands.push(self.commands.len() as u32);
        self.commands.push(command);
    }

    /// Iterates over the distinct parents of `node`, replacing each join node with its own parents.
    pub fn iter_parents(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        let mut visited = rustc_hash::FxHashSet::default();
        let mut stack = vec![self.graph.get_parents(node).iter()];
        std::iter::from_fn(move || {
            loop {
                match stack.last_mut()?.next().map(|parent| parent.node) {
                    None => drop(stack.pop()),
                    Some(parent) if !visited.insert(parent) => {}
                    Some(parent) if self.get_kind(parent) != NodeKind::Join => return Some(parent),
                    Some(join) => stack.push(self.graph.get_parents(join).iter()),
                }
            }
        })
    }

    /// Returns a warning for each of the first submit files and sub-DAG files that do not exist yet.
    pub(crate) fn list_missing_files(&self, base_directory: &Path) -> Vec<String> {
        const MAX_WARNINGS: usize = 10;
        let mut checked = rustc_hash::FxHashSet::default();
        let mut warnings = Vec::new();
        for id in self.iter_nodes() {
            let node = &self.nodes[id as usize];
            if node.is_inline || node.is_noop || node.is_done || !checked.insert((node.directory, node.submit)) {
                continue;
            }
            let path = self.get_directory(id).join(&*self.submit_paths[node.submit as usize]);
            if !base_directory.join(&path).exists() {
                let name = self.get_name(id);
                warnings
                    .push(format!("{} does not exist; node {name} fails unless it is created first", path.display()));
            }
            if warnings.len() == MAX_WARNINGS {
                break;
            }
        }
        warnings
    }
}
