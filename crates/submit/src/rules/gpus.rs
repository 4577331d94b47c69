//! `require_gpus`, and the bounds on GPU properties.

use kuntur_classad::{BinaryOp, Expr, Node};
use kuntur_config::Error;
use kuntur_model::attr;

use super::resources::{self, Amount, MIB};
use crate::command_value::CommandValue;
use crate::commands::{self, Command};
use crate::job::JobBuilder;

type BoundParser = fn(&CommandValue<'_>) -> Result<Expr, Error>;

const BOUNDS: [(Command, &str, BinaryOp, BoundParser); 4] = [
    (commands::GPUS_MINIMUM_CAPABILITY, "Capability", BinaryOp::GreaterOrEqual, parse_capability),
    (commands::GPUS_MAXIMUM_CAPABILITY, "Capability", BinaryOp::LessOrEqual, parse_capability),
    (commands::GPUS_MINIMUM_MEMORY, "GlobalMemoryMb", BinaryOp::GreaterOrEqual, parse_memory),
    (commands::GPUS_MINIMUM_RUNTIME, "MaxSupportedVersion", BinaryOp::GreaterOrEqual, parse_cuda_version),
];

pub fn set_gpu_requirements(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let condition = build_gpu_condition(job)?;
    job.set_if_some(&*attr::REQUIRE_GPUS, condition);
    Ok(())
}

/// Returns the condition that each of the job's GPUs must meet.
pub fn build_gpu_condition(job: &mut JobBuilder<'_>) -> Result<Option<Expr>, Error> {
    let user_condition = job.get_value(commands::REQUIRE_GPUS)?;
    let mut clauses = Vec::from_iter(
        user_condition
            .map(|value| value.parse_condition().map(|user_condition| (user_condition, value)))
            .transpose()?,
    );
    for (command, property, op, parse) in BOUNDS {
        if let Some(value) = job.get_value(command)? {
            let property = Expr::new(Node::Attribute(property.into()));
            clauses.push((Expr::new(Node::Binary(op, property, parse(&value)?)), value));
        }
    }
    if let Some((_, value)) = clauses.first()
        && resources::get_request_value(job, commands::REQUEST_GPUS)?.is_none()
    {
        job.warn(value, "this has no effect without a GPU; add request_gpus = 1");
        return Ok(None);
    }
    Ok(Expr::chain(BinaryOp::And, clauses.into_iter().map(|(clause, _)| clause)))
}

fn parse_capability(value: &CommandValue<'_>) -> Result<Expr, Error> {
    value.parse::<f64>().map(Expr::from)
}

fn parse_memory(value: &CommandValue<'_>) -> Result<Expr, Error> {
    resources::parse_amount(value, Some(MIB)).map(Amount::into_expr)
}

/// Accepts `12.1` or CUDA's integer encoding of it, `12010`.
fn parse_cuda_version(value: &CommandValue<'_>) -> Result<Expr, Error> {
    let parts: Result<Vec<u16>, _> = value.strip_quotes().split('.').map(str::parse).collect();
    match parts.as_deref().unwrap_or_default() {
        [encoded @ (1000..)] => Ok(i64::from(*encoded).into()),
        [major] => Ok((i64::from(*major) * 1000).into()),
        [major, minor] | [major, minor, _] => Ok((i64::from(*major) * 1000 + i64::from(*minor) * 10).into()),
        _ => Err(value.error(format!("expected a CUDA version such as 12.1, not `{}`", value.text))),
    }
}
