//! List functions.

use super::numbers::Aggregation;
use crate::BinaryOp;
use crate::eval::Operand::{self, Bool, Error, Int, Real};
use crate::eval::{EvalResult, Evaluator, operators};

pub(super) fn size<'a>(ev: &mut Evaluator<'a>, container: Operand<'a>) -> EvalResult<'a> {
    let size = match container {
        Operand::String(text) => text.as_bytes().len(),
        Operand::Ad(frame_id) => {
            // Counting the attributes of a layered ad takes linear time.
            let size = ev.get_ad(frame_id).len();
            ev.spend(size).map(|()| size)?
        }
        _ => ev.get_list_length(container.list()?),
    };
    Ok(Int(size as i64))
}

pub(super) fn aggregate<'a>(ev: &mut Evaluator<'a>, list: Operand<'a>, aggregation: Aggregation) -> EvalResult<'a> {
    let list = list.list()?;
    let mut result = None;
    let mut count = 0.0;
    for index in ev.charge_list_scan(list)? {
        if let Ok(member) = ev.get_member(list, index).require_defined() {
            result = Some(aggregation.add(result, member)?);
            count += 1.0;
        }
    }
    Ok(match result {
        None => aggregation.get_empty_result(Int(0)),
        Some(sum) if aggregation == Aggregation::Average => Real(sum.number()? / count),
        Some(result) => result,
    })
}

pub(super) fn member<'a>(
    ev: &mut Evaluator<'a>,
    item: Operand<'a>,
    list: Operand<'a>,
    operator: BinaryOp,
) -> EvalResult<'a> {
    let list = list.require_defined()?.list()?;
    if item.list().is_ok() || matches!(item, Operand::Ad(_)) {
        return Err(Error);
    }
    let found = ev
        .charge_list_scan(list)?
        .any(|index| matches!(operators::apply_binary(operator, ev.get_member(list, index), item), Bool(true)));
    Ok(Bool(found))
}

/// Compares each member with a value until a comparison returns `short_circuit_value`. An `undefined` comparison makes
/// the result false.
pub(super) fn compare_until<'a>(
    ev: &mut Evaluator<'a>,
    args: &[Operand<'a>],
    short_circuit_value: bool,
) -> EvalResult<'a> {
    let symbol = args[0].require_defined()?.utf8()?;
    let op = match symbol {
        "is" => BinaryOp::Is,
        "isnt" => BinaryOp::Isnt,
        "<" | "<=" | "==" | "!=" | ">=" | ">" => BinaryOp::from_symbol(symbol).ok_or(Error)?,
        _ => return Err(Error),
    };
    let list = args[1].require_defined()?.list()?;
    for index in ev.charge_list_scan(list)? {
        match operators::apply_binary(op, ev.get_member(list, index), args[2]) {
            Error => return Err(Error),
            Operand::Undefined => return Ok(Bool(false)),
            result if matches!(result, Bool(true)) == short_circuit_value => return Ok(Bool(short_circuit_value)),
            _ => {}
        }
    }
    Ok(Bool(!short_circuit_value))
}

pub(super) fn build_string_list<'a>(
    ev: &mut Evaluator<'a>,
    strings: impl IntoIterator<Item = impl AsRef<[u8]>>,
) -> EvalResult<'a> {
    let mut members = Vec::new();
    for string in strings {
        members.push(ev.allocate_string(string)?);
    }
    Ok(ev.list(members))
}
