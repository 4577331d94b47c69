//! Finds conditions that are unsatisfiable for every job and machine. The check is sound but incomplete.

use kuntur_classad::{Ad, BinaryOp, Context, Expr, Mentions, Node, UnaryOp, Value};

use crate::config::split_daemon_prefix;
use crate::{Config, Error, knobs};

/// The name suffixes of knobs that must be true for any job to run.
const REQUIRED_CONDITION_SUFFIXES: [&str; 2] = ["START", "SUBMIT_REQUIREMENT_<name>"];
/// The name suffixes of knobs for which `false` disables a feature.
const OPTIONAL_CONDITION_SUFFIXES: &str =
    "IS_OWNER SUSPEND CONTINUE PREEMPT KILL _HOLD _RELEASE _REMOVE _VACATE _REQUIREMENTS <action>_<name>";
/// Clauses are compared pairwise, which takes quadratic time.
const MAX_CLAUSES: usize = 200;

enum Unsatisfiable {
    /// A literal `false` or `0`, which may be intentional.
    LiteralFalse,
    Reason(String),
}

impl Config {
    /// Returns an error for each condition knob that is set and can never be true.
    pub fn find_unsatisfiable_conditions(&self) -> Vec<Error> {
        let find_error = |full_name: &String| {
            let (daemon, name) = split_daemon_prefix(full_name);
            let config = daemon.map_or_else(|| self.clone(), |daemon| self.for_daemon(daemon));
            let knob = knobs::find_knob(name)?;
            let is_required = REQUIRED_CONDITION_SUFFIXES.iter().any(|suffix| knob.name.ends_with(suffix));
            if !is_required && !OPTIONAL_CONDITION_SUFFIXES.split(' ').any(|suffix| knob.name.ends_with(suffix)) {
                return None;
            }
            match check_disjunction(&config.get_expr(name).ok()??)? {
                Unsatisfiable::LiteralFalse => {
                    is_required.then(|| config.error(name, "the expression is always false, so it rejects every job"))
                }
                Unsatisfiable::Reason(cause) => {
                    Some(config.error(name, format!("the expression can never be true: {cause}")))
                }
            }
        };
        self.get_names().iter().filter_map(find_error).collect()
    }
}

fn check_disjunction(condition: &Expr) -> Option<Unsatisfiable> {
    let causes: Vec<_> =
        condition.flat_operands(BinaryOp::Or).into_iter().map(check_conjunction).collect::<Option<_>>()?;
    causes.into_iter().min_by_key(|cause| matches!(cause, Unsatisfiable::LiteralFalse))
}

fn check_conjunction(conjunction: &Expr) -> Option<Unsatisfiable> {
    let clauses = conjunction.flat_operands(BinaryOp::And);
    clauses.iter().copied().find_map(check_clause).or_else(|| find_conflict(&clauses))
}

fn check_clause(clause: &Expr) -> Option<Unsatisfiable> {
    match (clause.node(), evaluate_constant(clause)) {
        (Some(Node::Binary(BinaryOp::Or, ..)), _) => check_disjunction(clause),
        (Some(Node::Call(function, _)), _) if !function.exists() => {
            Some(Unsatisfiable::Reason(format!("there is no function {}", function.name())))
        }
        (None, Some(Value::Bool(false) | Value::Int(0))) => Some(Unsatisfiable::LiteralFalse),
        (_, value) => {
            value.filter(|value| !value.holds()).map(|value| Unsatisfiable::Reason(format!("`{clause}` is {value}")))
        }
    }
}

fn find_conflict(clauses: &[&Expr]) -> Option<Unsatisfiable> {
    let comparisons: Vec<_> = clauses.iter().copied().filter_map(Comparison::from_clause).take(MAX_CLAUSES).collect();
    if let Some(comparison) = comparisons.iter().find(|comparison| comparison.excludes(comparison)) {
        return Some(Unsatisfiable::Reason(format!("no value makes `{}` true", comparison.clause)));
    }
    let mut pairs = comparisons
        .iter()
        .enumerate()
        .flat_map(|(index, first)| comparisons[index + 1..].iter().map(move |second| (first, second)));
    let (first, second) = pairs.find(|(first, second)| first.excludes(second))?;
    Some(Unsatisfiable::Reason(format!("`{}` and `{}` exclude each other", first.clause, second.clause)))
}

/// A clause normalised to `subject op bound`, where `bound` is a constant.
struct Comparison<'a> {
    clause: &'a Expr,
    subject: &'a Expr,
    op: BinaryOp,
    bound: Value,
}

impl<'a> Comparison<'a> {
    fn from_clause(clause: &'a Expr) -> Option<Comparison<'a>> {
        let (subject, op, bound) = match clause.node()? {
            Node::Binary(op, ..) if op.is_comparison() => {
                let comparison = clause.as_comparison(evaluate_constant)?;
                (comparison.variable, comparison.op, comparison.value)
            }
            Node::Unary(UnaryOp::Not, subject) => (subject, BinaryOp::Equal, Value::Int(0)),
            _ => (clause, BinaryOp::NotEqual, Value::Int(0)),
        };
        let is_scalar =
            matches!(bound, Value::Undefined | Value::Bool(_) | Value::Int(_) | Value::Real(_) | Value::String(_));
        (is_scalar && !Mentions::of(subject).opaque).then(|| Comparison {
            clause,
            subject: subject.strip_parens(),
            op,
            bound,
        })
    }

    /// Returns whether no value satisfies both. A comparison changes its result only at its bound, so it is enough to
    /// try values at and next to both bounds.
    fn excludes(&self, other: &Comparison) -> bool {
        let satisfies_both = |value: &Value| self.is_satisfied_by(value) && other.is_satisfied_by(value);
        self.subject == other.subject
            && ![self, other].iter().any(|comparison| get_boundary_values(&comparison.bound).iter().any(satisfies_both))
    }

    fn is_satisfied_by(&self, value: &Value) -> bool {
        evaluate(&Expr::new(Node::Binary(self.op, value.clone().into(), self.bound.clone().into()))).holds()
    }
}

fn get_boundary_values(bound: &Value) -> Vec<Value> {
    let mut values = vec![bound.clone(), Value::Undefined, Value::Bool(false), Value::Bool(true)];
    if let Some(number) = bound.as_number() {
        values.extend([number.next_down(), number, number.next_up()].map(Value::Real));
        values.extend([-1, 0, 1].map(|step| Value::Int((number as i64).saturating_add(step))));
    } else if let Some(text) = bound.as_str() {
        let neighbours = [String::new(), text.to_uppercase(), text.to_lowercase(), format!("{text}\u{1}")];
        values.extend(neighbours.iter().map(|text| Value::from(text.as_str())));
    }
    values
}

fn evaluate_constant(expr: &Expr) -> Option<Value> {
    let references = Mentions::of(expr);
    (references.count() == 0 && !references.clock && !references.opaque).then(|| evaluate(expr))
}

fn evaluate(expr: &Expr) -> Value {
    Context::new(&Ad::new()).evaluate(expr)
}
