//! When a job is held, released, retried and removed. An absent command sets no attribute.

use kuntur_classad::{BinaryOp, Expr, Name, Node};
use kuntur_config::Error;
use kuntur_model::attr;

use crate::command_value::CommandValue;
use crate::commands::{self, Command};
use crate::job::JobBuilder;

const REASONS: [(Command, &str); 2] =
    [(commands::ON_EXIT_HOLD_REASON, "OnExitHoldReason"), (commands::PERIODIC_HOLD_REASON, "PeriodicHoldReason")];
const SUBCODES: [(Command, &str); 2] =
    [(commands::ON_EXIT_HOLD_SUBCODE, "OnExitHoldSubCode"), (commands::PERIODIC_HOLD_SUBCODE, "PeriodicHoldSubCode")];
const MAX_COUNT: i64 = i32::MAX as i64;

pub fn set_policy_expressions(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let conditions = [
        (commands::ON_EXIT_HOLD, &*attr::ON_EXIT_HOLD),
        (commands::PERIODIC_HOLD, &*attr::PERIODIC_HOLD),
        (commands::PERIODIC_RELEASE, &*attr::PERIODIC_RELEASE),
        (commands::PERIODIC_REMOVE, &*attr::PERIODIC_REMOVE),
        (commands::PERIODIC_VACATE, &*attr::PERIODIC_VACATE),
        (commands::LEAVE_IN_QUEUE, &*attr::LEAVE_JOB_IN_QUEUE),
    ];
    let durations = [
        (commands::ALLOWED_JOB_DURATION, &*attr::ALLOWED_JOB_DURATION),
        (commands::ALLOWED_EXECUTE_DURATION, &*attr::ALLOWED_EXECUTE_DURATION),
    ];
    let throttles = [
        (commands::MAX_IDLE, &*attr::JOB_MATERIALIZE_MAX_IDLE),
        (commands::MAX_MATERIALIZE, &*attr::JOB_MATERIALIZE_LIMIT),
    ];
    job.set_from_commands(&conditions, CommandValue::parse_condition)?;
    job.set_from_commands(&REASONS, CommandValue::parse_expression)?;
    job.set_from_commands(&SUBCODES, CommandValue::parse::<Expr>)?;
    job.set_from_commands(&durations, CommandValue::parse_seconds)?;
    job.set_from_commands(&throttles, |value| value.parse_in_range(1, MAX_COUNT))
}

/// Builds `OnExitRemove` as a disjunction, with one condition for each retry command.
pub fn set_retries(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let on_exit_remove = job.parse_value(commands::ON_EXIT_REMOVE, CommandValue::parse_condition)?;
    let max_retries = job.parse_value(commands::MAX_RETRIES, |value| value.parse_in_range(0, MAX_COUNT))?;
    let success_code = job.parse_value(commands::SUCCESS_EXIT_CODE, |value| value.parse_in_range(0, 255))?;
    let retry_until = job.parse_value(commands::RETRY_UNTIL, |value| match value.parse::<i64>() {
        Ok(code) => Ok(build_exit_code_check(code.into())),
        Err(_) => value.parse_condition(),
    })?;
    if max_retries.is_none() && success_code.is_none() && retry_until.is_none() {
        job.set_if_some(&*attr::ON_EXIT_REMOVE, on_exit_remove);
        return Ok(());
    }
    job.set(
        &*attr::JOB_MAX_RETRIES,
        max_retries.map_or_else(|| job.options.config.get_required("DEFAULT_JOB_MAX_RETRIES"), Ok)?,
    );
    job.set_if_some(&*attr::JOB_SUCCESS_EXIT_CODE, success_code);
    let retries_exhausted = Expr::new(Node::Binary(
        BinaryOp::Greater,
        build_reference(&attr::NUM_JOB_COMPLETIONS),
        build_reference(&attr::JOB_MAX_RETRIES),
    ));
    let succeeded = build_exit_code_check(if success_code.is_some() {
        build_reference(&attr::JOB_SUCCESS_EXIT_CODE)
    } else {
        0.into()
    });
    let others = retry_until.into_iter().chain(on_exit_remove).map(|condition| Expr::new(Node::Parens(condition)));
    let disjunction = Expr::chain(BinaryOp::Or, [retries_exhausted, succeeded].into_iter().chain(others));
    job.set_if_some(&*attr::ON_EXIT_REMOVE, disjunction);
    Ok(())
}

fn build_exit_code_check(code: Expr) -> Expr {
    Expr::new(Node::Binary(BinaryOp::Is, build_reference(&attr::EXIT_CODE), code))
}

fn build_reference(name: &Name) -> Expr {
    Expr::new(Node::Attribute(name.clone()))
}
