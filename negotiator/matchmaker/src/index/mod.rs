//! Indexes slots so that a cycle rarely evaluates an individual pair of job and slot.
//!
//! A [`MemoizedExpr`] is an expression together with the job attributes that it reads. All jobs with equal values of
//! those share it, and it is evaluated in batches, once per equivalence class of slots. A [`RequirementsFilter`] splits both
//! `Requirements` into memoized expressions and prunes slots with bitmaps. A [`RankIndexCache`] keeps slots in rank
//! order.
//!
//! Every value comes from the ClassAd evaluator; the structures here only avoid evaluations. Each is built adaptively
//! (see [`adaptive`]) and is bypassed for slots that changed after it was built.

mod adaptive;
mod attribute_columns;
mod available_rows;
mod boolean_expr;
mod catalog;
mod change_log;
mod clock_watch;
mod column;
mod compiler;
mod equivalence_classes;
mod filter;
mod memoized_expr;
mod predicate;
mod range_index;
mod rank_cursor;
mod rank_index;
mod rank_key;
mod rare_clause_failures;
mod resource_bounds;
mod slot_clauses;
mod sorted_rows;

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::sync::Arc;

pub use adaptive::should_reapply_prefilter;
pub use boolean_expr::BooleanExpr;
pub use change_log::{ChangeLog, Version};
pub use filter::RequirementsFilter;
use kuntur_classad::{Ad, Context, Expr, Meter, Name, Node, Reads, Side, Value};
pub use memoized_expr::MemoizedExpr;
pub use predicate::{ClauseScope, Predicate};
pub use rank_cursor::RankCursor;
pub use rank_index::{RankComparator, RankIndexCache};
pub use rank_key::{RankExprs, RankKey};
pub use resource_bounds::ClauseSignature;
pub use sorted_rows::to_ordinal;

use self::adaptive::AdaptiveIndex;
use self::catalog::{AttributeCatalog, ExprDependencies};
use self::clock_watch::ClockWatch;
use self::equivalence_classes::EquivalenceClasses;
use self::rare_clause_failures::RareClauseFailures;
use self::slot_clauses::SlotClauseIndex;
use crate::cache::Cache;

/// A slot's position in the index.
pub type Row = usize;
pub type RowSet = fixedbitset::FixedBitSet;

/// The inputs for evaluating one job's expressions in one cycle.
#[derive(Clone, Copy)]
pub struct EvalContext<'a> {
    pub job_ad: &'a Ad,
    pub now: i64,
    /// The seed of `random()`, derived from the cycle's seed and the job's id.
    pub seed: u64,
    /// The step budget of all evaluations for this job. Once it is exhausted, results are invalid and must not be
    /// cached.
    pub meter: &'a Meter,
}

impl<'a> EvalContext<'a> {
    /// Returns a ClassAd context in which MY is the job if `side` is `JOB`, and `slot` otherwise.
    pub fn to_classad_context(self, slot: &'a Ad, slot_seed: u64, side: Side) -> Context<'a> {
        let (my, target) = if side == JOB { (self.job_ad, slot) } else { (slot, self.job_ad) };
        Context::new(my).target(target).at(self.now).seeded(self.seed ^ slot_seed).metered(self.meter)
    }

    /// Returns `result` if it may be cached for other jobs, or `None` if the step budget is exhausted.
    fn discard_if_over_budget<T>(self, result: T) -> Option<T> {
        (!self.meter.is_spent()).then_some(result)
    }
}

/// The ad that an expression belongs to, from the job's point of view.
pub const JOB: Side = Side::My;
pub const SLOT: Side = Side::Target;

/// Returns the expression `MY.name`.
pub fn build_my_attribute(name: &Name) -> Expr {
    Expr::new(Node::Scoped(Side::My, name.clone()))
}

/// Returns the members of `rows` in the form that a batch takes.
fn list_rows(rows: &RowSet) -> Vec<u32> {
    let mut list = Vec::with_capacity(rows.count_ones(..));
    for (word, first_row) in rows.as_slice().iter().zip((0..).step_by(usize::BITS as usize)) {
        let mut remaining = *word;
        while remaining != 0 {
            list.push(first_row + remaining.trailing_zeros());
            remaining &= remaining - 1;
        }
    }
    list
}

/// Returns the contribution of a job's or a slot's `identity` to the seed of `random()`.
pub fn compute_seed(identity: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    identity.hash(&mut hasher);
    hasher.finish()
}

/// A subset of a job's non-literal attributes.
type JobExprs = Vec<(Name, Expr)>;
const MAX_CACHED_JOB_EXPRS: usize = 8;
/// The steps charged for compiling a clause, in addition to those for reading it.
const STEPS_PER_DEPENDENCY_LOOKUP: usize = 10;

#[derive(Default)]
pub struct SlotIndex {
    slots: Vec<Option<(Arc<Ad>, u64)>>,
    /// Logs every change. `ad_changes` omits those that affect only free resources.
    all_changes: ChangeLog,
    ad_changes: ChangeLog,
    catalog: AttributeCatalog,
    slot_clauses: SlotClauseIndex,
    clock_watch: ClockWatch,
    /// Replaces the slot ad for expressions that read no attribute that any slot defines.
    empty_ad: Ad,
    /// Incremented whenever all compiled expressions become invalid.
    epoch: u64,
    /// The catalog version for which the caches are valid.
    compiled_catalog_version: u64,
    dependency_cache: RefCell<Cache<(Side, Expr, JobExprs), ExprDependencies>>,
    memoized_exprs: RefCell<Cache<memoized_expr::MemoKey, MemoizedExpr>>,
    rare_clause_failures: RefCell<Cache<memoized_expr::MemoKey, RareClauseFailures>>,
    classes: RefCell<Cache<Vec<Name>, AdaptiveIndex<Option<EquivalenceClasses>>>>,
}

impl SlotIndex {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn put_slot(&mut self, row: Row, ad: Arc<Ad>, seed: u64) {
        self.slot_clauses.put_slot(row, &ad, &mut self.catalog);
        self.replace_slot(row, Some((ad, seed)));
    }

    pub fn remove_slot(&mut self, row: Row) {
        self.replace_slot(row, None);
    }

    fn replace_slot(&mut self, row: Row, slot: Option<(Arc<Ad>, u64)>) {
        self.slots.resize(self.len().max(row + 1), None);
        self.catalog.columns.update_row(row, slot.as_ref().map(|(ad, _)| &**ad));
        self.slots[row] = slot;
        self.mark_ad_changed(row);
    }

    fn mark_ad_changed(&mut self, row: Row) {
        self.all_changes.mark_changed(row);
        self.ad_changes.mark_changed(row);
    }

    /// Sets the free resources of `row`. Expressions that read no resource keep their cached values.
    pub fn set_free_resources<'a>(&mut self, row: Row, free_resources: impl Iterator<Item = (&'a Name, Expr)>) {
        let Some((ad, _)) = &mut self.slots[row] else { return };
        let free_resources =
            free_resources.inspect(|(name, expr)| self.catalog.columns.update_attribute(row, name, expr));
        match Arc::get_mut(ad) {
            Some(overlay) => overlay.extend(free_resources),
            None => *ad = Arc::new(free_resources.collect::<Ad>().with_base(ad.clone())),
        }
        self.all_changes.mark_changed(row);
    }

    /// Declares `resource` as an attribute that `set_free_resources` will set.
    pub fn register_resource(&mut self, resource: &Name) {
        self.catalog.register_resource(resource);
    }

    /// Brings the caches up to date with the slots. Call it after changing slots and before compiling.
    pub fn prepare(&mut self) {
        if self.catalog.needs_compaction(self.len()) || self.slot_clauses.needs_compaction(self.len()) {
            self.rebuild_catalog();
        }
        let has_new_shared_clauses = self.slot_clauses.select_shared_clauses(self.ad_changes.latest_version());
        if self.compiled_catalog_version != self.catalog.version() {
            self.compiled_catalog_version = self.catalog.version();
            self.discard_compiled_exprs();
        }
        self.epoch += u64::from(has_new_shared_clauses);
        self.memoized_exprs.get_mut().evict_unused(MemoizedExpr::reads_clock);
        self.rare_clause_failures.get_mut().evict_unused(|failures| failures.dependencies.reads_clock);
        self.dependency_cache.get_mut().evict_unused(|_| false);
        self.classes.get_mut().evict_unused(|_| false);
    }

    fn discard_compiled_exprs(&mut self) {
        self.dependency_cache.take();
        self.memoized_exprs.take();
        self.rare_clause_failures.take();
        self.classes.take();
        self.clock_watch.clear();
        self.epoch += 1;
    }

    /// Rebuilds the catalog and the clause index, dropping the entries of slots that no longer exist.
    fn rebuild_catalog(&mut self) {
        self.catalog.clear();
        self.slot_clauses = SlotClauseIndex::default();
        for (row, slot) in self.slots.iter().enumerate() {
            if let Some((ad, _)) = slot {
                self.slot_clauses.put_slot(row, ad, &mut self.catalog);
            }
        }
        self.catalog.reset_baseline();
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Adds to `reads` the job attributes that any slot's expressions can read.
    pub fn add_job_reads(&self, reads: &mut Reads) {
        self.catalog.add_job_reads(reads);
    }

    /// Returns a version that changes whenever the result of `add_job_reads` may change.
    pub fn catalog_version(&self) -> u64 {
        self.catalog.version()
    }

    pub fn get_ad(&self, row: Row) -> Option<&Arc<Ad>> {
        self.slots.get(row)?.as_ref().map(|(ad, _)| ad)
    }

    pub fn get_seed(&self, row: Row) -> u64 {
        self.slots[row].as_ref().map_or(0, |(_, seed)| *seed)
    }

    pub fn evaluate(&self, side: Side, expr: &Expr, context: EvalContext, row: Row) -> Value {
        self.slots[row]
            .as_ref()
            .map_or(Value::Undefined, |(slot, seed)| context.to_classad_context(slot, *seed, side).evaluate(expr))
    }

    /// Returns what `expr` can read. The cache key includes the job's non-literal attributes that `expr` reaches.
    fn get_dependencies(&self, side: Side, expr: &Expr, context: EvalContext) -> Rc<ExprDependencies> {
        let mut job_exprs = Vec::new();
        while !context.meter.is_spent() {
            let compute =
                || self.catalog.find_dependencies(side, expr, &job_exprs.iter().cloned().collect(), context.meter);
            let dependencies =
                self.dependency_cache.borrow_mut().get_or_insert_with((side, expr.clone(), job_exprs.clone()), compute);
            context.meter.spend(STEPS_PER_DEPENDENCY_LOOKUP + dependencies.job_names.len());
            let get_job_expr = |name: &Name| {
                context.job_ad.get(name).filter(|expr| expr.node().is_some()).map(|expr| (name.clone(), expr.clone()))
            };
            let reached_exprs: Vec<_> = dependencies.job_names.iter().filter_map(get_job_expr).collect();
            if reached_exprs.len() <= job_exprs.len() {
                return dependencies;
            }
            // A long chain of references is resolved in one pass, and not cached.
            if job_exprs.len() > MAX_CACHED_JOB_EXPRS {
                return Rc::new(self.catalog.find_dependencies(side, expr, context.job_ad, context.meter));
            }
            job_exprs = reached_exprs;
        }
        Rc::new(ExprDependencies::unknown(side, expr))
    }

    /// Returns whether the job's attribute `name` has the same value for every slot and at every time.
    pub fn is_constant_job_attribute(&self, name: &Name, context: EvalContext) -> bool {
        let Some(expr) = context.job_ad.get(name).filter(|expr| expr.node().is_some()) else { return true };
        let dependencies = self.get_dependencies(JOB, expr, context);
        dependencies.is_constant() && !dependencies.reads_clock
    }

    pub fn get_memoized_expr(&self, side: Side, expr: &Expr, context: EvalContext) -> Rc<MemoizedExpr> {
        self.memoize(self.get_dependencies(side, expr, context), context)
    }

    fn memoize(&self, dependencies: Rc<ExprDependencies>, context: EvalContext) -> Rc<MemoizedExpr> {
        if dependencies.opaque {
            return Rc::new(MemoizedExpr::new(dependencies, None));
        }
        let key = memoized_expr::MemoKey::new(&dependencies, context);
        self.memoized_exprs.borrow_mut().get_or_insert_with(key, || self.create_memoized_expr(dependencies))
    }

    fn create_memoized_expr(&self, dependencies: Rc<ExprDependencies>) -> MemoizedExpr {
        let get_classes =
            || self.classes.borrow_mut().get_or_insert_with(dependencies.slot_names.clone(), AdaptiveIndex::default);
        let classes = dependencies.is_worth_caching.then(get_classes);
        MemoizedExpr::new(dependencies, classes)
    }

    /// Returns the log of the changes that can affect an expression's value.
    fn get_change_log(&self, reads_resources: bool) -> &ChangeLog {
        if reads_resources { &self.all_changes } else { &self.ad_changes }
    }
}
