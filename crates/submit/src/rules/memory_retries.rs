//! `retry_request_memory`: the successive memory requests of a job that exceeds its memory limit.

use kuntur_classad::{Ad, Context, Value};
use kuntur_config::Error;
use kuntur_model::attr;

use super::resources::{self, Amount, MIB};
use crate::command_value::CommandValue;
use crate::commands;
use crate::job::JobBuilder;

const MAX_STEPS: usize = 100;

pub fn set_memory_retries(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let increase = job.get_value(commands::RETRY_REQUEST_MEMORY_INCREASE)?;
    let max = job.get_value(commands::RETRY_REQUEST_MEMORY_MAX)?;
    let (value, steps) = match (job.get_value(commands::RETRY_REQUEST_MEMORY)?, increase, max) {
        (None, None, None) => return Ok(()),
        (Some(_), Some(other), _) | (Some(_), _, Some(other)) => {
            return Err(other.error("set this command or retry_request_memory, not both"));
        }
        (None, Some(increase), None) => return Err(increase.error("this command needs retry_request_memory_max")),
        (Some(list), None, None) | (None, None, Some(list)) => {
            let steps = list.text.split(',').map(|text| parse_size(&CommandValue { text: text.trim().into(), ..list }));
            let steps = steps.collect::<Result<_, _>>()?;
            (list, steps)
        }
        (None, Some(increase), Some(max)) => {
            let first = get_initial_request(job)?
                .ok_or_else(|| increase.error("this command needs a constant request_memory"))?;
            let steps = compute_steps(first, &increase, parse_size(&max)?)?;
            (max, steps)
        }
    };
    if !get_initial_request(job)?.iter().chain(&steps).is_sorted_by(|left, right| left < right) {
        return Err(value.error("each amount must be more than request_memory and than the one before it"));
    }
    job.set(&*attr::RETRY_REQUEST_MEMORY, steps.into_iter().map(Value::Int).collect::<Vec<_>>());
    Ok(())
}

fn get_initial_request(job: &mut JobBuilder<'_>) -> Result<Option<i64>, Error> {
    Ok(resources::collect_requests(job)?
        .iter()
        .find(|request| request.name == "Memory")
        .and_then(|request| request.amount.as_fixed()))
}

fn parse_size(value: &CommandValue<'_>) -> Result<i64, Error> {
    resources::parse_fixed_size(value, MIB)
}

/// Returns the requests after `current`, up to and including `max`. `increase` is a size to add, or an expression that
/// computes the next request from `RequestMemory`.
fn compute_steps(mut current: i64, increase: &CommandValue<'_>, max: i64) -> Result<Vec<i64>, Error> {
    let amount = resources::parse_amount(increase, Some(MIB))?;
    let mut steps = Vec::new();
    while steps.len() < MAX_STEPS {
        let next = match &amount {
            Amount::Fixed(increment) => Some(current.saturating_add(*increment)),
            Amount::Computed(expr) => {
                let next = Context::new(&Ad::new().with(&*attr::REQUEST_MEMORY, current)).evaluate(expr);
                next.as_number().map(|next| next.ceil() as i64)
            }
        };
        let message = "expected a size to add, or a greater amount such as RequestMemory * 2";
        current = next.filter(|next| *next > current).ok_or_else(|| increase.error(message))?;
        steps.push(current.min(max));
        if current >= max {
            return Ok(steps);
        }
    }
    Err(increase.error(format!("it takes more than {MAX_STEPS} steps to reach retry_request_memory_max")))
}
