//! Reads a submit file and its command line, and builds jobs at each queue statement.

use std::collections::BTreeSet;
use std::path::Path;

use kuntur_config::macros::{
    self, Definition, ExpansionBudget, Scope, Statement, StatementHandler, Statements, expand,
};
use kuntur_config::{Error, Origin, Warning};

use crate::cluster::ClusterBuilder;
use crate::commands::{self, CommandKind};
use crate::queue::QueueStatement;
use crate::variables::Variables;
use crate::{Options, Submission, SubmitFile, item_lints, lints};

/// Further warnings from `warning :` statements and empty queue statements are dropped.
const MAX_WARNINGS: usize = 1000;

type NextClusterId<'a> = dyn FnMut() -> Result<u32, String> + 'a;

struct Reader<'a> {
    file: &'a SubmitFile,
    /// The `-append` lines, other than a queue statement.
    appended_lines: Vec<String>,
    variables: Variables<'a>,
    builder: ClusterBuilder,
    next_cluster_id: &'a mut NextClusterId<'a>,
    /// The unexpanded `executable` of the last queue statement.
    last_executable: Option<String>,
    /// The location of the last queue statement.
    last_queue: Option<Origin>,
    /// The location of the first definition after it.
    first_after_queue: Option<Origin>,
    is_on_command_line: bool,
    warnings: Vec<Warning>,
}

pub fn build_submission<'a>(
    file: &'a SubmitFile,
    options: &'a Options<'a>,
    next_cluster_id: &'a mut NextClusterId<'a>,
) -> Result<Submission, Error> {
    let origin = Origin::new(&file.name);
    let (mut queue_statements, appended_lines): (Vec<_>, _) =
        file.append.iter().cloned().partition(|line| is_queue_statement(line));
    queue_statements.extend(file.queue.iter().map(|arguments| format!("queue {arguments}")));
    let mut reader = Reader {
        file,
        appended_lines,
        variables: Variables::new(options, file),
        builder: ClusterBuilder::new(options.first_cluster_id, options.config)?,
        next_cluster_id,
        last_executable: None,
        last_queue: None,
        first_after_queue: None,
        is_on_command_line: false,
        warnings: Vec::new(),
    };

    reader.read_all(&origin, &queue_statements).map_err(|error| reader.with_likely_causes(error))?;
    Ok(reader.finish())
}

fn get_command_line_origin() -> Origin {
    Origin::new("the command line")
}

fn is_queue_statement(line: &str) -> bool {
    let origin = get_command_line_origin();
    matches!(Statements::new(line, &origin).next(), Some(Ok((_, Statement::Keyword { word, .. }))) if word == "queue")
}

impl Reader<'_> {
    /// `queue_statements` are those on the command line.
    fn read_all(&mut self, origin: &Origin, queue_statements: &[String]) -> Result<(), Error> {
        let file = self.file;
        self.read_command_line(&file.settings)?;
        macros::read(&file.text, origin, self)?;
        match (queue_statements, &self.last_queue) {
            ([], Some(_)) => {}
            ([], None) => return Err(origin.error("there is no queue statement; end the file with the line: queue")),
            (_, Some(statement)) => return Err(statement.error("-queue is for a file with no queue statement")),
            ([statement], None) => macros::read(statement, &get_command_line_origin(), self)?,
            (_, None) => return Err(get_command_line_origin().error("there is more than one queue statement")),
        }
        if !self.builder.has_jobs() {
            let statement = self.last_queue.as_ref().unwrap_or(origin);
            self.warnings.push(statement.warning("no job is queued: the count is 0 or there are no items"));
        }
        Ok(())
    }

    /// Appends the earlier warnings to `error`: a missing file is often caused by an undefined macro, or by a comment
    /// in its name.
    fn with_likely_causes(&self, mut error: Error) -> Error {
        let is_duplicate =
            |warning: &Warning| warning.origin == error.origin && error.message.contains("starts a comment");
        let earlier = self.warnings.iter().filter(|warning| !is_duplicate(warning)).cloned();
        let causes: BTreeSet<_> = earlier.chain(self.variables.get_undefined_warnings()).collect();
        error.message.extend(causes.iter().map(|cause| format!("\nwarning: {cause}")));
        error
    }

    fn read_command_line(&mut self, lines: &[String]) -> Result<(), Error> {
        self.is_on_command_line = true;
        macros::read(&lines.join("\n"), &get_command_line_origin(), self)?;
        self.is_on_command_line = false;
        Ok(())
    }

    /// Only the first line is expanded now; the rows of a list are expanded when a job uses them.
    fn parse_queue(&self, arguments: &str, origin: &Origin) -> Result<QueueStatement, Error> {
        let (first, rows) = arguments.split_at(arguments.find('\n').unwrap_or(arguments.len()));
        let text = expand(first, origin, self)?.into_owned() + rows;
        QueueStatement::parse(&text, self, self.builder.max_jobs)
            .map_err(|message| origin.error(format!("queue: {message}")))
    }

    /// A new executable starts a new cluster.
    fn start_cluster_if_needed(&mut self, origin: &Origin) -> Result<(), Error> {
        let executable_definition = commands::EXECUTABLE.iter().find_map(|name| self.variables.macros.get(name));
        let executable = executable_definition.map(|definition| definition.text.clone());
        if std::mem::replace(&mut self.last_executable, executable) != self.last_executable && self.builder.has_jobs() {
            let id = (self.next_cluster_id)().map_err(|message| origin.error(message))?;
            self.variables.enter_cluster(id);
            self.builder.start_cluster(id);
        }
        Ok(())
    }

    fn finish(mut self) -> Submission {
        let unused: Vec<_> =
            self.variables.macros.iter().filter_map(|definition| self.check_unused(definition)).collect();
        self.warnings.append(&mut self.variables.defaults.warnings);
        let trailing_warning =
            self.first_after_queue.map(|origin| origin.warning("lines after the last queue statement have no effect"));
        self.warnings.extend(trailing_warning.into_iter().chain(unused).chain(self.variables.get_undefined_warnings()));
        let (clusters, mut warnings) = self.builder.finish();
        warnings.append(&mut self.warnings);
        warnings.sort();
        warnings.dedup();
        let has_output_command = commands::OUTPUT.iter().any(|name| self.variables.macros.get(name).is_some());
        Submission { clusters, warnings, has_output_command }
    }

    fn check_unused(&self, definition: &Definition) -> Option<Warning> {
        let Definition { name, origin, text } = definition;
        let is_after_last_queue =
            self.first_after_queue.as_ref().is_some_and(|first| first.source == origin.source && first <= origin);
        // Only building a job marks commands as used.
        if !self.builder.has_jobs() || is_after_last_queue || text.is_empty() || self.variables.is_used(definition) {
            return None;
        }
        Some(origin.warning(match commands::classify_name(name) {
            CommandKind::Plain if !commands::is_supported(name) => {
                format!("{name} is not a submit command and nothing uses it{}", commands::suggest_command(name))
            }
            _ => format!("{name} has no effect, because another spelling of the command overrides it"),
        }))
    }
}

impl StatementHandler for Reader<'_> {
    fn define(&mut self, mut definition: Definition) -> Result<(), Error> {
        if let Some(attribute) = definition.name.strip_prefix('+') {
            definition.name = format!("MY.{attribute}");
        }
        let name = definition.name.clone();
        self.warnings.extend(lints::check_quoted_path(&definition));
        if !name.eq_ignore_ascii_case("shell") {
            self.warnings.extend(lints::check_trailing_comment(&name, &definition.text, &definition.origin));
        }
        definition.resolve_self_references(&name, || {
            self.variables.macros.get(&name).map(|previous| previous.text.clone())
        })?;
        self.variables.shadowed_commands.record_references_in(&definition);
        self.first_after_queue.get_or_insert_with(|| definition.origin.clone());
        if self.variables.macros.get(&name).is_none() {
            self.builder.register_command(&name);
        }
        self.variables.macros.insert_checked(definition, &self.variables.budget)
    }

    fn warn(&mut self, warning: Warning) {
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(warning);
        }
    }

    fn handle_queue(&mut self, arguments: &str, origin: &Origin) -> Result<(), Error> {
        if self.is_on_command_line {
            return Err(origin.error("give a queue statement with -queue"));
        }
        // The `-append` lines apply to the file's own values at every statement, so `a = $(a) more` appends once.
        let file_macros = (!self.appended_lines.is_empty()).then(|| self.variables.macros.clone());
        let file = self.file;
        self.read_command_line(&self.appended_lines.clone())?;
        if let Some(name) = &file.batch_name {
            self.define(Definition {
                name: "batch_name".into(),
                text: name.clone(),
                origin: get_command_line_origin(),
            })?;
        }
        self.warnings.extend(lints::check_trailing_comment("queue", arguments, origin));
        let queue = self.parse_queue(arguments, origin)?;
        self.warnings.extend(item_lints::check_rows(&queue, origin));
        if queue.rows.is_empty() {
            self.warn(origin.warning("this queue statement has no items"));
        }
        if queue.count > 0 && !queue.rows.is_empty() {
            self.start_cluster_if_needed(origin)?;
        }
        self.builder.add_queue_statement(&queue, origin, &mut self.variables)?;
        self.last_queue = Some(origin.clone());
        self.first_after_queue = None;
        if let Some(file_macros) = file_macros {
            let appended = std::mem::replace(&mut self.variables.macros, file_macros);
            let source = get_command_line_origin().source;
            let lines = appended.iter().filter(|definition| definition.origin.source == source);
            self.warnings.extend(lines.filter_map(|definition| self.check_unused(definition)).collect::<Vec<_>>());
        }
        Ok(())
    }
}

impl Scope for Reader<'_> {
    fn lookup(&self, name: &str) -> Option<&str> {
        // The reader itself expands only `if`, `include` and `queue` statements.
        self.variables.shadowed_commands.record_reference(name);
        self.variables.lookup(name)
    }

    fn get_env_var(&self, name: &str) -> Option<String> {
        self.variables.get_env_var(name)
    }

    fn draw_random(&self, bound: u64) -> u64 {
        self.variables.draw_random(bound)
    }

    fn get_base_directory(&self) -> &Path {
        self.variables.get_base_directory()
    }

    fn get_accessible_directory(&self) -> Result<&Path, String> {
        self.variables.get_accessible_directory()
    }

    fn get_budget(&self) -> &ExpansionBudget {
        &self.variables.budget
    }

    fn record_undefined(&self, name: &str, origin: &Origin) {
        self.variables.record_undefined(name, origin);
    }
}
