//! Hints for fixing a clause that nothing satisfies, either alone or together with the other clauses.

use std::cmp::Reverse;

use indexmap::IndexMap;
use kuntur_classad::{Ad, BinaryOp, Comparison, Context, Expr, Mentions, Name, Node, Side, Value};
use kuntur_config::find_closest_name;
use kuntur_matchmaker::RowSet;
use kuntur_model::format::format_count;
use serde_json::json;

use super::ad_table::AdTable;
use super::matching::{Clause, ClauseSource, MatchAnalysis};
use super::{Finding, format};

/// Maximum number of ads that are searched for spelling suggestions.
pub const MAX_SAMPLE_SLOTS: usize = 2000;
const MAX_LISTED_VALUES: usize = 5;

pub struct HintGenerator<'a> {
    pub job: &'a Ad,
    /// The job before any transform.
    pub untransformed_job: &'a Ad,
    pub slots: &'a AdTable<'a>,
    pub samples: &'a [Ad],
}

impl HintGenerator<'_> {
    pub fn add_hints(&self, analysis: &mut MatchAnalysis) {
        for index in 0..analysis.clauses.len() {
            let clause = &analysis.clauses[index];
            let conflict = analysis.conflicts.iter().find(|set| set.contains(&clause.number));
            let hint = match conflict {
                Some(set) => {
                    self.describe_nearest_value(clause, &self.find_rows_matching_other_clauses(clause, set, analysis))
                }
                None if clause.match_count > 0 => continue,
                None => (describe_unknown_function(&clause.expr)
                    .or_else(|| self.describe_constant_clause(clause))
                    .or_else(|| self.describe_missing_attribute(clause)))
                .or_else(|| {
                    self.describe_nearest_value(clause, &self.find_rows_matching_other_clauses(clause, &[], analysis))
                }),
            };
            analysis.clauses[index].hints = hint.into_iter().chain(self.describe_transforms(clause)).collect();
        }
    }

    /// Returns the slots that satisfy the clauses other than `clause`, applying those in `conflict` first and skipping
    /// any that would leave no slot.
    fn find_rows_matching_other_clauses(
        &self,
        clause: &Clause,
        conflict: &[usize],
        analysis: &MatchAnalysis,
    ) -> RowSet {
        let others = conflict.iter().map(|number| &analysis.clauses[number - 1]).chain(&analysis.clauses);
        let intersect =
            |rows: RowSet, other: &Clause| if rows.is_disjoint(&other.rows) { rows } else { &rows & &other.rows };
        others.filter(|other| other.number != clause.number).fold(self.slots.all_rows(), intersect)
    }

    fn build_job_context(&self) -> Context<'_> {
        Context::new(self.job).at(self.slots.now)
    }

    fn describe_constant_clause(&self, clause: &Clause) -> Option<Finding> {
        let value = self.build_job_context().evaluate_alone(&clause.expr)?;
        let values = format::format_referenced_values(&clause.expr, self.build_job_context());
        let because = if values.is_empty() { String::new() } else { format!(", since {}", values.join(", ")) };
        let text = format!("The clause {} is {value} on any machine{because}.", clause.expr);
        Some(Finding::new("constant", text, json!({ "values": values })))
    }

    fn describe_missing_attribute(&self, clause: &Clause) -> Option<Finding> {
        let mentions = Mentions::of(&clause.expr);
        let name = get_slot_references(&mentions, self.job).find(|name| !self.slots.has_attribute(name))?;
        let ads =
            self.samples.iter().chain(self.slots.ads.iter().map(|ad| &**ad)).take(MAX_SAMPLE_SLOTS).chain([self.job]);
        Some(describe_unknown_attribute("No machine", name, clause, ads))
    }

    /// Describes the values that `rows`, none of which satisfies `clause`, have instead of the requested one.
    fn describe_nearest_value(&self, clause: &Clause, rows: &RowSet) -> Option<Finding> {
        let Comparison { variable: slot_expr, op, constant: job_expr, value: requested } =
            clause.expr.as_comparison(|operand| self.build_job_context().evaluate_alone(operand))?;
        if matches!(requested, Value::Undefined | Value::Error) && !matches!(op, BinaryOp::Is | BinaryOp::Isnt) {
            let text =
                format!("The job compares {slot_expr} with {job_expr}, which is {requested}, so no slot matches.");
            return Some(Finding::new(
                "constant",
                text,
                json!({ "values": format::format_referenced_values(job_expr, self.build_job_context()) }),
            ));
        }
        let attribute = match slot_expr.node() {
            Some(Node::Attribute(name) | Node::Scoped(_, name)) => name.to_string(),
            _ => slot_expr.to_string(),
        };
        let slot_description = if rows.is_full() { "slot" } else { "slot that meets its other clauses" };
        let slot_values = self.slots.evaluate(self.job, Side::My, slot_expr);
        let mut counts = IndexMap::<&Value, usize>::new();
        for class in slot_values.group_by_class(rows) {
            *counts.entry(class.value).or_default() += class.row_count;
        }
        let to_number = |value: &Value| value.as_number().filter(|_| value.as_bool().is_none());
        let requested_number = to_number(&requested).filter(|_| !matches!(op, BinaryOp::NotEqual | BinaryOp::Isnt));
        let nearest = requested_number.and_then(|requested_number| {
            // Find the neighbours by comparison: for a huge request, the distances to all values would round to the
            // same number.
            let slot_numbers = counts.keys().filter_map(|value| to_number(value));
            let compare = f64::total_cmp;
            let below = slot_numbers.clone().filter(|value| *value <= requested_number).max_by(compare);
            let above = slot_numbers.filter(|value| *value > requested_number).min_by(compare);
            below
                .into_iter()
                .chain(above)
                .min_by(|left, right| (left - requested_number).abs().total_cmp(&(right - requested_number).abs()))
        });
        if let Some((requested_number, nearest)) = requested_number.zip(nearest) {
            let text = format_shortfall(&attribute, slot_description, op, requested_number, nearest);
            return Some(Finding::new(
                "nearest",
                text,
                json!({ "attribute": attribute, "asked": requested_number, "nearest": nearest }),
            ));
        }
        counts.sort_by_cached_key(|_, count| Reverse(*count));
        let spelling = requested
            .as_str()
            .and_then(|requested| find_closest_name(requested, counts.keys().filter_map(|value| value.as_str())));
        let listed: Vec<_> =
            counts.keys().take(MAX_LISTED_VALUES).map(|value| format::truncate(value.to_string())).collect();
        let more = Some(counts.len() - listed.len()).filter(|more| *more > 0);
        let more = more.map_or_default(|more| format!(" or {}", format_count(more, "other value")));
        let quoted = spelling.as_ref().map(|spelling| Value::from(spelling).to_string());
        let text = format!(
            "On each {slot_description}, {attribute} is {}{more}{}",
            listed.join(" or "),
            format_suggestion(quoted.as_deref())
        );
        Some(Finding::new("values", text, json!({ "attribute": attribute, "values": listed, "spelling": spelling })))
    }

    fn describe_transforms(&self, clause: &Clause) -> Vec<Finding> {
        let change = |name: &Name| {
            let before = self.untransformed_job.get(name);
            let after = self.job.get(name);
            let [before, after] =
                (before != after).then_some([before, after])?.map(|expr| expr.cloned().unwrap_or_default());
            let text = format!("A transform changed {name} from {before} to {after}.");
            Some(Finding::new("transformed", text, json!({ "attribute": name, "before": before, "after": after })))
        };
        Mentions::of(&clause.expr).own().filter_map(change).collect()
    }
}

/// Returns a hint for a clause of a slot's `START` that no idle job satisfies.
pub fn describe_start_clause(clause: &Clause, slot: &Ad, jobs: &AdTable) -> Option<Finding> {
    let mentions = Mentions::of(&clause.expr);
    let is_missing = |name: &&Name| !slot.contains(*name) && !jobs.has_attribute(name);
    let ads = jobs.ads.iter().map(|ad| &**ad).take(MAX_SAMPLE_SLOTS).chain([slot]);
    let name = mentions.all().filter(|name| **name != "CurrentTime").find(is_missing);
    let attribute = || Some(describe_unknown_attribute("Neither the slot nor any waiting job", name?, clause, ads));
    describe_unknown_function(&clause.expr).or_else(attribute)
}

/// Reports that `name` is undefined, and suggests a similar attribute name from `ads`.
fn describe_unknown_attribute<'a>(
    subject: &str,
    name: &Name,
    clause: &Clause,
    ads: impl Iterator<Item = &'a Ad>,
) -> Finding {
    // Do not suggest `Cpus` for `GPUs`.
    let may_be_misspelt =
        clause.source != ClauseSource::Submit && !name.as_str().to_ascii_lowercase().ends_with("gpus");
    let known = ads.flat_map(Ad::iter).map(|(name, _)| name).collect::<indexmap::IndexSet<_>>();
    let spelling = find_closest_name(name.as_str(), known).filter(|_| may_be_misspelt);
    let is_compared = matches!(clause.expr.node(), Some(Node::Binary(BinaryOp::Equal | BinaryOp::Is, _, right))
        if right.node() == Some(&Node::Attribute(name.clone())));
    let suggestion = spelling.clone().or_else(|| is_compared.then(|| format!("the text \"{name}\", in quotes")));
    let text = format!("{subject} has the attribute {name}{}", format_suggestion(suggestion.as_deref()));
    Finding::new("unknown_attribute", text, json!({ "attribute": name, "spelling": spelling }))
}

fn describe_unknown_function(expr: &Expr) -> Option<Finding> {
    match expr.node()? {
        Node::Call(function, _) if !function.exists() => {
            let name = function.name().to_string();
            Some(Finding::new("unknown_function", format!("There is no function {name}."), json!({ "function": name })))
        }
        node => node.children().find_map(describe_unknown_function),
    }
}

pub fn get_slot_references<'a>(mentions: &'a Mentions, job: &'a Ad) -> impl Iterator<Item = &'a Name> {
    mentions.other(|name| job.contains(name)).filter(|name| **name != "CurrentTime")
}

fn format_suggestion(spelling: Option<&str>) -> String {
    spelling.map_or(".".into(), |spelling| format!("; did you mean {spelling}?"))
}

fn format_shortfall(
    attribute: &str,
    slot_description: &str,
    op: BinaryOp,
    requested_number: f64,
    nearest: f64,
) -> String {
    let (extreme, bound) = match op {
        BinaryOp::GreaterOrEqual => ("highest", ""),
        BinaryOp::Greater => ("highest", "over "),
        BinaryOp::LessOrEqual => ("lowest", "at most "),
        BinaryOp::Less => ("lowest", "under "),
        _ => ("nearest", "exactly "),
    };
    let [requested_number, nearest] =
        [requested_number, nearest].map(|number| format::format_amount(attribute, number));
    let prefix = match (extreme, &*attribute.to_ascii_lowercase()) {
        ("highest", size @ ("memory" | "disk")) => format!("The largest {slot_description} has {nearest} of {size}"),
        ("highest", "cpus") => format!("The largest {slot_description} has {nearest} core(s)"),
        _ => format!("The {extreme} {attribute} of any {slot_description} is {nearest}"),
    };
    format!("{prefix}, and the job asks for {bound}{requested_number}.")
}
