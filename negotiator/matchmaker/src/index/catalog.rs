//! Catalogs the attributes that slots define and reference, and derives what an expression can read of a job and of a
//! slot.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use indexmap::IndexSet;
use kuntur_classad::{Ad, BinaryOp, Expr, Mentions, Meter, Name, Node, Reads, Side};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::attribute_columns::AttributeColumns;
use super::{JOB, SLOT, build_my_attribute};

type Names = IndexSet<Name, FxBuildHasher>;

const STEPS_TO_READ_NODE: usize = 4;

#[derive(Default)]
pub struct AttributeCatalog {
    pub columns: AttributeColumns,
    in_all_slots: Option<FxHashSet<Name>>,
    /// For each attribute that is not a literal in some slot, the union of its references in all slots.
    expr_references: FxHashMap<Name, Mentions>,
    resources: FxHashSet<Name>,
    version: u64,
    baseline_size: usize,
}

/// An expression, and everything that evaluating it can read.
pub struct ExprDependencies {
    pub side: Side,
    pub expr: Expr,
    pub job_names: Vec<Name>,
    /// Sorted, and without the attributes that no slot defines.
    pub slot_names: Vec<Name>,
    /// Whether it may read unnamed attributes or call `random()`, in which case the lists above are incomplete.
    pub opaque: bool,
    pub reads_clock: bool,
    pub reads_host: bool,
    pub reads_resources: bool,
    /// False if evaluating the expression costs no more than looking up the value of an equivalence class.
    pub is_worth_caching: bool,
    /// Set when the expression is first compiled as a clause.
    pub inequality: OnceCell<Option<Inequality>>,
}

/// A comparison of a slot-dependent expression with one that is the same for every slot.
pub struct Inequality {
    pub variable: Rc<ExprDependencies>,
    pub op: BinaryOp,
    pub constant: Expr,
}

impl ExprDependencies {
    /// Returns the dependencies of an unanalyzed expression, which may read anything.
    pub fn unknown(side: Side, expr: &Expr) -> ExprDependencies {
        ExprDependencies {
            side,
            expr: expr.clone(),
            job_names: Vec::new(),
            slot_names: Vec::new(),
            opaque: true,
            reads_clock: true,
            reads_host: true,
            reads_resources: true,
            is_worth_caching: false,
            inequality: OnceCell::new(),
        }
    }

    /// Returns whether the expression has the same value for every slot.
    pub fn is_constant(&self) -> bool {
        !self.opaque && self.slot_names.is_empty()
    }
}

impl AttributeCatalog {
    /// Adds the attributes of `slot`. If it shares a base ad with `registered_slot`, only their differences are read.
    pub fn register_slot(&mut self, slot: &Ad, registered_slot: Option<&Ad>) {
        let mut has_changed = false;
        match registered_slot.filter(|registered_slot| {
            registered_slot.base().zip(slot.base()).is_some_and(|(left, right)| Arc::ptr_eq(left, right))
        }) {
            Some(registered_slot) => slot
                .differences(registered_slot)
                .for_each(|name| has_changed |= self.register_attribute(name, slot.get(name))),
            None => {
                slot.iter().for_each(|(name, expr)| has_changed |= self.register_attribute(name, Some(expr)));
                let in_all_slots =
                    self.in_all_slots.get_or_insert_with(|| self.columns.list_names().cloned().collect());
                has_changed |= in_all_slots.extract_if(|name| !slot.contains(name)).count() > 0;
            }
        }
        self.version += u64::from(has_changed);
    }

    /// Returns whether the catalog changed.
    fn register_attribute(&mut self, name: &Name, expr: Option<&Expr>) -> bool {
        let Some(expr) = expr else { return self.in_all_slots.as_mut().is_some_and(|names| names.remove(name)) };
        let is_new = self.columns.register_name(name);
        is_new | (expr.as_literal().is_none() && self.expr_references.entry(name.clone()).or_default().add(expr))
    }

    pub fn register_resource(&mut self, name: &Name) {
        self.version += u64::from(self.resources.insert(name.clone()));
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    fn count_entries(&self) -> usize {
        self.columns.list_names().len() + self.expr_references.values().map(Mentions::count).sum::<usize>()
    }

    pub fn needs_compaction(&self, row_count: usize) -> bool {
        self.count_entries() > 2 * self.baseline_size + row_count + 1000
    }

    pub fn clear(&mut self) {
        let resources = std::mem::take(&mut self.resources);
        *self = AttributeCatalog { resources, version: self.version + 1, ..AttributeCatalog::default() };
    }

    pub fn reset_baseline(&mut self) {
        self.baseline_size = self.count_entries();
    }

    fn is_in_all_slots(&self, name: &Name) -> bool {
        self.in_all_slots.as_ref().is_some_and(|names| names.contains(name))
    }

    pub fn add_job_reads(&self, reads: &mut Reads) {
        self.expr_references.values().for_each(|mentions| reads.add(mentions));
    }

    pub fn find_dependencies(&self, side: Side, expr: &Expr, job: &Ad, meter: &Meter) -> ExprDependencies {
        // Both sides usually read the slot's resources, so normalizing `TARGET.name` lets them share one memoized
        // expression.
        if let (JOB, Some(Node::Scoped(Side::Target, name))) = (side, expr.node()) {
            return self.find_dependencies(SLOT, &build_my_attribute(name), job, meter);
        }
        let mut walker = DependencyWalker::default();
        walker.visit_references(self, side, &Mentions::of(expr), job);
        while walker.visit_next(self, job) {}
        let job_exprs = walker.job_names.iter().filter_map(|name| job.get(name));
        meter.spend(STEPS_TO_READ_NODE * job_exprs.chain([expr]).map(Expr::size).sum::<usize>());
        let mut slot_names: Vec<Name> =
            walker.slot_names.into_iter().filter(|name| self.columns.contains(name)).collect();
        slot_names.sort_unstable();
        ExprDependencies {
            side,
            expr: expr.clone(),
            job_names: walker.job_names.into_iter().collect(),
            opaque: walker.opaque,
            reads_clock: walker.reads_clock || walker.opaque,
            reads_host: walker.reads_host,
            reads_resources: walker.opaque || slot_names.iter().any(|name| self.resources.contains(name)),
            is_worth_caching: expr.height() > 1
                || slot_names.iter().any(|name| self.expr_references.contains_key(name)),
            slot_names,
            inequality: OnceCell::new(),
        }
    }
}

/// Computes the transitive closure of references through the job's expressions and those of all slots.
#[derive(Default)]
struct DependencyWalker {
    job_names: Names,
    slot_names: Names,
    /// How many of `job_names` and of `slot_names` have been visited.
    visited_counts: (usize, usize),
    crosses_scopes: bool,
    opaque: bool,
    reads_clock: bool,
    reads_host: bool,
}

impl DependencyWalker {
    fn visit_references(&mut self, catalog: &AttributeCatalog, side: Side, mentions: &Mentions, job: &Ad) {
        self.opaque |= mentions.opaque;
        self.reads_clock |= mentions.clock;
        self.reads_host |= mentions.host;
        let had_crossed = self.crosses_scopes;
        self.crosses_scopes |= mentions.crosses_scopes;
        let resolves_locally =
            |name: &Name| if side == JOB { job.get(name).is_some() } else { catalog.is_in_all_slots(name) };
        let (own, other) = if side == JOB {
            (&mut self.job_names, &mut self.slot_names)
        } else {
            (&mut self.slot_names, &mut self.job_names)
        };
        own.extend(mentions.own().cloned());
        other.extend(mentions.other(resolves_locally).cloned());
        if self.crosses_scopes {
            // After the first scope crossing both sides have the same names, so only new names need adding.
            let earlier = own.iter().chain(&*other).take(if had_crossed { 0 } else { usize::MAX });
            let names: Vec<_> = earlier.chain(mentions.all()).cloned().collect();
            own.extend(names.iter().cloned());
            other.extend(names);
        }
    }

    fn visit_next(&mut self, catalog: &AttributeCatalog, job: &Ad) -> bool {
        if let Some(name) = self.job_names.get_index(self.visited_counts.0) {
            self.visited_counts.0 += 1;
            if let Some(expr) = job.get(name).filter(|expr| expr.as_literal().is_none()) {
                self.visit_references(catalog, JOB, &Mentions::of(expr), job);
            }
        } else if let Some(name) = self.slot_names.get_index(self.visited_counts.1) {
            self.visited_counts.1 += 1;
            if let Some(mentions) = catalog.expr_references.get(name) {
                self.visit_references(catalog, SLOT, mentions, job);
            }
        } else {
            return false;
        }
        true
    }
}
