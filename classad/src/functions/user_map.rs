//! User maps: the map file format, the maps that this process has installed, and `userMap`.

use std::collections::BTreeMap;
use std::sync::{Arc, RwLock};

use fancy_regex::Regex;
use rustc_hash::FxHashMap;

use super::compile::{Options, compile};
use super::patterns;
use crate::Name;
use crate::eval::Operand::{self, Error, Undefined};
use crate::eval::{EvalResult, Evaluator};

const DEFAULT_METHOD: &str = "*";
const BACKTRACK_LIMIT: usize = 10_000;

/// The maps of each daemon in this process.
static INSTALLED_MAPS: RwLock<BTreeMap<String, UserMaps>> = RwLock::new(BTreeMap::new());

/// Named maps for the `userMap` function.
///
/// ```
/// # use kuntur_classad::{Ad, Context, UserMaps, Value};
/// let mut maps = UserMaps::default();
/// maps.add_map("Groups", "* ana physics,chemistry\n* /^guest(.*)/ visitors_\\1")?;
/// maps.install("example");
/// let group = r#"userMap("Groups", "guest7")"#.parse()?;
/// assert_eq!(Context::new(&Ad::new()).evaluate(&group), Value::from("visitors_7"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Default)]
pub struct UserMaps(FxHashMap<Name, RulesByMethod>);

type RulesByMethod = FxHashMap<Name, Arc<Rules>>;

/// The lines of one method, each with its line number and value. The first line that matches applies.
#[derive(Clone, Default)]
struct Rules {
    literals: FxHashMap<Vec<u8>, (usize, String)>,
    patterns: Vec<(usize, Regex, String)>,
}

impl UserMaps {
    /// Parses `text`, whose lines are `METHOD KEY VALUE`, as the map `name`. The error has the line number.
    pub fn add_map(&mut self, name: &str, text: &str) -> Result<(), String> {
        let mut rules = RulesByMethod::default();
        for (line_number, line) in (1..).zip(text.trim_prefix('\u{feff}').lines().map(str::trim)) {
            if !line.is_empty() && !line.starts_with('#') {
                add_rule(&mut rules, line_number, line).map_err(|error| format!("line {line_number}: {error}"))?;
            }
        }
        self.0.insert(name.into(), rules);
        Ok(())
    }

    /// Makes these maps visible to every evaluation in this process, in place of the previous maps of `daemon`.
    pub fn install(self, daemon: &str) {
        INSTALLED_MAPS.write().expect("not poisoned").insert(daemon.to_owned(), self);
    }
}

fn add_rule(rules: &mut RulesByMethod, line_number: usize, line: &str) -> Result<(), String> {
    if line.contains(['\0', '\r']) {
        return Err("expected UTF-8 text with lines that end in LF or CRLF".into());
    } else if line.starts_with('@') {
        return Err("@include is not supported; put the lines in this map".into());
    }
    let (method, rest) = split_field(line)?;
    let rules = Arc::make_mut(rules.entry(method.into()).or_default());
    let Some(rest) = rest.strip_prefix('/') else {
        let (key, rest) = split_field(rest)?;
        rules.literals.entry(key.into_bytes()).or_insert((line_number, split_field(rest)?.0));
        return Ok(());
    };
    let (pattern, rest) = split_delimited(rest, '/')?;
    let (flags, rest) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
    if !matches!(flags, "" | "i") {
        return Err(format!("/{pattern}/ has the flags `{flags}`, and only i is supported"));
    }
    let flags = [flags == "i", false, false, false];
    let compiled =
        compile(pattern.as_bytes(), Options { flags, final_newline: false, backtrack_limit: BACKTRACK_LIMIT });
    let regex = compiled.and_then(|(regex, _)| regex);
    let regex = regex.ok_or_else(|| format!("/{pattern}/ is not a valid regular expression"))?;
    rules.patterns.push((line_number, regex, split_field(rest.trim_start())?.0));
    Ok(())
}

/// Returns the first field of `text`, which is a word or a quoted string, and the remaining fields.
fn split_field(text: &str) -> Result<(String, &str), String> {
    if text.is_empty() {
        return Err("expected a method, a key and a value, as in `* ana physics`".into());
    }
    let (field, rest) = match text.strip_prefix('"') {
        Some(quoted) => split_delimited(quoted, '"')?,
        None => {
            let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
            (word.to_owned(), rest)
        }
    };
    Ok((field, rest.trim_start()))
}

/// Splits `text` at the first `delimiter` that no backslash escapes, and unescapes the earlier ones.
fn split_delimited(text: &str, delimiter: char) -> Result<(String, &str), String> {
    let mut field = String::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match character {
            _ if character == delimiter => return Ok((field, characters.as_str())),
            '\\' => {
                let escaped = characters.next();
                field.extend((escaped != Some(delimiter)).then_some('\\').into_iter().chain(escaped));
            }
            _ => field.push(character),
        }
    }
    Err(format!("the closing {delimiter} is missing"))
}

/// Returns the rules that `name` selects. It is a map's name, with an optional `.METHOD`.
fn find_rules(name: &str) -> Option<Arc<Rules>> {
    let (name, method) = name.split_once('.').unwrap_or((name, DEFAULT_METHOD));
    let name = Name::from(name);
    let installed = INSTALLED_MAPS.read().expect("not poisoned");
    installed.values().find_map(|maps| maps.0.get(&name))?.get(&Name::from(method)).cloned()
}

impl Rules {
    /// Returns the value for `key`, which is empty if no line matches.
    fn find_value<'a>(&self, ev: &mut Evaluator<'a>, key: &[u8]) -> EvalResult<'a, Vec<u8>> {
        let (literal_line_number, literal_value) =
            self.literals.get(key).map_or((usize::MAX, ""), |(line_number, value)| (*line_number, value));
        for (_, regex, value) in self.patterns.iter().take_while(|(line_number, ..)| *line_number < literal_line_number)
        {
            ev.spend(1)?;
            ev.spend_bytes(key.len())?;
            if let Some(captures) = regex.captures(key).map_err(|_| ev.abort())? {
                let mut expanded = Vec::new();
                return patterns::expand(ev, value.as_bytes(), &captures, &mut expanded).map(|()| expanded);
            }
        }
        ev.spend_bytes(literal_value.len()).map(|()| literal_value.into())
    }
}

/// `userMap(map, key)` returns the whole value. With a preferred item, it returns that item of the comma-separated
/// value, or else the first. The fourth argument is the result for a key without a value.
pub(super) fn user_map<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    ev.check_external_access()?;
    if matches!(args, [Error, ..] | [_, Error, ..]) {
        return Err(Error);
    }
    let default = args.get(3).copied().unwrap_or(Undefined);
    let rules = args[0].utf8().ok().and_then(find_rules).ok_or(default)?;
    let value = rules.find_value(ev, args[1].text().map_err(|_| default)?)?;
    let mut items = value.split(|byte| *byte == b',').map(<[u8]>::trim_ascii).filter(|item| !item.is_empty());
    let first_item = items.next().ok_or(default)?;
    let Some(preferred) = args.get(2) else { return ev.allocate_string(&value) };
    let is_preferred = |item: &&[u8]| preferred.text().is_ok_and(|preferred| item.eq_ignore_ascii_case(preferred));
    ev.allocate_string([first_item].into_iter().chain(items).find(is_preferred).unwrap_or(first_item))
}
