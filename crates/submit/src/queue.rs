//! `queue [COUNT] [VARIABLES in|from|matching [SLICE] ITEMS]`.

use std::path::Path;

use kuntur_config::Setting;
use kuntur_config::macros::{NOT_UTF8_MESSAGE, Scope, is_name, read_command_output, read_file, split_list};
use rustc_hash::FxHashSet;

const MAX_VARIABLES: usize = 1000;
const STEPS_PER_PATH: usize = 10;

pub struct QueueStatement {
    /// The number of jobs for each row.
    pub count: usize,
    pub variables: Vec<String>,
    /// The selected items, each with its index in the whole list. A plain `queue` has one empty row.
    pub rows: Vec<(usize, String)>,
    /// Whether each row is a line, as with `from`.
    pub is_table: bool,
}

impl QueueStatement {
    /// Parses the text after `queue`, and reads the file or command output that it names. Keeps at most `max_rows + 1`
    /// rows, so that the caller can detect an excess.
    pub fn parse(text: &str, scope: &dyn Scope, max_rows: usize) -> Result<Self, String> {
        let Some((head, keyword, tail)) = split_at_keyword(text) else {
            return Ok(Self {
                count: parse_count(text)?,
                variables: Vec::new(),
                rows: vec![(0, String::new())],
                is_table: false,
            });
        };
        let (count_text, variables) = split_variables(head);
        if variables.len() > 1 && keyword != "from" {
            return Err(format!("`{keyword}` takes one variable; several need `from`"));
        } else if variables.len() > MAX_VARIABLES {
            return Err(format!("there are more than {MAX_VARIABLES} variables"));
        }
        let (filter, tail) = if keyword == "matching" { split_path_filter(tail) } else { (PathFilter::Any, tail) };
        let (slice, tail) = Slice::split(tail)?;
        let inline = parse_inline_list(tail)?;
        let list = inline.unwrap_or(tail);
        let rows = match keyword {
            _ if tail.is_empty() => return Err(format!("nothing follows `{keyword}`")),
            "in" => slice.select(|| split_list(list), max_rows),
            "matching" => {
                let paths = expand_globs(list, filter, scope)?;
                slice.select(|| paths.iter().map(String::as_str), max_rows)
            }
            _ if inline.is_some() => slice.select(|| split_rows(list), max_rows),
            _ => {
                let text = read_item_source(list, scope.get_accessible_directory()?)?;
                scope.get_budget().charge_text(&text)?;
                if let Some((before, _)) = text.split_once('\0') {
                    return Err(format!("{list}, line {}: {NOT_UTF8_MESSAGE}", before.split('\n').count()));
                }
                slice.select(|| split_rows(&text), max_rows)
            }
        };
        Ok(Self { count: parse_count(count_text)?, variables, rows, is_table: keyword == "from" })
    }
}

/// Returns the next field of `row`, which ends at a comma or whitespace, and the rest of the row.
pub fn split_field(row: &str) -> (&str, &str) {
    let (field, rest) = row.split_at(row.find([',', ' ', '\t']).unwrap_or(row.len()));
    let rest = rest.trim_start();
    (field, rest.trim_prefix(',').trim_start())
}

fn parse_count(text: &str) -> Result<usize, String> {
    let count = if text.trim().is_empty() { 1 } else { i64::parse(text.trim())? };
    usize::try_from(count).map_err(|_| format!("the count {count} is negative"))
}

fn split_at_keyword(text: &str) -> Option<(&str, &'static str, &str)> {
    let mut start = 0;
    for word in text.split([' ', '\t', '(', '[']) {
        if let Some(keyword) = ["in", "from", "matching"].into_iter().find(|keyword| keyword.eq_ignore_ascii_case(word))
        {
            return Some((&text[..start], keyword, text[start + word.len()..].trim()));
        }
        start += word.len() + 1;
    }
    None
}

/// The names at the end are the variables, and whatever comes before them is the count.
fn split_variables(mut head: &str) -> (&str, Vec<String>) {
    let mut variables = Vec::new();
    loop {
        head = head.trim_end_matches([' ', '\t', ',']);
        let (before, word) = head.rsplit_once([' ', '\t', ',']).unwrap_or(("", head));
        if !is_name(word) || word.starts_with(|c: char| c.is_ascii_digit()) {
            break;
        }
        variables.push(word.to_owned());
        head = before;
    }
    variables.reverse();
    (head, if variables.is_empty() { vec!["Item".to_owned()] } else { variables })
}

fn parse_inline_list(text: &str) -> Result<Option<&str>, String> {
    let inside =
        text.strip_prefix('(').map(|list| list.strip_suffix(')').ok_or("unexpected text after the list's closing )"));
    Ok(inside.transpose()?)
}

fn read_item_source(source: &str, directory: &Path) -> Result<String, String> {
    match source.strip_suffix('|') {
        Some(command) => read_command_output(command, directory),
        None if source == "-" => read_file(Path::new("/dev/stdin")),
        None => read_file(&directory.join(source)),
    }
}

fn split_rows(text: &str) -> impl Iterator<Item = &str> {
    text.trim_start_matches('\u{feff}').split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty())
}

#[derive(Clone, Copy, PartialEq)]
enum PathFilter {
    Files,
    Directories,
    Any,
}

fn split_path_filter(text: &str) -> (PathFilter, &str) {
    let (word, rest) = text.split_at(text.find([' ', '\t', '(']).unwrap_or(text.len()));
    match word.to_ascii_lowercase().as_str() {
        "files" => (PathFilter::Files, rest.trim_start()),
        "dirs" => (PathFilter::Directories, rest.trim_start()),
        "any" => (PathFilter::Any, rest.trim_start()),
        _ => (PathFilter::Any, text),
    }
}

/// Returns each pattern's matches, sorted by name and without duplicates. As in HTCondor, a directory ends in a slash.
fn expand_globs(patterns: &str, filter: PathFilter, scope: &dyn Scope) -> Result<Vec<String>, String> {
    let directory = scope.get_accessible_directory()?;
    let match_options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let base = glob::Pattern::escape(&directory.to_string_lossy());
    let mut items = Vec::new();
    let mut visited = FxHashSet::default();
    for pattern in split_list(patterns) {
        let paths = glob::glob_with(&Path::new(&base).join(pattern).to_string_lossy(), match_options);
        for path in paths.map_err(|error| format!("{pattern}: {}", error.msg))? {
            let path = path.map_err(|error| error.to_string())?;
            scope.get_budget().charge_steps(STEPS_PER_PATH)?;
            let is_directory = path.is_dir();
            if (filter == PathFilter::Any || is_directory == (filter == PathFilter::Directories))
                && visited.insert(path.clone())
            {
                let relative_path =
                    path.strip_prefix(directory).ok().filter(|_| !pattern.starts_with('/')).unwrap_or(&path);
                let name = relative_path
                    .to_str()
                    .ok_or_else(|| format!("the name {} is not UTF-8", relative_path.display()))?;
                items.push(if is_directory { format!("{}/", name.trim_end_matches('/')) } else { name.to_owned() });
            }
        }
    }
    Ok(items)
}

/// `[start:end:step]`, as in Python.
#[derive(Default)]
struct Slice {
    start: Option<i64>,
    end: Option<i64>,
    step: Option<i64>,
}

impl Slice {
    /// Parses a leading slice, if there is one, and returns the rest. `[ab]*` is a glob and not a slice.
    fn split(text: &str) -> Result<(Self, &str), String> {
        let bracketed = text.strip_prefix('[').and_then(|text| text.split_once(']'));
        let is_index = |inside: &str, rest: &str| inside.parse::<i64>().is_ok() && rest.starts_with([' ', '\t', '(']);
        let Some((inside, rest)) = bracketed.filter(|(inside, rest)| inside.contains(':') || is_index(inside, rest))
        else {
            return Ok((Self::default(), text));
        };
        let parse_bound = |text: &str| Some(text.trim()).filter(|text| !text.is_empty()).map(i64::parse).transpose();
        let slice = match inside.split(':').map(parse_bound).collect::<Result<Vec<_>, _>>()?[..] {
            [start, end] => Self { start, end, step: None },
            [start, end, step] if step.is_none_or(|step| step > 0) => Self { start, end, step },
            _ => return Err("a slice is [start:end] or [start:end:step], with a positive step".into()),
        };
        Ok((slice, rest.trim_start()))
    }

    fn select<'t, I: Iterator<Item = &'t str>>(&self, items: impl Fn() -> I, max_rows: usize) -> Vec<(usize, String)> {
        let to_index = |bound: i64| if bound < 0 { (items().count() as i64 + bound).max(0) } else { bound } as usize;
        let start = self.start.map_or(0, to_index);
        let end = self.end.map_or(usize::MAX, to_index);
        let selected = items().enumerate().take(end).skip(start).step_by(self.step.unwrap_or(1) as usize);
        selected.take(max_rows.saturating_add(1)).map(|(index, item)| (index, item.to_owned())).collect()
    }
}
