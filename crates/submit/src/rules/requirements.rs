//! The user's `requirements`, and the added clauses that exclude machines where the job could not run.

use kuntur_classad::{BinaryOp, Expr, Name, Node, Side};
use kuntur_config::Error;
use kuntur_model::attr;

use super::gpus;
use super::resources::{self, Amount, Request};
use super::transfer::{self, TransferMode};
use super::universe::{self, Universe};
use crate::command_value::CommandValue;
use crate::job::JobBuilder;
use crate::variables::Variables;
use crate::{commands, lints};

const DOMAIN: &str = "FileSystemDomain";
const SAME_DOMAIN_CLAUSE: &str = "TARGET.FileSystemDomain == MY.FileSystemDomain";
const GPU_COUNT_CLAUSE: &str = "countMatches(MY.RequireGPUs, TARGET.AvailableGPUs) >= RequestGPUs";
const OS_ATTRIBUTES: [&str; 6] =
    ["OpSys", "OpSysAndVer", "OpSysName", "OpSysShortName", "OpSysLongName", "OpSysLegacy"];

/// All inputs of a job's `Requirements`, as a cache key.
#[derive(PartialEq, Eq, Hash)]
pub struct RequirementsKey {
    user_requirements: Option<Expr>,
    universe: Universe,
    has_relative_image: bool,
    resources: Vec<Name>,
    has_gpu_condition: bool,
    transfer: TransferMode,
    schemes: Vec<String>,
}

pub fn set_requirements(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    if job.is_first
        && let Some(value) = job.get_value(commands::REQUIREMENTS)?
    {
        let expr = value.parse_condition()?;
        lints::check_quoted_attribute(job, &value, &expr);
        warn_of_missing_requests(job, &value, &expr)?;
    }
    let key = RequirementsKey {
        user_requirements: job.parse_value(commands::REQUIREMENTS, CommandValue::parse_condition)?,
        universe: Universe::from_job(job)?,
        has_relative_image: universe::has_relative_image(job)?,
        resources: resources::collect_requests(job)?
            .into_iter()
            .filter(needs_clause)
            .map(|request| request.name.into())
            .collect(),
        has_gpu_condition: gpus::build_gpu_condition(job)?.is_some(),
        transfer: TransferMode::from_job(job)?,
        schemes: transfer::collect_url_schemes(job)?,
    };
    let requirements =
        job.cache.requirements.entry(key).or_insert_with_key(|key| key.build_requirements(job.variables)).clone();
    job.set(&*attr::REQUIREMENTS, requirements);
    Ok(())
}

/// Warns of `requirements = Memory >= 2048` without `request_memory`, which gets a slot of the default size.
fn warn_of_missing_requests(job: &mut JobBuilder<'_>, value: &CommandValue<'_>, expr: &Expr) -> Result<(), Error> {
    for (resource, command) in [("Memory", commands::REQUEST_MEMORY), ("Disk", commands::REQUEST_DISK)] {
        if may_reference_target(expr, &[resource])
            && !may_reference_target(expr, &[resources::get_request_attribute(resource).as_str()])
            && resources::get_request_value(job, command)?.is_none()
        {
            let request = command[1];
            job.warn(
                value,
                format!("a condition on {resource} selects machines, but does not size the slot; set {request}"),
            );
        }
    }
    Ok(())
}

/// A request for one core, or for zero of any resource, needs no clause.
fn needs_clause(request: &Request<'_>) -> bool {
    !matches!(request.amount, Amount::Fixed(amount) if amount <= i64::from(request.name == "Cpus"))
}

impl RequirementsKey {
    fn build_requirements(&self, variables: &Variables<'_>) -> Expr {
        let mut clauses = Vec::from_iter(self.user_requirements.clone());
        if self.universe != Universe::Local {
            clauses.extend(
                self.build_platform_clauses(variables)
                    .into_iter()
                    .chain(self.build_resource_clauses())
                    .chain(self.build_file_clauses()),
            );
        }
        let clauses = clauses.into_iter().map(|clause| Expr::new(Node::Parens(clause)));
        Expr::chain(BinaryOp::And, clauses).unwrap_or(true.into())
    }

    fn build_platform_clauses(&self, variables: &Variables<'_>) -> Vec<Expr> {
        let require_submit_host_value =
            |name| build_comparison(name, BinaryOp::Equal, variables.get_constant(name).unwrap_or_default().into());
        let mut clauses = Vec::from_iter((!self.references_any(&["Arch"])).then(|| require_submit_host_value("Arch")));
        match self.universe {
            Universe::Docker => clauses.push(build_target_reference("HasDocker")),
            Universe::Container(image) => clauses.extend([
                build_target_reference("HasContainer"),
                build_target_reference(image.get_attribute_names().1),
            ]),
            _ => clauses.extend((!self.references_any(&OS_ATTRIBUTES)).then(|| require_submit_host_value("OpSys"))),
        }
        clauses
    }

    fn build_resource_clauses(&self) -> impl Iterator<Item = Expr> {
        self.resources.iter().filter_map(|name| match name.as_str() {
            "GPUs" if self.has_gpu_condition => Some(parse_clause(GPU_COUNT_CLAUSE)),
            name if !matches!(name, "Disk" | "Memory") && self.references_any(&[name]) => None,
            name => Some(build_comparison(
                name,
                BinaryOp::GreaterOrEqual,
                Expr::new(Node::Attribute(resources::get_request_attribute(name))),
            )),
        })
    }

    fn build_file_clauses(&self) -> Vec<Expr> {
        let needs_shared_filesystem = self.transfer == TransferMode::No || self.has_relative_image;
        let mut clauses = Vec::from_iter(
            (needs_shared_filesystem && !self.references_any(&[DOMAIN])).then(|| parse_clause(SAME_DOMAIN_CLAUSE)),
        );
        clauses.extend(match self.transfer {
            TransferMode::Yes => Some(build_target_reference("HasFileTransfer")),
            TransferMode::IfNeeded => Some(parse_clause(&format!("TARGET.HasFileTransfer || {SAME_DOMAIN_CLAUSE}"))),
            TransferMode::No => None,
        });
        let require_scheme = |scheme| {
            parse_clause(&format!("stringListIMember({}, TARGET.HasFileTransferPluginMethods)", Expr::from(scheme)))
        };
        clauses.extend(self.schemes.iter().map(require_scheme));
        clauses
    }

    fn references_any(&self, names: &[&str]) -> bool {
        self.user_requirements.as_ref().is_some_and(|user_requirements| may_reference_target(user_requirements, names))
    }
}

fn build_target_reference(name: &str) -> Expr {
    Expr::new(Node::Scoped(Side::Target, name.into()))
}

fn build_comparison(name: &str, op: BinaryOp, operand: Expr) -> Expr {
    Expr::new(Node::Binary(op, build_target_reference(name), operand))
}

fn parse_clause(clause: &str) -> Expr {
    clause.parse().expect("generated clauses are valid expressions")
}

fn may_reference_target(expr: &Expr, names: &[&str]) -> bool {
    expr.node().is_some_and(|node| match node {
        Node::Attribute(name) | Node::Scoped(Side::Target, name) => names.iter().any(|candidate| name == candidate),
        _ => node.children().any(|child| may_reference_target(child, names)),
    })
}
