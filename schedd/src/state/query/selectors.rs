//! Derives job selectors from a constraint, so that a query on ids, owners or statuses can use an index.

use kuntur_classad::{BinaryOp, Expr, Name, Node, Side, Value};
use kuntur_model::{JobId, attr};
use kuntur_protocol::api::JobSelector;

/// Returns selectors that include every job for which `constraint` is true, or `None` if that may be any job. `owners`
/// must have the owners of all jobs, because `==` ignores case and a selector does not.
pub fn derive_selectors(constraint: &Expr, owners: &[String]) -> Option<Vec<JobSelector>> {
    let mut selectors = Vec::new();
    for disjunct in constraint.flat_operands(BinaryOp::Or) {
        selectors.extend(derive_from_conjuncts(&disjunct.flat_operands(BinaryOp::And), owners)?);
    }
    Some(selectors)
}

/// Returns the `JobStatus` values for which `constraint` can be true, or `None` if it does not restrict them.
pub fn derive_statuses(constraint: &Expr) -> Option<Vec<i64>> {
    let get_status = |clause: &Expr| match get_required_value(clause, &attr::JOB_STATUS)? {
        Value::Int(status) => Some(status),
        _ => None,
    };
    let conjuncts = constraint.flat_operands(BinaryOp::And);
    conjuncts.into_iter().find_map(|clause| clause.flat_operands(BinaryOp::Or).into_iter().map(get_status).collect())
}

fn derive_from_conjuncts(conjuncts: &[&Expr], owners: &[String]) -> Option<Vec<JobSelector>> {
    let find_value = |name: &Name| conjuncts.iter().find_map(|conjunct| get_required_value(conjunct, name));
    let find_id = |name: &Name| match find_value(name)? {
        Value::Int(id) => u32::try_from(id).ok(),
        _ => None,
    };
    if let Some(cluster) = find_id(&attr::CLUSTER_ID) {
        let job = find_id(&attr::PROC_ID).map(|proc| JobSelector::Job(JobId { cluster, proc }));
        return Some(vec![job.unwrap_or(JobSelector::Cluster(cluster))]);
    }
    if let Some(value) = find_value(&attr::OWNER) {
        let name = value.as_str()?;
        let variants = owners.iter().filter(|owner| *owner != name && owner.eq_ignore_ascii_case(name));
        return Some(variants.cloned().chain([name.to_owned()]).map(JobSelector::Owner).collect());
    }
    let is_disjunction = |conjunct: &&&Expr| matches!(conjunct.node(), Some(Node::Binary(BinaryOp::Or, ..)));
    conjuncts.iter().filter(is_disjunction).find_map(|disjunction| derive_selectors(disjunction, owners))
}

/// Returns the literal if `clause` is `name == literal` or `name =?= literal`, in either order.
fn get_required_value(clause: &Expr, name: &Name) -> Option<Value> {
    let comparison = clause.as_comparison(|operand| operand.strip_parens().as_literal().cloned())?;
    let (Node::Attribute(variable) | Node::Scoped(Side::My, variable)) = comparison.variable.strip_parens().node()?
    else {
        return None;
    };
    (variable == name && matches!(comparison.op, BinaryOp::Equal | BinaryOp::Is)).then_some(comparison.value)
}
