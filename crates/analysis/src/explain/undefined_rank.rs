//! Finds a rank that counts as 0 because some of its terms are undefined.

use kuntur_classad::{Ad, BinaryOp, Context, Expr, Node, Value};
use kuntur_model::attr;
use kuntur_model::format::format_number;
use serde_json::json;

use super::{Finding, format};

/// Describes the `Rank` of `ad` for `target`, if it is undefined although its other terms are not 0. `subject` starts
/// the sentence, and `setting` is the knob or the submit command.
pub fn describe_undefined_rank(ad: &Ad, target: &Ad, now: i64, subject: &str, setting: &str) -> Option<Finding> {
    let context = Context::new(ad).target(target).at(now);
    let rank = ad.get(&*attr::RANK).filter(|rank| context.evaluate(rank) == Value::Undefined)?;
    let mut undefined_terms = Vec::new();
    let corrected = guard_undefined_terms(rank, context, &mut undefined_terms);
    let intended_rank = context.evaluate(&corrected).as_number().filter(|rank| *rank != 0.0)?;
    let term = undefined_terms.first()?;
    let values = format::format_referenced_values(term, context).join(", ");
    let text = format!(
        "{subject} counts as 0, because its term {term} is undefined ({values}). It would be {} with `{setting} = {corrected}`.",
        format_number(intended_rank)
    );
    Some(Finding::new("undefined_rank", text, json!({ "term": term, "corrected": corrected, "rank": intended_rank })))
}

/// Returns `expr` with `?: 0` after each undefined operand of its arithmetic, and adds those to `undefined_terms`.
fn guard_undefined_terms(expr: &Expr, context: Context, undefined_terms: &mut Vec<Expr>) -> Expr {
    if context.evaluate(expr) != Value::Undefined {
        return expr.clone();
    }
    let is_arithmetic = |op: &BinaryOp| matches!(op, BinaryOp::Add | BinaryOp::Subtract | BinaryOp::Multiply);
    match expr.strip_parens().node() {
        Some(Node::Binary(op, left, right)) if is_arithmetic(op) => {
            let [left, right] = [left, right].map(|operand| guard_undefined_terms(operand, context, undefined_terms));
            Expr::new(Node::Binary(*op, left, right))
        }
        _ => {
            undefined_terms.push(expr.clone());
            Expr::new(Node::Parens(Expr::new(Node::Elvis(expr.clone(), 0.into()))))
        }
    }
}
