//! Lints for the expressions of a configuration that read attributes which can be missing.

use kuntur_classad::{BinaryOp, Expr, Mentions, Name, Node, Side};

use crate::config::split_daemon_prefix;
use crate::htcondor::describe_missing_attribute;
use crate::knobs::{self, ValueType};
use crate::{Config, Error};

/// Attributes that every job or every slot has.
const DEFINED_ATTRIBUTES: &str = "ClusterId Cmd DiskUsage EnteredCurrentStatus ImageSize Iwd JobPrio JobStatus JobUniverse \
    NumJobStarts Owner ProcId QDate RequestCpus RequestDisk RequestMemory User \
    Activity Arch ClockDay ClockMin CondorLoadAvg ConsoleIdle Cpus CurrentTime Disk EnteredCurrentActivity \
    EnteredCurrentState GPUs KeyboardIdle LoadAvg Machine Memory Name OpSys SlotID SlotTypeID State TotalCpus TotalLoadAvg \
    TotalMemory";

impl Config {
    /// Returns an error for each attribute that a policy reads, and that HTCondor publishes and Kuntur does not.
    pub fn find_missing_attributes(&self) -> Vec<Error> {
        self.check_policies(|_, policy| {
            let references = Mentions::of(policy);
            references
                .all()
                .filter(|name| !self.is_listed_attribute(name))
                .filter_map(describe_missing_attribute)
                .collect()
        })
    }

    /// Returns an error for each `RANK` that is a sum in which one job attribute, if undefined, discards the other terms.
    pub fn find_undefined_rank_terms(&self) -> Vec<Error> {
        self.check_policies(|knob, rank| {
            let is_rank = matches!(knob.name, "RANK" | "SLOT_TYPE_<n>_RANK");
            is_rank.then(|| self.describe_undefined_term(rank)).flatten().into_iter().collect()
        })
    }

    /// Runs `check` on each expression knob that is set, and locates the messages that it returns.
    pub(crate) fn check_policies(&self, check: impl Fn(&knobs::Knob, &Expr) -> Vec<String>) -> Vec<Error> {
        let mut errors = Vec::new();
        for full_name in self.get_names() {
            let (daemon, name) = split_daemon_prefix(&full_name);
            let config = daemon.map_or_else(|| self.clone(), |daemon| self.for_daemon(daemon));
            if let Some(knob) = knobs::find_knob(name)
                && matches!(knob.value_type, ValueType::Expression | ValueType::StringExpression)
                && config.is_set(name)
                && let Ok(Some(policy)) = config.get_expr(name)
            {
                errors.extend(check(knob, &policy).into_iter().map(|message| config.error(name, message)));
            }
        }
        errors
    }

    /// Returns whether the configuration makes slots publish the attribute `name`.
    fn is_listed_attribute(&self, name: &Name) -> bool {
        let config = self.for_daemon("STARTD");
        ["STARTD_ATTRS", "STARTD_JOB_ATTRS"]
            .iter()
            .flat_map(|knob| config.get_list(knob))
            .any(|listed| name == &*listed)
    }

    fn describe_undefined_term(&self, rank: &Expr) -> Option<String> {
        let is_optional = |name: &&Name| {
            !DEFINED_ATTRIBUTES.split_whitespace().any(|defined| *name == defined) && !self.is_listed_attribute(name)
        };
        let terms = rank.flat_operands(BinaryOp::Add);
        // A term that is constant, or that needs the same attribute, loses nothing.
        let has_independent_term = |name: &&Name| {
            terms.iter().any(|term| Mentions::of(term).count() > 0 && !list_required_attributes(term).contains(name))
        };
        let name = terms
            .iter()
            .flat_map(|term| list_required_attributes(term))
            .filter(is_optional)
            .find(has_independent_term)?;
        Some(format!(
            "for a job without {name}, one term is undefined, so the whole sum counts as 0; \
             compare with =?=, or write the term as ((term) ?: 0)"
        ))
    }
}

/// Returns the attributes, other than those of `MY`, without which `expr` is certainly undefined.
fn list_required_attributes(expr: &Expr) -> Vec<&Name> {
    match expr.node() {
        Some(Node::Attribute(name) | Node::Scoped(Side::Target, name)) => vec![name],
        Some(Node::Binary(BinaryOp::Is | BinaryOp::Isnt | BinaryOp::And | BinaryOp::Or, ..)) => Vec::new(),
        Some(Node::Conditional(condition, ..)) => list_required_attributes(condition),
        Some(Node::Call(function, arguments)) if function.name().eq_ignore_ascii_case("ifThenElse") => {
            arguments.first().map_or_default(list_required_attributes)
        }
        Some(node @ (Node::Binary(..) | Node::Unary(..) | Node::Parens(_))) => {
            node.children().flat_map(list_required_attributes).collect()
        }
        _ => Vec::new(),
    }
}
