//! Query output: the flags that all queries share, and the views that the flags select.

mod ads;
pub mod colour;
mod fields;
mod file;
mod job;
mod print_format;
mod rows;
pub mod slot;
mod sorted;
mod table;
pub mod text;

use std::fmt::Display;
use std::io::{self, BufWriter, StdoutLock, Write};
use std::num::NonZeroUsize;

use anyhow::{Result, bail};
use clap::{ArgGroup, Args};
use kuntur_classad::{Ad, BinaryOp, Context, Expr, Format, Mentions, Reads};
use kuntur_client::Client;
use kuntur_protocol::api::Query;

pub use self::ads::AdView;
use self::fields::{AutoformatView, FormatView};
pub use self::file::create_output_file;
pub use self::job::Job;
pub use self::print_format::PrintFormat;
pub use self::rows::RowView;
pub use self::sorted::SortKey;
use self::sorted::SortedView;
pub use self::table::{Align, Table};
use crate::condor_args::Dialect;
use crate::selection::{Constraint, parse_expression};

pub type Stdout = BufWriter<StdoutLock<'static>>;

/// The caller must flush the writer.
pub fn buffered_stdout() -> Stdout {
    BufWriter::with_capacity(64 << 10, io::stdout().lock())
}

/// Writes a line to stderr, and unlike `eprintln!` does not panic if that is closed.
pub fn print_notice(text: impl Display) {
    drop(writeln!(io::stderr(), "{}", colour::highlight_severity(text.to_string())));
}

/// Prints each of `warnings` on stderr, with control characters escaped.
pub fn print_warnings(warnings: impl IntoIterator<Item: Display>) {
    for warning in warnings {
        print_notice(format_args!("warning: {}", text::escape_control_characters(&warning.to_string())));
    }
}

/// Prints ads incrementally, as they arrive.
pub trait View {
    fn add(&mut self, ad: &Ad) -> Result<()>;
    fn finish(self: Box<Self>) -> Result<()>;
}

/// A table, followed by a summary of the same ads.
pub struct ViewWithSummary(pub [Box<dyn View>; 2]);

impl View for ViewWithSummary {
    fn add(&mut self, ad: &Ad) -> Result<()> {
        self.0.iter_mut().try_for_each(|view| view.add(ad))
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.0.into_iter().try_for_each(View::finish)
    }
}

/// The flags that print whole ads.
const AD_FLAGS: [&str; 5] = ["long", "json", "jsonl", "xml", "attributes"];

/// The clap group of the flags that replace a command's default table.
pub const LAYOUT: &str = "layout";

#[derive(Args)]
#[command(group = ArgGroup::new(LAYOUT).multiple(true))]
pub struct Output {
    #[command(flatten)]
    pub constraint: Constraint,
    /// Show at most this many
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
    /// Whole ads, as lines of `Name = value`; -long:new, -long:json and -long:xml select another form
    #[arg(long, short, group = LAYOUT)]
    long: bool,
    #[arg(long, hide = true, value_parser = parse_ad_format)]
    long_style: Option<Format>,
    /// Whole ads, as a JSON array
    #[arg(long, group = LAYOUT)]
    json: bool,
    /// Whole ads, as a JSON object on each line
    #[arg(long, group = LAYOUT, conflicts_with = "json")]
    jsonl: bool,
    /// Whole ads, as XML
    #[arg(long, group = LAYOUT, conflicts_with_all = ["json", "jsonl"])]
    xml: bool,
    /// Only these attributes of each ad
    #[arg(long, group = LAYOUT, value_name = "A,B", value_delimiter = ',')]
    attributes: Vec<String>,
    /// Print a value through a printf pattern; may be repeated
    #[arg(long, group = LAYOUT, num_args = 2, value_names = ["PATTERN", "EXPR"], allow_hyphen_values = true)]
    #[arg(conflicts_with_all = AD_FLAGS, conflicts_with = "autoformat")]
    format: Vec<String>,
    /// Print these values, a line for each ad. After a colon, as in -af:jh: j job id, h headings, r unevaluated,
    /// V quoted strings, l labels, g a blank line before each ad, and t (tab), n (newline) or a comma between values
    #[arg(long, group = LAYOUT, visible_alias = "af", num_args = 1.., value_name = "EXPR")]
    #[arg(conflicts_with_all = AD_FLAGS)]
    autoformat: Vec<String>,
    #[arg(long, hide = true)]
    autoformat_style: Vec<String>,
    /// A table with the columns, the constraint and the order of a print format file
    #[arg(long, group = LAYOUT, alias = "pr", value_name = "FILE", value_parser = read_print_format)]
    #[arg(conflicts_with_all = AD_FLAGS, conflicts_with_all = ["format", "autoformat"])]
    print_format: Option<PrintFormat>,
    /// Do not truncate the lines of a table, which is the default; -wide:N truncates them to N characters
    #[arg(long, short)]
    wide: bool,
    #[arg(long, hide = true)]
    wide_style: Option<NonZeroUsize>,
    /// A command's own sort keys, which precede those of the print format.
    #[arg(skip)]
    pub sort_keys: Vec<SortKey>,
}

fn parse_ad_format(name: &str) -> Result<Format> {
    Ok(match name {
        "long" | "auto" => Format::Long,
        "new" => Format::New,
        "json" => Format::Json,
        "jsonl" => Format::JsonLine,
        "xml" => Format::Xml,
        _ => bail!("the form must be long, new, json, jsonl or xml"),
    })
}

/// Clap prints only the outermost cause of an error, so this flattens the chain.
fn read_print_format(path: &str) -> Result<PrintFormat, String> {
    PrintFormat::read(path).map_err(|error| format!("{error:#}"))
}

impl Output {
    /// Returns the view that the flags select, or else `default_view`.
    pub fn create_view(&self, dialect: Dialect, default_view: impl FnOnce() -> Box<dyn View>) -> Result<Box<dyn View>> {
        if let Some(width) = self.wide_style {
            table::set_max_line_width(width);
        }
        let view: Box<dyn View> = match (self.get_ad_format(), &self.print_format) {
            (Some(format), _) => Box::new(AdView::new(format, &self.attributes, dialect)),
            (_, Some(print_format)) => print_format.clone().into_view(),
            _ if !self.format.is_empty() => Box::new(FormatView::new(&self.format)?),
            _ if self.autoformat.is_empty() => default_view(),
            _ => Box::new(AutoformatView::new(&self.autoformat, &self.autoformat_style.concat())?),
        };
        let sort_keys = self.list_sort_keys();
        let limit = self.limit.unwrap_or(usize::MAX);
        Ok(if sort_keys.is_empty() { view } else { Box::new(SortedView::new(view, sort_keys, limit)) })
    }

    /// Returns `view`, followed by `summary` if a print format asks for one.
    pub fn add_summary(&self, view: Box<dyn View>, summary: impl FnOnce() -> Box<dyn View>) -> Box<dyn View> {
        let has_summary = self.print_format.as_ref().is_some_and(|print_format| print_format.has_summary);
        if has_summary { Box::new(ViewWithSummary([view, summary()])) } else { view }
    }

    /// Returns the form of whole ads, if they are printed.
    fn get_ad_format(&self) -> Option<Format> {
        let flags = [
            (self.json, Format::Json),
            (self.jsonl, Format::JsonLine),
            (self.xml, Format::Xml),
            (self.long || !self.attributes.is_empty(), self.long_style.unwrap_or(Format::Long)),
        ];
        flags.into_iter().find_map(|(is_set, format)| is_set.then_some(format))
    }

    /// Returns the conjunction of `extra_constraint`, the print format's constraint and those of `-constraint`.
    pub fn build_constraint(&self, extra_constraint: Option<Expr>) -> Result<Option<Expr>> {
        let file_constraint = self.print_format.as_ref().and_then(|print_format| print_format.constraint.clone());
        self.constraint.and(Expr::chain(BinaryOp::And, extra_constraint.into_iter().chain(file_constraint)))
    }

    /// Returns how many ads to read. If they are sorted, the limit applies afterwards.
    pub fn get_read_limit(&self) -> Option<usize> {
        self.limit.filter(|_| self.list_sort_keys().is_empty())
    }

    fn list_sort_keys(&self) -> Vec<SortKey> {
        let file_keys = self.print_format.iter().flat_map(|print_format| &print_format.sort_keys);
        self.sort_keys.iter().chain(file_keys).cloned().collect()
    }

    /// Returns the attributes that the selected view reads. `default_projection` is those of the command's default
    /// table.
    pub fn get_projection(&self, default_projection: Reads) -> Result<Reads> {
        let mut projection: Reads = self.attributes.iter().flat_map(|names| names.split_whitespace()).collect();
        for text in self.format.iter().skip(1).step_by(2).chain(&self.autoformat) {
            projection.add(&Mentions::of(&parse_expression(text)?));
        }
        if self.autoformat_style.concat().contains('j') {
            projection.extend(["ClusterId", "ProcId"]);
        }
        if projection == Reads::default() {
            projection = if self.get_ad_format().is_some() { Reads::everything() } else { default_projection };
        }
        if let Some(print_format) = &self.print_format {
            print_format.extend_projection(&mut projection);
        }
        for key in &self.sort_keys {
            projection.add(&Mentions::of(&key.expr));
        }
        Ok(projection)
    }

    /// Returns true if the output is the default table, with no constraint or limit.
    pub fn is_unfiltered_table(&self) -> bool {
        self.is_table() && !self.constraint.is_given() && self.limit.is_none()
    }

    pub fn is_table(&self) -> bool {
        self.get_ad_format().is_none()
            && self.print_format.is_none()
            && self.format.is_empty()
            && self.autoformat.is_empty()
    }

    /// Prints the `ads` that match the user's constraints.
    pub fn print_matching(
        &self,
        ads: &[Ad],
        dialect: Dialect,
        default_view: impl FnOnce() -> Box<dyn View>,
    ) -> Result<()> {
        self.print_filtered(ads, self.build_constraint(None)?, self.create_view(dialect, default_view)?)
    }

    /// Prints the `ads` that match `constraint`.
    pub fn print_filtered(&self, ads: &[Ad], constraint: Option<Expr>, mut view: Box<dyn View>) -> Result<()> {
        let is_match = |ad: &&Ad| constraint.as_ref().is_none_or(|expr| Context::new(ad).evaluate(expr).holds());
        for ad in ads.iter().filter(is_match).take(self.get_read_limit().unwrap_or(usize::MAX)) {
            view.add(ad)?;
        }
        view.finish()
    }

    /// Prints the results of `query` from each of `clients`, in order.
    pub async fn print_queries(&self, clients: &[&Client], query: &impl Query, mut view: Box<dyn View>) -> Result<()> {
        let mut remaining = 0..self.get_read_limit().unwrap_or(usize::MAX);
        for client in clients {
            client.query(query, |ad| remaining.next().map_or(Ok(()), |_| view.add(&ad))).await?;
        }
        view.finish()
    }
}
