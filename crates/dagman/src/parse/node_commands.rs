//! The commands that name one node or `ALL_NODES`.

use kuntur_config::macros::is_name;

use super::ScopeState;
use super::words::Words;
use crate::dag::{AbortRule, NodeCommand, NodeKind, Retry, Tolerance, Variables};
use crate::script::{Argument, DebugOutput, Script, ScriptKind};

const EXIT_CODE: &str = "an exit code";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Parser {
    Variables,
    Script,
    Retry,
    Category,
    Priority,
    AbortOn,
    PreSkip,
    SavePoint,
    Tolerance,
}

impl super::Parser<'_> {
    pub(super) fn parse_node_command(
        &mut self,
        scope: &ScopeState,
        words: &mut Words,
        parser: Parser,
    ) -> Result<(), String> {
        let script = (parser == Parser::Script).then(|| parse_script_options(words)).transpose()?;
        let node = match words.skip_keyword("ALL_NODES") {
            true => None,
            false => Some(self.find_node(scope, words.read_word("a node name")?)?),
        };
        let is_final = node.is_some_and(|node| self.dag.get_kind(node) == NodeKind::Final);
        if is_final && matches!(parser, Parser::Retry | Parser::Category | Parser::Priority | Parser::AbortOn) {
            return Err("this command does not apply to the FINAL node".to_owned());
        }
        let command = match parser {
            Parser::Variables => NodeCommand::Variables(parse_variables(words)?),
            Parser::Script => NodeCommand::Script(parse_script_command(words, script.expect("it is parsed above"))?),
            Parser::Retry => NodeCommand::Retry(parse_retry(words)?),
            Parser::Category => NodeCommand::Category(self.parse_category(scope, words)?),
            Parser::Priority => NodeCommand::Priority(words.read_number("an integer priority")?),
            Parser::AbortOn => NodeCommand::AbortOn(parse_abort_rule(words)?),
            Parser::PreSkip => match words.read_number(EXIT_CODE)? {
                0 => return Err("the exit code must not be 0".to_owned()),
                code => NodeCommand::PreSkip(code),
            },
            Parser::SavePoint if node.is_none() => return Err("expected one node, not ALL_NODES".to_owned()),
            Parser::SavePoint if words.get_rest().is_empty() => NodeCommand::SavePoint(None),
            Parser::SavePoint => NodeCommand::SavePoint(Some(words.read_path("a file")?.into())),
            Parser::Tolerance => NodeCommand::Tolerance(parse_tolerance(words)?),
        };
        match node {
            Some(node) => self.dag.add_command(node, command),
            None => {
                self.dag.scopes[scope.index as usize].all_nodes_commands.push(self.dag.commands.len() as u32);
                self.dag.commands.push(command);
            }
        }
        Ok(())
    }

    pub(super) fn parse_done(&mut self, scope: &ScopeState, words: &mut Words) -> Result<(), String> {
        let node = self.find_node(scope, words.read_word("a node name")?)?;
        if self.dag.get_kind(node) == NodeKind::Final {
            return Err("this command does not apply to the FINAL node".to_owned());
        }
        self.dag.nodes[node as usize].is_done = true;
        Ok(())
    }

    /// A scope's second pass follows those of its splices, so the outermost limit applies.
    pub(super) fn parse_max_jobs(&mut self, scope: &ScopeState, words: &mut Words) -> Result<(), String> {
        let category = self.parse_category(scope, words)?;
        self.dag.categories[category as usize] = words.read_number("a job count")?;
        Ok(())
    }

    fn parse_category(&mut self, scope: &ScopeState, words: &mut Words) -> Result<u32, String> {
        let name = words.read_word("a category")?;
        let prefix = if name.starts_with('+') { "" } else { &scope.prefix };
        self.charge_bytes(prefix.len())?;
        let entry = self.dag.categories.entry([prefix, name].concat().into());
        let index = entry.index();
        entry.or_default();
        Ok(index as u32)
    }
}

fn parse_variables(words: &mut Words) -> Result<Variables, String> {
    // `VARS A append = "x"` defines a macro.
    let is_macro = Words(words.0).nth(1).is_some_and(|word| word.starts_with('='));
    let is_appended = if is_macro { None } else { words.read_option(&[("APPEND", true), ("PREPEND", false)]) };
    let mut text = String::with_capacity(words.0.len());
    loop {
        let (name, rest) = words.0.split_once('=').ok_or(r#"expected NAME="value""#)?;
        let name = name.trim_ascii();
        if !is_name(name.trim_prefix('+')) {
            return Err(format!("`{name:.100}` is not a macro name, which has only letters, digits, `_` and `.`"));
        } else if name.get(..5).is_some_and(|start| start.eq_ignore_ascii_case("queue")) {
            return Err(format!("the macro name {name} must not start with `queue`"));
        }
        let value;
        (value, words.0) = unescape_value(rest).map_err(|message| format!("the value of {name} {message}"))?;
        // On a single line, a final backslash would be a continuation.
        let (start, end) = if value.trim_end().ends_with('\\') { (" @=end\n", "\n@end\n") } else { ("=", "\n") };
        text.extend([name, start, &value, end]);
        if words.get_rest().is_empty() {
            return Ok(Variables { is_appended, text: text.into() });
        }
    }
}

/// Returns the quoted value at the start of `text`, and the text after it.
fn unescape_value(text: &str) -> Result<(String, &str), &'static str> {
    let mut characters = text.trim_ascii_start().strip_prefix('"').ok_or("must be in double quotes")?.chars();
    let mut value = String::new();
    loop {
        match characters.next().ok_or("has no closing double quote")? {
            '"' => return Ok((value, characters.as_str())),
            '\\' => match characters.next() {
                Some(escaped @ ('"' | '\\')) => value.push(escaped),
                _ => return Err(r#"has an unknown escape sequence; the only ones are \" and \\"#),
            },
            character => value.push(character),
        }
    }
}

/// Parses the words before the node's name. The result has no program yet.
fn parse_script_options(words: &mut Words) -> Result<Box<Script>, String> {
    let mut deferral = None;
    let mut debug = None;
    loop {
        if words.skip_keyword("DEFER") {
            deferral = Some((words.read_number(EXIT_CODE)?, words.read_number("a delay in seconds")?));
        } else if words.skip_keyword("DEBUG") {
            let path = words.read_path("a file")?.to_owned();
            let streams = [("STDOUT", (true, false)), ("STDERR", (false, true)), ("ALL", (true, true))];
            let (has_stdout, has_stderr) = words.read_option(&streams).ok_or("expected STDOUT, STDERR or ALL")?;
            debug = Some(DebugOutput { path, has_stdout, has_stderr });
        } else {
            let kinds = ScriptKind::ALL.map(|kind| (kind.get_keyword(), kind));
            let kind = words.read_option(&kinds).ok_or("expected PRE, POST or HOLD")?;
            return Ok(Box::new(Script { kind, program: String::new(), arguments: Vec::new(), deferral, debug }));
        }
    }
}

fn parse_script_command(words: &mut Words, mut script: Box<Script>) -> Result<Box<Script>, String> {
    script.program = words.read_path("a program")?.to_owned();
    script.arguments = words.map(|word| Argument::parse(word, script.kind)).collect::<Result<_, _>>()?;
    Ok(script)
}

pub(crate) fn parse_retry(words: &mut Words) -> Result<Retry, String> {
    let max_count = words.read_number("a retry count")?;
    let unless_exit = words.skip_keyword("UNLESS-EXIT").then(|| words.read_number(EXIT_CODE)).transpose()?;
    Ok(Retry { max_count, unless_exit })
}

fn parse_abort_rule(words: &mut Words) -> Result<AbortRule, String> {
    let node_exit_code: i32 = words.read_number(EXIT_CODE)?;
    let dag_exit_code = match words.skip_keyword("RETURN") {
        true => words.read_number("an exit code from 0 to 255")?,
        false => node_exit_code as u8,
    };
    Ok(AbortRule { node_exit_code, dag_exit_code })
}

fn parse_tolerance(words: &mut Words) -> Result<Tolerance, String> {
    const AMOUNT: &str = "a job count, or a percentage up to 100%";
    let word = words.read_word(AMOUNT)?;
    let is_percentage = word.ends_with('%');
    let amount = word.trim_suffix('%').parse().ok().filter(|amount| !is_percentage || *amount <= 100);
    let amount = amount.ok_or_else(|| format!("expected {AMOUNT}, not `{word:.100}`"))?;
    let waits = words.read_option(&[("WAIT", true), ("FAIL-FAST", false)]).unwrap_or(false);
    Ok(Tolerance { amount, is_percentage, waits })
}
