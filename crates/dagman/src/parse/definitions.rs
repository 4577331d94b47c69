//! The commands that define names: nodes, submit descriptions and splices.

use std::path::Path;

use kuntur_config::Error;
use smallvec::SmallVec;

use super::words::{Lines, Words};
use super::{Location, MAX_NAME_BYTES, MAX_NODES, Parser, ScopeState};
use crate::dag::{Description, NameSet, Node, NodeKind};
use crate::graph::NodeId;

const RESERVED_NAMES: [&str; 3] = ["PARENT", "CHILD", "ALL_NODES"];

impl Parser<'_> {
    pub(super) fn parse_node(
        &mut self,
        scope: &mut ScopeState,
        words: &mut Words,
        lines: &mut Lines,
        kind: NodeKind,
        location: Location,
    ) -> Result<(), String> {
        if kind == NodeKind::SubDag && !words.skip_keyword("EXTERNAL") {
            return Err("expected EXTERNAL before the node's name".to_owned());
        }
        let name = words.read_word("a node name")?;
        check_name(scope, name)?;
        let terminator = if kind == NodeKind::SubDag { None } else { read_block_start(words) };
        let mut node = create_node(kind, scope);
        node.is_inline = terminator.is_some();
        node.submit = match terminator {
            Some(terminator) => self.add_description(lines, &terminator, location)?,
            None => intern(&mut self.dag.submit_paths, words.read_path("a submit file or a DAG file")?),
        };
        let mut directory = None;
        loop {
            if words.skip_keyword("DIR") {
                directory = Some(scope.directory.join(words.read_path("a directory")?));
            } else if words.skip_keyword("NOOP") {
                node.is_noop = true;
            } else if kind != NodeKind::Final && words.skip_keyword("DONE") {
                node.is_done = true;
            } else {
                break;
            }
        }
        let directory = directory.as_ref().unwrap_or(&scope.directory).to_string_lossy();
        self.charge_bytes(directory.len() + scope.prefix.len())?;
        node.directory = intern(&mut self.dag.directories, &directory);
        let id = self.add_node([&scope.prefix, name].concat(), node)?;
        scope.nodes.push(id);
        if kind == NodeKind::Final && (scope.is_splice || self.dag.final_node.replace(id).is_some()) {
            return Err("a workflow may have one FINAL node, which must not be in a splice".to_owned());
        }
        Ok(())
    }

    pub(super) fn add_join_node(&mut self, scope: &ScopeState) -> Result<NodeId, String> {
        // No other name starts with `+`.
        self.add_node(format!("+{}", self.dag.nodes.len()), create_node(NodeKind::Join, scope))
    }

    fn add_node(&mut self, name: String, node: Node) -> Result<NodeId, String> {
        if self.dag.nodes.len() >= MAX_NODES {
            return Err(format!("the workflow has more than {MAX_NODES} nodes"));
        } else if name.len() > MAX_NAME_BYTES {
            return Err(format!("with its splice prefix, the node's name exceeds the limit of {MAX_NAME_BYTES} bytes"));
        }
        let (index, is_new) = self.dag.names.insert_full(name.into());
        if !is_new {
            return Err(format!("there is already a node {}", self.dag.names[index]));
        }
        self.dag.nodes.push(node);
        Ok(index as NodeId)
    }

    pub(super) fn parse_named_description(
        &mut self,
        scope: &mut ScopeState,
        words: &mut Words,
        lines: &mut Lines,
        location: Location,
    ) -> Result<(), String> {
        let name = words.read_word("a name")?;
        let terminator = read_block_start(words).ok_or("expected `{` or `@=TAG` after the name")?;
        let index = self.add_description(lines, &terminator, location)?;
        match scope.descriptions.insert(name.to_owned(), index) {
            Some(_) => Err(format!("there is already a submit description {name}")),
            None => Ok(()),
        }
    }

    fn add_description(&mut self, lines: &mut Lines, terminator: &str, location: Location) -> Result<u32, String> {
        let text = lines.read_block(terminator)?;
        let has_queue_statement = text.lines().any(|line| Words(line).skip_keyword("queue"));
        self.dag.descriptions.push(Description { text, origin: self.to_origin(location), has_queue_statement });
        Ok(self.dag.descriptions.len() as u32 - 1)
    }

    /// Makes the nodes that name a submit description use it instead of a file.
    pub(super) fn resolve_descriptions(&mut self, scope: &ScopeState) {
        for id in &scope.nodes {
            let node = &mut self.dag.nodes[*id as usize];
            if !node.is_inline
                && node.kind != NodeKind::SubDag
                && let Some(index) = scope.descriptions.get(&*self.dag.submit_paths[node.submit as usize])
            {
                node.is_inline = true;
                node.submit = *index;
            }
        }
    }

    pub(super) fn parse_splice(
        &mut self,
        scope: &mut ScopeState,
        words: &mut Words,
        location: Location,
    ) -> Result<(), Error> {
        let origin = self.to_origin(location);
        let to_error = |message: String| origin.error(format!("SPLICE: {message}"));
        let (name, file, directory) = self.read_splice_arguments(scope, words).map_err(to_error)?;
        let mut inner_scope = ScopeState {
            prefix: format!("{}{name}+", scope.prefix),
            directory: scope.directory.join(directory),
            is_splice: true,
            ..ScopeState::default()
        };
        let path = inner_scope.directory.join(file);
        let first_edge = self.parse_scope(&mut inner_scope, &path, &origin)?;
        let splice = self.connect_splice(&inner_scope, first_edge).map_err(to_error)?;
        scope.splices.insert(name.to_owned(), splice);
        Ok(())
    }

    fn read_splice_arguments<'w>(
        &mut self,
        scope: &ScopeState,
        words: &mut Words<'w>,
    ) -> Result<(&'w str, &'w Path, &'w str), String> {
        let name = words.read_word("a splice name")?;
        check_name(scope, name)?;
        if self.dag.find_node(&[&scope.prefix, name].concat()).is_some() {
            return Err(format!("there is already a node {name}"));
        }
        self.charge_bytes(scope.prefix.len() + scope.directory.as_os_str().len())?;
        let file = Path::new(words.read_path("a DAG file")?);
        Ok((name, file, if words.skip_keyword("DIR") { words.read_path("a directory")? } else { "" }))
    }
}

fn create_node(kind: NodeKind, scope: &ScopeState) -> Node {
    Node {
        kind,
        is_noop: false,
        is_done: false,
        is_inline: false,
        submit: 0,
        directory: 0,
        scope: scope.index,
        commands: SmallVec::new(),
    }
}

fn check_name(scope: &ScopeState, name: &str) -> Result<(), String> {
    if name.contains(|character: char| character == '+' || character.is_control()) || name.ends_with('\\') {
        Err(format!("the name {name:.100?} must not contain `+` or a control character, or end with a backslash"))
    } else if RESERVED_NAMES.iter().any(|reserved| reserved.eq_ignore_ascii_case(name)) {
        Err(format!("{name} is a keyword, so it cannot be a name"))
    } else if scope.splices.contains_key(name) {
        Err(format!("there is already a splice {name}"))
    } else {
        Ok(())
    }
}

/// Reads `{` or `@=TAG`, and returns the line that ends the block.
fn read_block_start(words: &mut Words) -> Option<String> {
    let terminator = match words.clone().next()? {
        "{" => "}".to_owned(),
        word => format!("@{}", word.strip_prefix("@=")?),
    };
    words.next();
    Some(terminator)
}

fn intern(set: &mut NameSet, text: &str) -> u32 {
    set.get_index_of(text).unwrap_or_else(|| set.insert_full(text.into()).0) as u32
}
