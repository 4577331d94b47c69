//! Parses the job selectors and constraints of a command line.

use anyhow::{Context, Result, ensure};
use clap::Args;
use kuntur_classad::{Ad, BinaryOp, Expr};
use kuntur_model::{JobId, JobStatus, attr};
use kuntur_protocol::api::{JobSelection, JobSelector};

#[derive(Args)]
pub struct Constraint {
    /// Only those for which this ClassAd expression is true; if repeated, all must be true
    #[arg(long, value_name = "EXPR")]
    constraint: Vec<String>,
}

impl Constraint {
    pub fn is_given(&self) -> bool {
        !self.constraint.is_empty()
    }

    /// Returns the conjunction of `extra_constraint` and the user's constraints.
    pub fn and(&self, extra_constraint: Option<Expr>) -> Result<Option<Expr>> {
        let user_constraints: Vec<_> =
            self.constraint.iter().map(|text| parse_expression(text)).collect::<Result<_>>()?;
        Ok(Expr::chain(BinaryOp::And, extra_constraint.into_iter().chain(user_constraints)))
    }
}

pub fn build_status_constraint(status: JobStatus) -> Expr {
    Expr::parse(&format!("JobStatus == {}", status as i64)).expect("a comparison with a number")
}

pub fn parse_expression(text: &str) -> Result<Expr> {
    text.parse().with_context(|| format!("cannot parse the expression {text:?}"))
}

/// Parses a cluster (`12` or `12.`), a job (`12.0`) or a user name.
pub fn parse_selector(argument: &str) -> Result<JobSelector> {
    if argument.starts_with(|first: char| first.is_alphabetic() || first == '_') {
        return Ok(JobSelector::Owner(argument.to_owned()));
    }
    let id = argument
        .strip_suffix('.')
        .unwrap_or(argument)
        .parse()
        .map(JobSelector::Cluster)
        .ok()
        .or_else(|| argument.parse().map(JobSelector::Job).ok());
    id.with_context(|| format!("{argument:?} is not a cluster such as 12, a job such as 12.0, or a user's name"))
}

pub fn is_selected(selector: &JobSelector, job: &Ad) -> bool {
    match selector {
        JobSelector::Cluster(cluster) => JobId::from_ad(job).is_some_and(|id| id.cluster == *cluster),
        JobSelector::Job(id) => JobId::from_ad(job) == Some(*id),
        JobSelector::Owner(owner) => job.string(&*attr::OWNER).as_ref() == Some(owner),
    }
}

/// Returns true if `job` matches any of `selectors`, or if there are none.
pub fn matches_selectors(selectors: &[JobSelector], job: &Ad) -> bool {
    selectors.is_empty() || selectors.iter().any(|selector| is_selected(selector, job))
}

/// Returns the jobs for an action, which needs `all` to apply to every job.
pub fn build_selection(selectors: Vec<JobSelector>, constraint: &Constraint, all: bool) -> Result<JobSelection> {
    ensure!(
        all || constraint.is_given() || !selectors.is_empty(),
        "name a cluster, a job or a user, or give -constraint or -all"
    );
    ensure!(!all || selectors.is_empty(), "-all means every job, so it cannot be combined with a cluster, job or user");
    Ok(JobSelection { selectors, constraint: constraint.and(None)? })
}

/// Describes `selection` for a message, as in `job 12.0`.
pub fn describe(selection: &JobSelection) -> String {
    match (selection.selectors.first(), &selection.constraint) {
        _ if selection.selectors.len() > 1 => "the jobs named".to_owned(),
        (Some(JobSelector::Job(id)), _) => format!("job {id}"),
        (Some(JobSelector::Cluster(cluster)), None) => format!("all jobs in cluster {cluster}"),
        (Some(JobSelector::Owner(owner)), None) => format!("all jobs of user {owner:?}"),
        (Some(JobSelector::Cluster(cluster)), Some(constraint)) => {
            format!("all jobs in cluster {cluster} matching constraint {constraint}")
        }
        (Some(JobSelector::Owner(owner)), Some(constraint)) => {
            format!("all jobs of user {owner:?} matching constraint {constraint}")
        }
        (None, Some(constraint)) => format!("all jobs matching constraint {constraint}"),
        (None, None) => "all jobs".to_owned(),
    }
}
