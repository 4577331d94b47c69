//! Parses a print format: a `SELECT` line, a line for each column, and the sections `WHERE`, `GROUP BY` and `SUMMARY`.

use anyhow::{Context, Result, bail, ensure};
use kuntur_classad::limits::MAX_FIELD_WIDTH;
use kuntur_classad::printf::Pattern;
use kuntur_classad::{BinaryOp, Expr};

use super::functions::find_function;
use super::{Column, PrintFormat};
use crate::output::fields::unescape;
use crate::output::{Align, SortKey};
use crate::selection::parse_expression;

const COLUMN_KEYWORDS: [&str; 12] =
    ["AS", "PRINTF", "PRINTAS", "ALWAYS", "WIDTH", "FIT", "TRUNCATE", "LEFT", "RIGHT", "NOPREFIX", "NOSUFFIX", "OR"];

#[derive(Clone, Copy, PartialEq)]
enum Section {
    Start,
    Columns,
    Where,
    GroupBy,
    Summary,
}

struct Parser {
    format: PrintFormat,
    section: Section,
    /// The text of each `WHERE` or `AND` clause, and the number of its first line.
    clauses: Vec<(String, usize)>,
}

pub fn parse_print_format(text: &str, path: &str) -> Result<PrintFormat> {
    let format = PrintFormat {
        columns: Vec::new(),
        constraint: None,
        sort_keys: Vec::new(),
        has_header: true,
        has_summary: true,
        label_separator: None,
        record_prefix: String::new(),
        record_suffix: "\n".into(),
        field_prefix: " ".into(),
        field_suffix: String::new(),
    };
    let mut parser = Parser { format, section: Section::Start, clauses: Vec::new() };
    for (line, line_number) in text.trim_prefix('\u{feff}').lines().zip(1..) {
        if !line.trim_start().starts_with('#') {
            parser.parse_line(line, line_number).with_context(|| format!("{path}:{line_number}"))?;
        }
    }
    ensure!(parser.section != Section::Start, "{path} has no SELECT line");
    let mut clauses = Vec::new();
    for (text, line_number) in parser.clauses {
        clauses.push(parse_expression(text.trim()).with_context(|| format!("{path}:{line_number}"))?);
    }
    Ok(PrintFormat { constraint: Expr::chain(BinaryOp::And, clauses), ..parser.format })
}

impl Parser {
    fn parse_line(&mut self, line: &str, line_number: usize) -> Result<()> {
        let tokens = split_tokens(line)?;
        let (section, tokens) = match (self.section, &tokens[..]) {
            (_, []) => return Ok(()),
            (Section::Start, ["SELECT", options @ ..]) => {
                self.section = Section::Columns;
                return self.parse_select_options(options);
            }
            (Section::Start, [first, ..]) => bail!("expected SELECT, not {first}"),
            (_, ["SELECT", ..]) => bail!("there can be only one SELECT"),
            (_, ["WHERE" | "AND", rest @ ..]) => {
                self.clauses.push((String::new(), line_number));
                (Section::Where, rest)
            }
            (_, ["GROUP", "BY", rest @ ..]) => (Section::GroupBy, rest),
            (_, ["SUMMARY", rest @ ..]) => (Section::Summary, rest),
            (section, tokens) => (section, tokens),
        };
        self.section = section;
        match (section, tokens) {
            (_, []) => {}
            (Section::Start | Section::Columns, _) => self.format.columns.push(parse_column(tokens)?),
            (Section::Where, _) => {
                let (text, _) = self.clauses.last_mut().expect("the section starts with a clause");
                *text += &format!(" {}", tokens.join(" "));
            }
            (Section::GroupBy, _) => self.format.sort_keys.push(parse_sort_key(tokens)?),
            (Section::Summary, ["STANDARD"]) => self.format.has_summary = true,
            (Section::Summary, ["NONE"]) => self.format.has_summary = false,
            (Section::Summary, _) => bail!("SUMMARY must be STANDARD or NONE, not {}", tokens.join(" ")),
        }
        Ok(())
    }

    fn parse_select_options(&mut self, options: &[&str]) -> Result<()> {
        let format = &mut self.format;
        let mut options = options.iter().copied();
        while let Some(option) = options.next() {
            match option {
                // No table has a title.
                "NOTITLE" => {}
                "NOHEADER" => format.has_header = false,
                "NOSUMMARY" => format.has_summary = false,
                "BARE" => {
                    format.has_header = false;
                    format.has_summary = false;
                }
                "LABEL" => format.label_separator = Some(" = ".into()),
                "SEPARATOR" => format.label_separator = Some(take_argument(option, &mut options)?),
                "RECORDPREFIX" => format.record_prefix = take_argument(option, &mut options)?,
                "RECORDSUFFIX" => format.record_suffix = take_argument(option, &mut options)?,
                "FIELDPREFIX" => format.field_prefix = take_argument(option, &mut options)?,
                "FIELDSUFFIX" => format.field_suffix = take_argument(option, &mut options)?,
                "FROM" | "UNIQUE" => {
                    bail!("SELECT {option} is not supported; pipe the output through `sort | uniq -c`")
                }
                _ => bail!("{option} is not an option of SELECT; each column needs its own line"),
            }
        }
        Ok(())
    }
}

fn parse_column(tokens: &[&str]) -> Result<Column> {
    let expr_length = 1 + tokens[1..].iter().take_while(|token| !COLUMN_KEYWORDS.contains(token)).count();
    let text = tokens[..expr_length].join(" ");
    let mut column = Column {
        expr: parse_expression(&text)?,
        heading: text,
        function: None,
        pattern: None,
        width: None,
        align: Align::Left,
        truncates: false,
        has_prefix: true,
        has_suffix: true,
        fallback: None,
    };
    let mut explicit_align = None;
    let mut options = tokens[expr_length..].iter().copied();
    while let Some(option) = options.next() {
        match option {
            "AS" => column.heading = take_argument(option, &mut options)?,
            "PRINTF" => column.pattern = Some(Pattern::parse(&take_argument(option, &mut options)?)?),
            "PRINTAS" => column.function = Some(find_function(&take_argument(option, &mut options)?)?),
            "WIDTH" => (column.width, column.align) = parse_width(&take_argument(option, &mut options)?)?,
            "OR" => column.fallback = Some(take_argument(option, &mut options)?),
            "LEFT" => explicit_align = Some(Align::Left),
            "RIGHT" => explicit_align = Some(Align::Right),
            "TRUNCATE" => column.truncates = true,
            "NOPREFIX" => column.has_prefix = false,
            "NOSUFFIX" => column.has_suffix = false,
            // Both are the default: functions get undefined values, and columns grow to fit.
            "ALWAYS" | "FIT" => {}
            _ => bail!("expected one of {}, not {option}", COLUMN_KEYWORDS.join(", ")),
        }
    }
    Ok(Column { align: explicit_align.unwrap_or(column.align), ..column })
}

fn parse_width(text: &str) -> Result<(Option<usize>, Align)> {
    if text == "AUTO" {
        return Ok((None, Align::Left));
    }
    let width = text.parse::<isize>().ok().filter(|width| width.unsigned_abs() <= MAX_FIELD_WIDTH);
    let width =
        width.with_context(|| format!("WIDTH must be AUTO or an integer up to {MAX_FIELD_WIDTH}, not {text}"))?;
    Ok(((width != 0).then_some(width.unsigned_abs()), if width > 0 { Align::Right } else { Align::Left }))
}

fn parse_sort_key(tokens: &[&str]) -> Result<SortKey> {
    let (tokens, is_descending) = match tokens {
        // HTCondor has the second spelling.
        [rest @ .., "DESCENDING" | "DECENDING"] => (rest, true),
        [rest @ .., "ASCENDING"] => (rest, false),
        _ => (tokens, false),
    };
    Ok(SortKey { expr: parse_expression(&tokens.join(" "))?, is_descending })
}

/// Returns the token after `keyword`, without its quotes.
fn take_argument<'a>(keyword: &str, tokens: &mut impl Iterator<Item = &'a str>) -> Result<String> {
    let token = tokens.next().with_context(|| format!("{keyword} needs a value after it"))?;
    Ok(unescape(token.strip_circumfix('"', '"').or(token.strip_circumfix('\'', '\'')).unwrap_or(token)))
}

/// Splits `line` at the whitespace outside quotes.
fn split_tokens(line: &str) -> Result<Vec<&str>> {
    let mut open_quote = None;
    let mut is_escaped = false;
    let is_separator = |character: char| {
        match open_quote {
            Some(quote) if character == quote && !is_escaped => open_quote = None,
            None if matches!(character, '"' | '\'') => open_quote = Some(character),
            _ => {}
        }
        is_escaped = character == '\\' && !is_escaped;
        open_quote.is_none() && character.is_whitespace()
    };
    let tokens = line.split(is_separator).filter(|token| !token.is_empty()).collect();
    match open_quote {
        Some(quote) => bail!("a closing {quote} is missing"),
        None => Ok(tokens),
    }
}
