//! Checks at submit time whether any slot meets the jobs' requirements, and names the unmet clauses if none does.

use kuntur_classad::{Ad, BinaryOp, Context, Expr, Mentions, Name, Node, Reads, Side};
use kuntur_model::{Affinities, JobId, attr, to_empty_slot_ad};

use crate::{Cluster, Options, Submission};

/// Bounds the cost, since each group is evaluated against every slot.
const MAX_JOB_GROUPS: usize = 32;
const EMPTY_SLOT_ATTRIBUTES: [&str; 4] = ["PartitionableSlot", "MachineResources", "MachineGPUs", "BeingProbed"];

/// Receives the pool's slots one by one, and keeps the job groups that no slot has matched.
pub struct MatchPrecheck {
    unmatched: Vec<JobGroup>,
    /// The topology keys of affinity rules that no slot so far has, each with the first job that names it.
    missing_topology_keys: Vec<(Name, JobId)>,
    has_slots: bool,
    now: i64,
}

/// Jobs that are equal in every attribute that their requirements reference.
struct JobGroup {
    first_job: JobId,
    job_count: usize,
    ad: Ad,
    clauses: Vec<Clause>,
}

struct Clause {
    expr: Expr,
    is_met: bool,
    /// For `TARGET.X >= amount`, the reference `TARGET.X` and the amount.
    request: Option<(Expr, f64)>,
    /// The greatest `X` so far.
    max_provided: Option<f64>,
}

impl Clause {
    fn new(expr: &Expr, job: &Ad) -> Self {
        let is_slot_attribute = |operand: &Expr| matches!(operand.node(), Some(Node::Scoped(Side::Target, _)));
        let request = expr
            .as_comparison(|operand| (!is_slot_attribute(operand)).then(|| Context::new(job).evaluate(operand)))
            .filter(|comparison| comparison.op == BinaryOp::GreaterOrEqual && is_slot_attribute(comparison.variable))
            .and_then(|comparison| Some((comparison.variable.clone(), comparison.value.as_number()?)));
        Self { expr: expr.clone(), is_met: false, request, max_provided: None }
    }
}

impl MatchPrecheck {
    pub fn new(submission: &Submission, options: &Options<'_>) -> Self {
        let unmatched: Vec<_> =
            submission.clusters.iter().flat_map(|cluster| group_jobs(cluster, options)).take(MAX_JOB_GROUPS).collect();
        let mut missing_topology_keys: Vec<(Name, JobId)> = Vec::new();
        for group in &unmatched {
            for rule in
                Affinities::from_ad(&group.ad).unwrap_or_default().iter().flat_map(|affinities| &affinities.rules)
            {
                if missing_topology_keys.iter().all(|(name, _)| *name != rule.topology_key) {
                    missing_topology_keys.push((rule.topology_key.clone(), group.first_job));
                }
            }
        }
        Self { unmatched, missing_topology_keys, has_slots: false, now: options.now }
    }

    /// Returns the slot attributes that [`add_slot`](Self::add_slot) needs.
    pub fn get_projection(&self) -> Reads {
        let mut projection: Reads = EMPTY_SLOT_ATTRIBUTES.into_iter().collect();
        projection.extend(self.missing_topology_keys.iter().map(|(name, _)| name.clone()));
        for (_, expr) in self.unmatched.iter().flat_map(|group| group.ad.iter()) {
            let references = Mentions::of(expr);
            let totals =
                references.all().map(|name| Expr::new(Node::Attribute(get_total_attribute(name.as_str()).into())));
            projection.add(&Mentions::of(&Expr::new(Node::List(totals.collect()))));
            projection.add(&references);
        }
        projection
    }

    pub fn add_slot(&mut self, slot: Ad) {
        let slot = to_empty_slot_ad(slot);
        self.has_slots = true;
        self.missing_topology_keys.retain(|(name, _)| !slot.contains(name));
        self.unmatched.retain_mut(|JobGroup { ad, clauses, .. }| {
            let context = Context::new(ad).target(&slot).at(self.now);
            for clause in clauses.iter_mut().filter(|clause| !clause.is_met) {
                clause.is_met = context.evaluate(&clause.expr).holds();
                let provided = clause.request.as_ref().and_then(|(provided, _)| context.evaluate(provided).as_number());
                clause.max_provided = clause.max_provided.into_iter().chain(provided).reduce(f64::max);
            }
            !context.attribute(&*attr::REQUIREMENTS).holds()
        });
    }

    /// Returns whether every job has matched a slot, so that no more slots are needed.
    pub fn is_satisfied(&self) -> bool {
        self.unmatched.is_empty() && self.missing_topology_keys.is_empty()
    }

    /// Returns one warning for each cause. A pool without machines gives none, as it may start them on demand.
    pub fn format_warnings(&self) -> Vec<String> {
        let mut causes: Vec<(String, JobId, usize)> = Vec::new();
        for group in self.unmatched.iter().filter(|_| self.has_slots) {
            let cause = group.describe_cause();
            match causes.iter_mut().find(|(known, ..)| *known == cause) {
                Some((.., job_count)) => *job_count += group.job_count,
                None => causes.push((cause, group.first_job, group.job_count)),
            }
        }
        let format_others =
            |job_count| if job_count > 1 { format!(" or {} more like it", job_count - 1) } else { String::new() };
        let warning = |(cause, first_job, job_count)| {
            format!("no machine currently in the pool can run job {first_job}{}: {cause}", format_others(job_count))
        };
        let missing_topology_keys = self.missing_topology_keys.iter().filter(|_| self.has_slots).map(|(name, job)| {
            format!("no machine currently in the pool has the attribute {name}, which job {job} names in its affinity, anti_affinity or spread")
        });
        causes.into_iter().map(warning).chain(missing_topology_keys).collect()
    }
}

impl JobGroup {
    fn new(first_job: JobId, mut ad: Ad) -> Self {
        ad.extend(attr::JOB_COUNTERS.into_iter().chain(attr::JOB_TIMES).map(|name| (name, 0)));
        let exprs = ad.get(&*attr::REQUIREMENTS).map_or_default(|expr| expr.flat_operands(BinaryOp::And));
        let clauses = exprs.into_iter().map(|expr| Clause::new(expr, &ad)).collect();
        Self { first_job, job_count: 1, ad, clauses }
    }

    fn describe_cause(&self) -> String {
        let describe = |clause: &Clause| {
            let requested = clause.request.as_ref().map(|(_, requested)| requested);
            let amounts = requested.zip(clause.max_provided).map(|(requested, max_provided)| {
                format!(" (the job requests {requested}, and the largest slot has {max_provided})")
            });
            format!("none meets {}{}", clause.expr, amounts.unwrap_or_default())
        };
        let unmet: Vec<_> = self.clauses.iter().filter(|clause| !clause.is_met).map(describe).collect();
        if unmet.is_empty() {
            "each clause of its requirements is met by some machine, but no machine meets them all".into()
        } else {
            unmet.join("; ")
        }
    }
}

fn group_jobs(cluster: &Cluster, options: &Options<'_>) -> Vec<JobGroup> {
    let referenced = [attr::REQUIREMENTS.clone()].into_iter().collect::<Reads>().through(&cluster.ad);
    let cluster_ad = cluster.build_cluster_ad(options);
    let mut groups = Vec::<(&Ad, JobGroup)>::new();
    let get_significant_attributes =
        |job_ad| Ad::own(job_ad).filter(|(name, _)| referenced.contains(name) || name.as_str().starts_with("Requ"));
    for (proc, job_ad) in (0..).zip(&cluster.jobs) {
        if let Some((_, group)) = groups
            .iter_mut()
            .find(|(known, _)| get_significant_attributes(*known).eq(get_significant_attributes(job_ad)))
        {
            group.job_count += 1;
        } else if groups.len() < MAX_JOB_GROUPS {
            let ad = job_ad.clone().with_base(cluster_ad.clone()).with(&*attr::PROC_ID, proc);
            groups.push((job_ad, JobGroup::new(JobId { cluster: cluster.id, proc }, ad)));
        } else {
            break;
        }
    }
    groups.into_iter().map(|(_, group)| group).filter(|group| !kuntur_model::runs_on_schedd_host(&group.ad)).collect()
}

fn get_total_attribute(resource: &str) -> String {
    format!("TotalSlot{resource}")
}
