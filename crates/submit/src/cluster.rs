//! Runs the rules for each job, and stores only the attributes that differ from the cluster ad.
//!
//! A rule that reads no per-job value for a queue statement's first job gives the same result for all its jobs, so it
//! runs once.

use std::collections::BTreeSet;

use kuntur_classad::limits::BYTES_PER_STEP;
use kuntur_classad::{Ad, Name};
use kuntur_config::macros::Definition;
use kuntur_config::{Config, Error, Origin, Warning};

use crate::Cluster;
use crate::collisions::OutputCollisions;
use crate::commands::{CommandKind, UnimplementedCommand, classify_name, find_unimplemented_command};
use crate::job::{Attributes, JobBuilder, RuleCache};
use crate::queue::{QueueStatement, split_field};
use crate::rules::{self, Rule};
use crate::variables::{Variables, overwrite_string};

/// The limit on custom attributes, custom resources and unsupported commands together.
const MAX_CUSTOM_NAMES: usize = 4000;
/// The limit on the estimated size of all cluster ads and job ads.
const MAX_BYTES: usize = 1 << 30;
/// What each job adds to the expansion budget, and what each `Step` of a queue statement is charged.
const BUDGET_PER_JOB: usize = 1000;
const COST_PER_STEP: usize = 4;

pub struct ClusterBuilder {
    finished_clusters: Vec<Cluster>,
    cluster: Cluster,
    pub max_jobs: usize,
    job_count: usize,
    total_bytes: usize,
    steps: Vec<Step>,
    /// The lower-case names that have added a step or a resource.
    registered_names: BTreeSet<String>,
    resources: Vec<String>,
    /// The attributes that `+Name` sets. They override those that rules set.
    custom_attributes: Ad,
    cache: RuleCache,
    collisions: OutputCollisions,
}

#[derive(Clone)]
enum Step {
    Rule(Rule),
    Attribute { command: String, name: Name },
    Reserved { command: String },
    Unimplemented { command: String, entry: UnimplementedCommand },
}

/// How to build a queue statement's later jobs, derived from its first job.
#[derive(Default)]
struct QueuePlan {
    /// The indexes of the steps to run for every job.
    varying_steps: Vec<usize>,
    /// The attributes that the other steps set, where they differ from the cluster ad.
    constant_attributes: Attributes,
    /// The cluster ad's attributes that those steps do not set.
    unset_names: Vec<Name>,
}

impl ClusterBuilder {
    pub fn new(id: u32, config: &Config) -> Result<Self, Error> {
        let max_jobs = config.get_required::<i64>("MAX_JOBS_PER_SUBMISSION")? as usize;
        let steps = rules::ALL.iter().copied().map(Step::Rule).collect();

        Ok(Self {
            finished_clusters: Vec::new(),
            cluster: Cluster::new(id),
            max_jobs,
            job_count: 0,
            total_bytes: 0,
            steps,
            registered_names: BTreeSet::new(),
            resources: Vec::new(),
            custom_attributes: Ad::new(),
            cache: RuleCache::default(),
            collisions: OutputCollisions::new(),
        })
    }

    /// Adds the step or custom resource that the newly defined name `command` needs, if any.
    pub fn register_command(&mut self, command: &str) {
        let kind = classify_name(command);
        if matches!(kind, CommandKind::Plain) || !self.registered_names.insert(command.to_ascii_lowercase()) {
            return;
        }
        match kind {
            CommandKind::Plain => {}
            CommandKind::Resource(name) => self.resources.push(name.to_owned()),
            CommandKind::Attribute(name) => {
                self.custom_attributes.set(name, true);
                self.steps.push(Step::Attribute { command: command.to_owned(), name: name.into() });
                if let Some(entry) = find_unimplemented_command(&format!("+{name}")) {
                    self.insert_check(Step::Unimplemented { command: command.to_owned(), entry });
                }
            }
            CommandKind::Reserved => self.insert_check(Step::Reserved { command: command.to_owned() }),
            CommandKind::Unimplemented(entry) => {
                self.insert_check(Step::Unimplemented { command: command.to_owned(), entry })
            }
        }
    }

    /// Checks run before the rules, since a rule's error may only be a consequence of an unsupported feature.
    fn insert_check(&mut self, check: Step) {
        let index = self.steps.partition_point(|step| !matches!(step, Step::Rule(_) | Step::Attribute { .. }));
        self.steps.insert(index, check);
    }

    /// Builds the jobs of one queue statement.
    pub fn add_queue_statement(
        &mut self,
        queue: &QueueStatement,
        origin: &Origin,
        variables: &mut Variables<'_>,
    ) -> Result<(), Error> {
        for name in &queue.variables {
            self.register_command(name);
        }
        self.check_size(queue).map_err(|message| origin.error(message))?;
        variables.budget.charge_steps(COST_PER_STEP * self.steps.len()).map_err(|message| origin.error(message))?;
        let create_field =
            |name: &String| Definition { name: name.clone(), text: String::new(), origin: origin.clone() };
        variables.item_fields = queue.variables.iter().map(create_field).collect();
        let mut plan = None;
        let mut varying_attributes = Attributes::new();
        for (row, text) in &queue.rows {
            fill_fields(&mut variables.item_fields, text);
            for step in 0..queue.count {
                variables.enter_job(self.cluster.jobs.len(), step, *row).map_err(|message| origin.error(message))?;
                let plan = match &mut plan {
                    None => plan.insert(self.build_first_job(variables, origin, &mut varying_attributes)?),
                    Some(plan) => {
                        for index in &plan.varying_steps {
                            self.run_step(*index, false, variables, origin, &mut varying_attributes)?;
                        }
                        plan
                    }
                };
                self.add_job(plan, &mut varying_attributes, &variables.defaults.attributes)
                    .map_err(|message| origin.error(message))?;
                variables.budget.add_steps(BUDGET_PER_JOB);
                self.collisions.record_last_job(&self.cluster, variables);
            }
        }
        variables.leave_queue();
        Ok(())
    }

    pub fn has_jobs(&self) -> bool {
        !self.cluster.jobs.is_empty()
    }

    pub fn start_cluster(&mut self, id: u32) {
        self.finished_clusters.push(std::mem::replace(&mut self.cluster, Cluster::new(id)));
    }

    pub fn finish(mut self) -> (Vec<Cluster>, Vec<Warning>) {
        self.finished_clusters.extend(self.has_jobs().then_some(self.cluster));
        (self.finished_clusters, self.cache.warnings.into_values().chain(self.collisions.warnings).collect())
    }

    fn check_size(&self, queue: &QueueStatement) -> Result<(), String> {
        if queue.count.saturating_mul(queue.rows.len()).saturating_add(self.job_count) > self.max_jobs {
            return Err(format!("the submission has more than {} jobs (MAX_JOBS_PER_SUBMISSION)", self.max_jobs));
        } else if self.registered_names.len() > MAX_CUSTOM_NAMES {
            return Err(format!("a job may have at most {MAX_CUSTOM_NAMES} custom attributes and resources"));
        }
        Ok(())
    }

    /// Runs every step, and leaves in `varying_attributes` the attributes of the steps that must run for every job.
    fn build_first_job(
        &mut self,
        variables: &Variables<'_>,
        origin: &Origin,
        varying_attributes: &mut Attributes,
    ) -> Result<QueuePlan, Error> {
        let mut plan = QueuePlan::default();
        let mut constant = Ad::new();
        for index in 0..self.steps.len() {
            let start = varying_attributes.len();
            variables.has_read_per_job_value.set(false);
            self.run_step(index, true, variables, origin, varying_attributes)?;
            if variables.has_read_per_job_value.get() {
                plan.varying_steps.push(index);
            } else {
                constant.extend(varying_attributes.drain(start..));
            }
        }
        for (name, value) in variables.defaults.attributes.own() {
            if !constant.contains(name) && varying_attributes.iter().all(|(set_name, _)| set_name != name) {
                constant.set(name, value.clone());
            }
        }
        if self.cluster.jobs.is_empty() {
            self.cluster.ad = constant.clone();
            self.cluster.ad.extend(varying_attributes.iter().cloned());
            self.total_bytes += estimate_bytes(&self.cluster.ad);
        }
        for (name, value) in constant.iter().filter(|(name, value)| self.cluster.ad.get(*name) != Some(value)) {
            plan.constant_attributes.push((name.clone(), value.clone()));
        }
        plan.unset_names =
            self.cluster.ad.iter().map(|(name, _)| name.clone()).filter(|name| !constant.contains(name)).collect();
        Ok(plan)
    }

    fn run_step(
        &mut self,
        index: usize,
        is_first: bool,
        variables: &Variables<'_>,
        origin: &Origin,
        attributes: &mut Attributes,
    ) -> Result<(), Error> {
        let start = attributes.len();
        let mut job = JobBuilder {
            variables,
            options: variables.options,
            origin,
            is_first,
            resources: &self.resources,
            cache: &mut self.cache,
            attributes,
        };
        match &self.steps[index] {
            Step::Attribute { command, name } => rules::set_custom_attribute(&mut job, command, name),
            Step::Reserved { command } => match job.get_value_by_name(command)? {
                Some(value) => Err(value.origin.error(format!("{} is set by the schedd", value.name))),
                None => Ok(()),
            },
            Step::Unimplemented { command, entry } => rules::check_unimplemented_command(&mut job, command, entry),
            Step::Rule(rule) => {
                rule(&mut job)?;
                attributes.extract_if(start.., |(name, _)| self.custom_attributes.contains(&*name)).for_each(drop);
                Ok(())
            }
        }
    }

    fn add_job(&mut self, plan: &QueuePlan, varying_attributes: &mut Attributes, defaults: &Ad) -> Result<(), String> {
        // Both lists usually have the same names in the same order, so each search resumes at the previous match.
        let set_count = varying_attributes.len();
        let mut last_index = 0;
        for name in &plan.unset_names {
            if let Some(index) =
                (last_index..set_count).chain(0..last_index).find(|index| varying_attributes[*index].0 == *name)
            {
                last_index = index;
            } else {
                varying_attributes.push((name.clone(), defaults.get(name).cloned().unwrap_or_default()));
            }
        }
        varying_attributes.retain(|(name, value)| self.cluster.ad.get(name) != Some(value));
        // Ads built with `collect` share their table of names.
        let job_ad = plan.constant_attributes.iter().cloned().chain(varying_attributes.drain(..)).collect();
        self.job_count += 1;
        self.total_bytes += estimate_bytes(&job_ad);
        if self.total_bytes > MAX_BYTES {
            let hint = "shorten the values that differ from job to job, or submit fewer at a time";
            return Err(format!("the first {} jobs take more than {} GiB; {hint}", self.job_count, MAX_BYTES >> 30));
        }
        self.cluster.jobs.push(job_ad);
        Ok(())
    }
}

/// Estimates the memory that `ad` uses.
fn estimate_bytes(ad: &Ad) -> usize {
    ad.own().map(|(_, value)| value.size() * BYTES_PER_STEP).sum()
}

/// Splits `row` into `fields`. The last field gets the rest of the row.
fn fill_fields(fields: &mut [Definition], mut row: &str) {
    let Some((last, others)) = fields.split_last_mut() else { return };
    for field in others {
        let (text, rest) = split_field(row);
        overwrite_string(&mut field.text, text);
        row = rest;
    }
    overwrite_string(&mut last.text, row);
}
