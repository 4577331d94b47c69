//! Caches the ranks that read a partitionable slot's resources, by slot class and free amounts. A rank that reads a
//! resource other than cores, memory and disk is not cached.

use std::cell::RefCell;
use std::rc::Rc;

use indexmap::IndexSet;
use kuntur_classad::Expr;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::cache::Cache;
use crate::index::{MemoizedExpr, Row};
use crate::pool::{STANDARD_RESOURCE_COUNT, SlotCapacity};

/// One cache per memoized rank expression. It lasts one cycle, in which no slot's ad changes.
#[derive(Default)]
pub struct RankCaches(Cache<*const MemoizedExpr, RefCell<RankCache>>);

impl RankCaches {
    pub fn get_or_insert(&mut self, rank: &Rc<MemoizedExpr>) -> Rc<RefCell<RankCache>> {
        self.0.evict_if_doubled();
        self.0.get_or_insert_with(Rc::as_ptr(rank), || RefCell::new(RankCache::new(rank.clone())))
    }
}

pub struct RankCache {
    /// Also keeps the expression alive, since its address is this cache's key.
    rank: Rc<MemoizedExpr>,
    /// Each distinct combination of the attributes that the rank reads.
    classes: IndexSet<Vec<Input>, FxBuildHasher>,
    class_by_row: Vec<Option<RowClass>>,
    ranks: FxHashMap<(u32, [i64; STANDARD_RESOURCE_COUNT]), f64>,
}

#[derive(PartialEq, Eq, Hash)]
enum Input {
    Resource,
    Attribute(Option<Expr>),
}

#[derive(Clone, Copy)]
enum RowClass {
    Cached { class: u32, reads_resource: [bool; STANDARD_RESOURCE_COUNT] },
    Uncached,
}

impl RankCache {
    fn new(rank: Rc<MemoizedExpr>) -> RankCache {
        RankCache { rank, classes: IndexSet::default(), class_by_row: Vec::new(), ranks: FxHashMap::default() }
    }

    /// Returns the rank of `row` with `free_resources`. `evaluate` computes it on a miss, or returns `None` if the step
    /// budget is exhausted.
    pub fn get_rank<'a>(
        &mut self,
        row: Row,
        get_capacity: impl FnOnce() -> Option<&'a SlotCapacity>,
        free_resources: &[i64],
        evaluate: impl FnOnce() -> Option<f64>,
    ) -> Option<f64> {
        if row >= self.class_by_row.len() {
            self.class_by_row.resize(row + 1, None);
        }
        if self.class_by_row[row].is_none() {
            self.class_by_row[row] = Some(self.classify(get_capacity()?));
        }
        let Some(RowClass::Cached { class, reads_resource }) = self.class_by_row[row] else { return evaluate() };
        let amounts = std::array::from_fn(|index| if reads_resource[index] { free_resources[index] } else { 0 });
        if let Some(rank) = self.ranks.get(&(class, amounts)) {
            return Some(*rank);
        }
        evaluate().inspect(|rank| _ = self.ranks.insert((class, amounts), *rank))
    }

    fn classify(&mut self, capacity: &SlotCapacity) -> RowClass {
        let Some(names) = self.rank.list_slot_names() else { return RowClass::Uncached };
        let mut reads_resource = [false; STANDARD_RESOURCE_COUNT];
        let mut inputs = Vec::with_capacity(names.len());
        for name in names {
            let expr = capacity.empty_slot_ad.get(name);
            match capacity.find_amount_index(name).filter(|_| expr.is_some()) {
                Some(index @ ..STANDARD_RESOURCE_COUNT) => {
                    reads_resource[index] = true;
                    inputs.push(Input::Resource);
                }
                Some(_) => return RowClass::Uncached,
                None => inputs.push(Input::Attribute(expr.cloned())),
            }
        }
        RowClass::Cached { class: self.classes.insert_full(inputs).0 as u32, reads_resource }
    }
}
