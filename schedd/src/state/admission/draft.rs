//! A job ad that is being transformed, with the attributes that have been read and written.

use std::cell::{Cell, RefCell};

use kuntur_classad::{Ad, Context, Expr, Mentions, Name, Reads, Value};
use kuntur_config::macros::ExpansionBudget;
use kuntur_model::{attr, inline_environment};

use super::formulas::{FOLDED_ATTRIBUTES, fold_formula};

/// The written attributes with their new values, or `None` if deleted.
pub(super) type Rewrite = Vec<(Name, Option<Expr>)>;

pub(super) struct JobDraft<'a> {
    pub budget: &'a ExpansionBudget,
    job: Ad,
    written_names: Vec<Name>,
    read_names: RefCell<Reads>,
    /// Whether the result depends on which attributes exist.
    has_listed_names: bool,
    /// The time is the job's `QDate` and the random seed derives from its id, so that transforming an edit gives the
    /// same values.
    time: i64,
    seed: Cell<u64>,
}

impl<'a> JobDraft<'a> {
    pub fn from_job(job: &Ad, budget: &'a ExpansionBudget) -> JobDraft<'a> {
        let [time, cluster, proc] =
            [&attr::Q_DATE, &attr::CLUSTER_ID, &attr::PROC_ID].map(|name| job.int(&**name).unwrap_or(0));
        let seed = Cell::new((cluster << 32 | proc) as u64);
        JobDraft {
            budget,
            job: inline_environment(job).into_owned(),
            written_names: Vec::new(),
            read_names: RefCell::default(),
            has_listed_names: false,
            time,
            seed,
        }
    }

    /// Returns attribute `name`. `undefined` counts as absent, because that is how a job masks an attribute of its
    /// cluster.
    pub fn get(&self, name: &Name) -> Option<&Expr> {
        self.read_names.borrow_mut().extend([name]);
        self.job.get(name).filter(|expr| **expr != Expr::default())
    }

    pub fn list_names(&mut self) -> Vec<Name> {
        self.has_listed_names = true;
        self.job.iter().map(|(name, _)| name.clone()).collect()
    }

    pub fn evaluate(&self, expr: &Expr) -> Result<Value, String> {
        self.evaluate_in_context(Context::new(&self.job), expr)
    }

    /// Evaluates `expr` with the job as both `MY` and `TARGET`.
    pub fn evaluate_with_job_as_target(&self, expr: &Expr) -> Result<Value, String> {
        self.evaluate_in_context(Context::new(&self.job).target(&self.job), expr)
    }

    fn evaluate_in_context(&self, context: Context, expr: &Expr) -> Result<Value, String> {
        let mut reads = Reads::default();
        reads.add(&Mentions::of(expr));
        match Option::<Vec<Name>>::from(reads.through(&self.job)) {
            Some(names) => self.read_names.borrow_mut().extend(names),
            None => drop(self.read_names.replace(Reads::everything())),
        }
        super::evaluate_within_budget(context.at(self.time).seeded(self.next_seed()), expr, self.budget)
    }

    fn next_seed(&self) -> u64 {
        self.seed.replace(self.seed.get().rotate_left(17).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    pub fn set_or_remove(&mut self, name: &Name, value: Option<Expr>) {
        match value {
            Some(value) => self.job.set(name, value),
            None => drop(self.job.remove(name)),
        }
        if !self.written_names.contains(name) {
            self.written_names.push(name.clone());
        }
    }

    /// Replaces the formulas that transforms have set for the account or the concurrency limits by their values.
    pub fn fold_written_formulas(&mut self) -> Result<(), String> {
        for name in FOLDED_ATTRIBUTES.iter().filter(|name| self.written_names.contains(name)) {
            if let Some(expr) = self.job.get(name)
                && let Some(value) = fold_formula(name, expr, |expr| self.evaluate(expr))?
            {
                self.job.set(name, value);
            }
        }
        Ok(())
    }

    /// Returns true if `other` would get the same rewrite as `original`.
    pub fn applies_equally_to(&self, original: &Ad, other: &Ad) -> bool {
        let reads = self.read_names.borrow();
        let is_relevant =
            |name| reads.contains(name) || self.has_listed_names && original.contains(name) != other.contains(name);
        // The draft has inlined `InheritedEnvironment`, so a read of `Environment` depends on it.
        let is_inlined = |name: &Name| *name == *attr::INHERITED_ENVIRONMENT && reads.contains(&attr::ENVIRONMENT);
        !original.differences(other).any(|name| is_relevant(name) || is_inlined(name))
    }

    pub fn into_rewrite(self) -> Rewrite {
        self.written_names.iter().map(|name| (name.clone(), self.job.get(name).cloned())).collect()
    }

    pub fn into_job(self) -> Ad {
        self.job
    }
}
