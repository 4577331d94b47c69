//! Derives what a job needs from the partitionable slots of each layout.

use std::rc::Rc;

use kuntur_classad::{Mentions, Name};

use crate::index::Row;
use crate::match_context::MatchContext;
use crate::pool::{LayoutId, Pool, ResourceDemand, ResourceVector, SlotLayout};
use crate::resource_grant::ResourceGrant;
use crate::shares::Weight;

/// Returns the job's demand on the slots of a layout, which must have at least one.
#[inline]
pub fn get_demand(pool: &Pool, context: &MatchContext, id: LayoutId) -> Rc<ResourceDemand> {
    let (generation, demands) = &mut *context.cache.demands.borrow_mut();
    if std::mem::replace(generation, pool.layouts.generation) != pool.layouts.generation {
        demands.clear();
    }
    if id >= demands.len() {
        demands.resize(id + 1, None);
    }
    demands[id].get_or_insert_with(|| Rc::new(compute_demand(pool, context, id))).clone()
}

/// Returns a lower bound of the weight that the job gains on any partitionable slot.
pub fn get_min_dynamic_gain(pool: &Pool, context: &MatchContext) -> Weight {
    let weights = pool.layouts.list_ids().map(|id| get_demand(pool, context, id).fixed_weight);
    weights.min().flatten().unwrap_or_else(|| pool.get_min_weight())
}

fn compute_demand(pool: &Pool, context: &MatchContext, id: LayoutId) -> ResourceDemand {
    let (layout, row) = pool.layouts.get_layout(id).expect("the layout has a slot");
    let min_amounts = find_min_amounts(layout, pool, context, row);
    let weight_inputs = list_weight_inputs(layout);
    let uniform_grant = weight_inputs.as_ref().and_then(|_| find_uniform_grant(layout, pool, context, row));
    // A job gets less than its request if its `Requirements` accept less.
    let fixed_weight = match (&weight_inputs, &min_amounts, &uniform_grant) {
        (Some(inputs), Some(min_amounts), Some((request, weight))) => {
            inputs.iter().all(|index| min_amounts[*index] >= request[*index]).then_some(*weight)
        }
        _ => None,
    };
    ResourceDemand { min_amounts, uniform_grant, fixed_weight }
}

fn find_resource_index(layout: &SlotLayout, name: &Name) -> Option<usize> {
    layout.resources.iter().position(|(resource, is_defined)| resource == name && *is_defined)
}

fn find_min_amounts(layout: &SlotLayout, pool: &Pool, context: &MatchContext, row: Row) -> Option<ResourceVector> {
    let mut min_amounts = ResourceVector::from_elem(i64::MIN, layout.resources.len());
    // A job always needs a core.
    min_amounts[0] = 1;
    for (name, bound) in context.cache.filter.find_resource_bounds(&pool.index, context.eval_context(), row)? {
        let min_amount = &mut min_amounts[find_resource_index(layout, &name)?];
        *min_amount = bound.max(*min_amount);
    }
    Some(min_amounts)
}

/// Returns the index of each resource that the slot weight reads, or `None` if it reads anything else.
fn list_weight_inputs(layout: &SlotLayout) -> Option<Vec<usize>> {
    let mentions = Some(Mentions::of(&layout.weight)).filter(|mentions| !mentions.opaque && !mentions.clock)?;
    mentions.all().map(|name| find_resource_index(layout, name)).collect()
}

fn find_uniform_grant(
    layout: &SlotLayout,
    pool: &Pool,
    context: &MatchContext,
    row: Row,
) -> Option<(ResourceVector, Weight)> {
    let is_constant = |request| pool.index.is_constant_job_attribute(request, context.eval_context());
    if !pool.parent_slots[row].capacity()?.resources.iter().all(|resource| is_constant(&resource.request)) {
        return None;
    }
    let grant = ResourceGrant::for_empty_slot(context, pool, row)?;
    let amounts = grant.resources.iter().take(layout.resources.len()).map(|(_, amount)| *amount);
    Some((amounts.collect(), grant.weight))
}
