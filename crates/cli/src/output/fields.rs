//! `-format` and `-af`: selected values of each ad.

use std::fmt::{self, Display};
use std::io::Write;

use anyhow::{Context as _, Result, bail};
use kuntur_classad::printf::Pattern;
use kuntur_classad::{Ad, Context, Expr, Node, Value};
use kuntur_model::{JobId, attr, inline_environment};

use super::{Align, Stdout, Table, View, buffered_stdout};
use crate::selection::parse_expression;

pub struct FormatView {
    out: Stdout,
    fields: Vec<(Pattern, Expr)>,
}

impl FormatView {
    /// `arguments` alternates between patterns and expressions.
    pub fn new(arguments: &[String]) -> Result<FormatView> {
        let parse_field = |[pattern, expr]: &[String; 2]| {
            let parsed =
                Pattern::parse(&unescape(pattern)).with_context(|| format!("cannot use the pattern {pattern:?}"));
            Ok((parsed?, parse_expression(expr)?))
        };
        Ok(FormatView {
            out: buffered_stdout(),
            fields: arguments.as_chunks().0.iter().map(parse_field).collect::<Result<_>>()?,
        })
    }
}

/// A shell leaves the `\n` in `-format "%s\n"` as two characters.
pub fn unescape(pattern: &str) -> String {
    let parts = pattern.split(r"\\").map(|part| part.replace(r"\n", "\n").replace(r"\t", "\t").replace(r"\r", "\r"));
    parts.collect::<Vec<_>>().join(r"\")
}

impl View for FormatView {
    fn add(&mut self, ad: &Ad) -> Result<()> {
        for (pattern, expr) in &self.fields {
            let value = Context::new(ad).evaluate(expr);
            if pattern.conversion().is_some() || value != Value::Undefined {
                self.out.write_all(pattern.format(&value).unwrap_or_default().as_bytes())?;
            }
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        Ok(self.out.flush()?)
    }
}

pub struct AutoformatView {
    /// The title and value of each column.
    fields: Vec<(String, Field)>,
    labelled: bool,
    ad_prefix: &'static str,
    /// The heading line of the `Separated` layout, until it is written.
    headings: Option<String>,
    layout: Layout,
}

enum Layout {
    Aligned(Table),
    Separated(Stdout, &'static str),
}

enum Field {
    JobId,
    Value(Expr),
    Quoted(Expr),
    Unevaluated(Expr),
}

impl AutoformatView {
    pub fn new(arguments: &[String], style: &str) -> Result<AutoformatView> {
        if let Some(unknown) = style.chars().find(|option| !"jhrVlgtn,".contains(*option)) {
            bail!("-af does not support the option `{unknown}`; it has j, h, r, V, l, g, t, n and the comma");
        }
        let kind = match (style.contains('r'), style.contains('V')) {
            (true, _) => Field::Unevaluated,
            (_, true) => Field::Quoted,
            _ => Field::Value,
        };
        let id = style.contains('j').then(|| Ok(("ID".to_owned(), Field::JobId)));
        let values = arguments.iter().map(|argument| Ok((argument.clone(), kind(parse_expression(argument)?))));
        let fields: Vec<_> = id.into_iter().chain(values).collect::<Result<_>>()?;

        let separators = [('t', "\t"), (',', ", "), ('n', "\n")];
        let separator = separators.into_iter().find_map(|(option, text)| style.contains(option).then_some(text));
        let titles = || fields.iter().map(|(title, _)| title.as_str());
        let layout = match separator {
            None if style.contains('h') => Layout::Aligned(Table::new(titles().map(|title| (title, Align::Left)))),
            _ => Layout::Separated(buffered_stdout(), separator.unwrap_or(" ")),
        };
        let headings =
            separator.filter(|_| style.contains('h')).map(|separator| titles().collect::<Vec<_>>().join(separator));
        let ad_prefix = if style.contains('g') { "\n" } else { "" };
        Ok(AutoformatView { fields, labelled: style.contains('l'), ad_prefix, headings, layout })
    }
}

impl Field {
    fn write(&self, ad: &Ad, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Field::JobId => JobId::from_ad(ad).map_or(Ok(()), |id| id.fmt(f)),
            Field::Value(expr) => match Context::new(ad).evaluate(expr) {
                Value::String(text) => text.fmt(f),
                other => other.fmt(f),
            },
            Field::Quoted(expr) => Context::new(ad).evaluate(expr).fmt(f),
            Field::Unevaluated(expr) => match expr.node() {
                Some(Node::Attribute(name)) if *name == *attr::ENVIRONMENT => {
                    inline_environment(ad).get(name).unwrap_or(&Expr::Literal(Value::Undefined)).fmt(f)
                }
                Some(Node::Attribute(name)) => ad.get(name).unwrap_or(&Expr::Literal(Value::Undefined)).fmt(f),
                _ => expr.fmt(f),
            },
        }
    }
}

impl View for AutoformatView {
    fn add(&mut self, ad: &Ad) -> Result<()> {
        let labelled = self.labelled;
        let cells = self.fields.iter().map(|(title, field)| {
            fmt::from_fn(move |f| {
                if labelled { write!(f, "{title} = ") } else { Ok(()) }.and_then(|()| field.write(ad, f))
            })
        });
        match &mut self.layout {
            Layout::Aligned(table) => table.add_cells(cells)?,
            Layout::Separated(out, separator) => {
                self.headings.take().map_or(Ok(()), |headings| writeln!(out, "{headings}"))?;
                out.write_all(self.ad_prefix.as_bytes())?;
                for (index, cell) in cells.enumerate() {
                    write!(out, "{}{cell}", if index > 0 { *separator } else { "" })?;
                }
                writeln!(out)?;
            }
        }
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let mut out = match self.layout {
            Layout::Aligned(table) => table.finish()?,
            Layout::Separated(out, _) => out,
        };
        Ok(out.flush()?)
    }
}
