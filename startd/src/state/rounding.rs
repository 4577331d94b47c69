//! Reads how a partitionable slot rounds requests, from `MODIFY_REQUEST_EXPR_*` or `CONSUMPTION_*`.

use kuntur_classad::Expr;
use kuntur_config::{Config, Error, Setting};
use kuntur_model::DEFAULT_QUANTA;

/// Returns the multiple to which each of cores, memory and disk is rounded up. `get_knob_name` resolves a knob that a
/// slot type can override.
pub fn read_quanta(config: &Config, get_knob_name: impl Fn(&str) -> String) -> Result<[i64; 3], Error> {
    let has_consumption_policy = config.get_required(&get_knob_name("CONSUMPTION_POLICY"))?;
    let mut quanta = [1; 3];
    for (quantum, (resource, default)) in quanta.iter_mut().zip(DEFAULT_QUANTA) {
        let knob = match has_consumption_policy {
            true => get_knob_name(&format!("CONSUMPTION_{}", resource.to_ascii_uppercase())),
            false => format!("MODIFY_REQUEST_EXPR_REQUEST{}", resource.to_ascii_uppercase()),
        };
        let request = format!("Request{resource}");
        *quantum = parse_quantum(&config.get_required(&knob)?, &request).ok_or_else(|| {
            let forms = format!("`{request}` or `quantize({request}, {{{default}}})` with any positive integer");
            config.error(&knob, format!("the value must be {forms}; make other changes with a job transform"))
        })?;
    }
    Ok(quanta)
}

/// Returns N if `expr` is `quantize(request, N)` or `quantize(request, {N})`, and 1 if it is `request`.
fn parse_quantum(expr: &Expr, request: &str) -> Option<i64> {
    let text = expr.to_string().to_ascii_lowercase().replace(' ', "").replace("target.", "").replace("my.", "");
    if text.eq_ignore_ascii_case(request) {
        return Some(1);
    }
    let (argument, quantum) = text.strip_prefix("quantize(")?.strip_suffix(')')?.split_once(',')?;
    let quantum = i64::parse(quantum.trim_prefix('{').trim_suffix('}')).ok()?;
    (argument.eq_ignore_ascii_case(request) && quantum > 0).then_some(quantum)
}
