//! The partitioning rule: what a job gets of a slot.

use kuntur_classad::{Ad, Name};

use crate::index::{JOB, Row};
use crate::match_context::MatchContext;
use crate::pool::Pool;
use crate::shares::Weight;

/// The resources and the weight that a job would get on a slot.
#[derive(Clone)]
pub struct ResourceGrant {
    pub resources: Vec<(Name, i64)>,
    pub weight: Weight,
}

impl ResourceGrant {
    /// Returns the job's whole request on the empty slot in `row`, with its weight.
    pub fn for_empty_slot(context: &MatchContext, pool: &Pool, row: Row) -> Option<ResourceGrant> {
        let slot = pool.parent_slots[row].empty_slot_ad()?;
        Some(ResourceGrant::new(context, pool, row, slot, std::iter::repeat(i64::MAX)).with_weight(pool, row))
    }

    /// Grants a whole static slot, or the job's request out of a partitionable slot's `free_resources`.
    pub fn new(
        context: &MatchContext,
        pool: &Pool,
        row: Row,
        slot: &Ad,
        free_resources: impl Iterator<Item = i64>,
    ) -> ResourceGrant {
        let parent_slot = &pool.parent_slots[row];
        let min_weight = parent_slot.info.as_ref().map_or(Weight::ZERO, |slot| slot.min_weight);
        let classad_context = context.eval_context().to_classad_context(slot, pool.index.get_seed(row), JOB);
        let resources = parent_slot
            .capacity()
            .map(|capacity| capacity.allocate(&context.autocluster.ad, classad_context, free_resources));
        ResourceGrant { resources: resources.unwrap_or_default(), weight: min_weight }
    }

    /// Sets `weight` from `resources`. This is separate from `new` because it borrows the slot's scratch ad mutably.
    pub fn with_weight(self, pool: &Pool, row: Row) -> ResourceGrant {
        let allocated_weight = pool.parent_slots[row]
            .capacity()
            .map(|capacity| capacity.compute_weight(&self.resources, &pool.default_weight));
        ResourceGrant { weight: self.weight.max(allocated_weight.unwrap_or_default()), ..self }
    }
}
