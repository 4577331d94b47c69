//! Functions that inspect expressions as well as their values.

use std::collections::{BTreeSet, HashSet};
use std::ptr;

use super::convert;
use super::patterns::Pattern;
use crate::eval::Operand::{self, Bool, Error, Int, Undefined};
use crate::eval::{EvalResult, Evaluator, FrameId};
use crate::{Expr, Name, Node};

/// Cost of one log line, which limits the lines per evaluation.
const STEPS_TO_LOG: usize = 10_000;
const STEPS_TO_PARSE_BYTE: usize = 16;

pub(super) fn debug<'a>(ev: &mut Evaluator<'a>, args: &'a [Expr], frame_id: FrameId) -> EvalResult<'a> {
    ev.check_external_access()?;
    ev.spend(STEPS_TO_LOG)?;
    let result = ev.evaluate(&args[0], frame_id);
    let source = convert::print_to_string(ev, |_, printer| printer.expr(&args[0]))?;
    let value = convert::to_source(ev, result)?;
    tracing::debug!("{source} is {value}");
    Ok(result)
}

pub(super) fn eval<'a>(ev: &mut Evaluator<'a>, args: &'a [Expr], frame_id: FrameId) -> EvalResult<'a> {
    let argument = ev.evaluate(&args[0], frame_id);
    let text = convert::to_text(ev, argument).map_err(|_| Error)?;
    // Parsing a byte takes longer than evaluating a node.
    ev.spend(text.len())?;
    ev.surcharge(STEPS_TO_PARSE_BYTE * text.len())?;
    let expr = str::from_utf8(&text).ok().and_then(|text| Expr::parse(text).ok()).ok_or(Error)?;
    let expr = ev.store_in_arena(expr);
    Ok(ev.evaluate(expr, frame_id))
}

/// Returns the expression that the reference `argument` names in the ad of `frame_id`. Only unscoped names are
/// resolved.
fn resolve_reference<'a>(ev: &Evaluator<'a>, argument: &Expr, frame_id: FrameId) -> EvalResult<'a, Option<&'a Expr>> {
    match argument.node() {
        Some(Node::Attribute(name)) => Ok(ev.get_ad(frame_id).get(name)),
        Some(Node::Scoped(..) | Node::Select(..) | Node::Scope(_)) => Ok(None),
        _ => Err(Error),
    }
}

pub(super) fn unparse<'a>(ev: &mut Evaluator<'a>, args: &'a [Expr], frame_id: FrameId) -> EvalResult<'a> {
    let expr = resolve_reference(ev, &args[0], frame_id)?;
    let text = convert::print_to_string(ev, |_, printer| expr.map_or(Ok(()), |expr| printer.expr(expr)))?;
    ev.allocate_string(text)
}

/// Returns the names that an attribute references outside its ad or, given a pattern, whether any of them matches.
pub(super) fn unresolved<'a>(ev: &mut Evaluator<'a>, args: &'a [Expr], frame_id: FrameId) -> EvalResult<'a> {
    let expr = resolve_reference(ev, &args[0], frame_id)?.ok_or(Undefined)?;
    let names = find_missing_names(ev, expr, frame_id)?;
    let Some(pattern) = args.get(1) else {
        return ev.allocate_string(names.into_iter().map(Name::as_str).collect::<Vec<_>>().join(","));
    };
    let pattern = Pattern::new(ev.evaluate(pattern, frame_id).text()?, b"i");
    for name in names {
        if pattern.is_match(ev, name.as_str().as_bytes())? {
            return Ok(Bool(true));
        }
    }
    Ok(Bool(false))
}

fn find_missing_names<'a>(
    ev: &mut Evaluator<'a>,
    expr: &'a Expr,
    frame_id: FrameId,
) -> EvalResult<'a, BTreeSet<&'a Name>> {
    let mut missing = BTreeSet::new();
    let mut visited = HashSet::new();
    let mut pending = vec![(expr, frame_id)];
    while let Some((expr, frame_id)) = pending.pop() {
        ev.spend(1)?;
        let (name, found) = match expr.node() {
            None => continue,
            Some(Node::Attribute(name)) => (name, ev.find_in_enclosing_ads(name, frame_id)),
            Some(Node::Scoped(side, name)) => (name, ev.find_scoped(*side, name, frame_id)),
            Some(node) => {
                let child_frame_id =
                    if let Node::Ad(ad) = node { ev.push_nested_frame(ad, frame_id) } else { frame_id };
                pending.extend(node.children().map(|child| (child, child_frame_id)));
                continue;
            }
        };
        match found {
            Some(found) => pending.extend(visited.insert(ptr::from_ref(found.0)).then_some(found)),
            None => drop(missing.insert(name)),
        }
    }
    Ok(missing)
}

/// Evaluates the first argument in each ad of the second. A reference is first replaced by the expression that it
/// names.
pub(super) fn eval_in_each_context<'a>(ev: &mut Evaluator<'a>, args: &'a [Expr], frame_id: FrameId) -> EvalResult<'a> {
    let list = ev.evaluate(&args[1], frame_id).require_defined()?.list()?;
    let found = match args[0].node() {
        Some(Node::Attribute(name)) => ev.find_unscoped(name, frame_id),
        Some(Node::Scoped(side, name)) => ev.find_scoped(*side, name, frame_id),
        _ => None,
    };
    let expr = found.map_or(&args[0], |(expr, _)| expr);
    ev.map_list(list, |ev, member| match member {
        Operand::Ad(context) => {
            let context = ev.push_fall_through_frame(context);
            ev.evaluate(expr, context)
        }
        Undefined => Undefined,
        _ => Error,
    })
}

pub(super) fn count_matches<'a>(ev: &mut Evaluator<'a>, args: &'a [Expr], frame_id: FrameId) -> EvalResult<'a> {
    let results = match eval_in_each_context(ev, args, frame_id) {
        Err(Undefined) => Vec::new(),
        results => ev.evaluate_members(results?.list()?)?,
    };
    Ok(Int(results.iter().filter(|result| matches!(result.truth(), Ok(true))).count() as i64))
}
