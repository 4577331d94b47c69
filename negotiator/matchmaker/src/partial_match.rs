//! Finds how closely any slot would match a job if the pool were empty.

use kuntur_model::attr;

use crate::autocluster::{BestPartialMatch, MatchLevel};
use crate::index::{ClauseScope, JOB, Row, RowSet, should_reapply_prefilter};
use crate::match_context::MatchContext;
use crate::pool::Pool;

pub fn find_best_match_level(pool: &Pool, context: &MatchContext) -> MatchLevel {
    let with_level = |row: Row| (get_match_level(pool, context, row), row);
    let is_still_valid = |version, (best, row): BestPartialMatch| {
        best == MatchLevel::None || pool.ad_changes.get_version(row) <= version || with_level(row).0 >= best
    };
    let found =
        match context.cache.best_partial_match.get().filter(|(version, cached)| is_still_valid(*version, *cached)) {
            Some((_, cached @ (MatchLevel::Full, _))) => cached,
            Some((version, cached)) => {
                pool.ad_changes.list_changed_since(version).map(with_level).fold(cached, BestPartialMatch::max)
            }
            None => search_pool(pool, context),
        };
    context.cache.best_partial_match.set(Some((pool.ad_changes.latest_version(), found)));
    if found.0 < MatchLevel::OutOfService
        && pool.sets.probing.ones().any(|row| may_match_after_probe(pool, context, row))
    {
        return MatchLevel::Probing;
    }
    found.0
}

/// Returns whether `row` would match if its probes succeeded. A startd that has just started does not yet know whether
/// it can run containers.
fn may_match_after_probe(pool: &Pool, context: &MatchContext, row: Row) -> bool {
    let parent_slot = &pool.parent_slots[row];
    parent_slot
        .empty_slot_ad()
        .zip(parent_slot.info.as_ref().and_then(|slot| slot.probed_attributes.as_ref()))
        .is_some_and(|(empty_slot_ad, probed_attributes)| {
            let mut slot = empty_slot_ad.clone();
            slot.update(probed_attributes);
            context.matches_ad(pool, row, &slot)
        })
}

fn search_pool(pool: &Pool, context: &MatchContext) -> BestPartialMatch {
    let get_job_candidates = || {
        let mut rows = pool.sets.advertised.clone();
        let clause_scope =
            if pool.sets.partitionable.is_clear() { ClauseScope::All } else { ClauseScope::ResourceIndependent };
        context.cache.filter.job_predicate().prune_candidates(
            &pool.index,
            context.eval_context(),
            clause_scope,
            &mut rows,
            None,
        );
        rows
    };
    match find_best_among(pool, context, MatchLevel::Full, || context.find_candidate_rows(pool)) {
        (MatchLevel::None, _) => find_best_among(pool, context, MatchLevel::JobOnly, get_job_candidates),
        found => found,
    }
}

/// Evaluates the rows from `get_candidates` until one reaches `target_level`.
fn find_best_among(
    pool: &Pool,
    context: &MatchContext,
    target_level: MatchLevel,
    get_candidates: impl Fn() -> RowSet,
) -> BestPartialMatch {
    let mut rows = get_candidates();
    let mut best = (MatchLevel::None, 0);
    let mut failure_count = 0;
    while let Some(row) = rows.minimum().filter(|_| best.0 < target_level) {
        best = best.max((get_match_level(pool, context, row), row));
        rows.remove(row);
        failure_count += 1;
        if should_reapply_prefilter(failure_count) {
            rows.intersect_with(&get_candidates());
        }
    }
    best
}

fn get_match_level(pool: &Pool, context: &MatchContext, row: Row) -> MatchLevel {
    let parent_slot = &pool.parent_slots[row];
    let filter = &context.cache.filter;
    let eval_context = context.eval_context();
    let Some(slot) = &parent_slot.info else { return MatchLevel::None };
    let job_accepts = match parent_slot.capacity() {
        Some(capacity) => eval_context
            .to_classad_context(&capacity.empty_slot_ad, pool.index.get_seed(row), JOB)
            .attribute(&*attr::REQUIREMENTS)
            .holds(),
        None => filter.job_predicate().matches_row(&pool.index, eval_context, row),
    };
    match (job_accepts, job_accepts && context.matches_when_empty(pool, row), slot.in_service) {
        (false, ..) => MatchLevel::None,
        (true, false, _) => MatchLevel::JobOnly,
        (true, true, false) => MatchLevel::OutOfService,
        (true, true, true) => MatchLevel::Full,
    }
}
