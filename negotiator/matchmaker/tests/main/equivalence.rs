//! Compares the matchmaker with the reference matcher, and an incrementally updated matchmaker with a newly built one.
//!
//! `SEEDS=0..5000` replaces the default seeds.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use kuntur_fixtures::full_pool::generate_full_pool;
use kuntur_fixtures::generator::Generator;
use kuntur_fixtures::pool_state::{Decision, PoolState, to_decisions};
use kuntur_matchmaker::{Match, Matchmaker, Policy};
use kuntur_model::{JobId, PendingReason};

use crate::reference;

/// Runs a cycle on `pool`, and asserts that it has the reference's matches.
fn run_checked_cycle(pool: &PoolState, seed: u64) -> (Vec<Match>, Matchmaker) {
    let mut matchmaker = pool.build_matchmaker(seed);
    let plan = pool.run_cycle(&mut matchmaker);
    let expected = reference::compute_matches(pool);
    assert_same_decisions(&to_decisions(&plan), &expected, &format!("seed {seed}:\n{}", pool.config));
    (plan, matchmaker)
}

/// Reports only the first difference, since a plan can have hundreds of matches.
fn assert_same_decisions(actual: &[Decision], expected: &[Decision], description: &str) {
    for index in 0..actual.len().max(expected.len()) {
        assert_eq!(actual.get(index), expected.get(index), "match {index} of {description}");
    }
}

fn get_seeds(default_seeds: Range<u64>) -> Range<u64> {
    let Ok(range) = std::env::var("SEEDS") else { return default_seeds };
    let (first, end) = range.split_once("..").expect("SEEDS is like 0..5000");
    let seeds = first.parse().unwrap()..end.parse().unwrap();
    assert!(!Range::is_empty(&seeds), "SEEDS={range} is an empty range");
    seeds
}

#[test]
fn matches_equal_the_reference_matcher() {
    let (mut eviction_count, mut member_count) = (0, 0);
    for seed in get_seeds(0..150) {
        let mut generator = Generator::new(seed);
        let machines = generator.rng.usize(1..30);
        let requests = generator.rng.usize(1..16);
        let (plan, _) = run_checked_cycle(&generator.generate_pool(machines, requests), seed);
        eviction_count += plan.iter().map(|new_match| new_match.victims.len()).sum::<usize>();
        member_count += plan.iter().filter(|new_match| new_match.member.is_some()).count();
    }
    assert!(
        eviction_count > 0 && member_count > 0,
        "compared {eviction_count} evictions and {member_count} gang members"
    );
}

#[test]
fn evictions_from_full_partitionable_slots_equal_the_reference_matcher() {
    let mut multiple_victim_count = 0;
    for seed in get_seeds(0..6) {
        let (plan, _) = run_checked_cycle(&generate_full_pool(seed, 10 + seed % 3 * 12, 12), seed);
        multiple_victim_count += plan.iter().filter(|new_match| new_match.victims.len() > 1).count();
    }
    assert!(multiple_victim_count > 10, "only {multiple_victim_count} matches had several victims");
}

#[test]
fn nested_groups_budgets_suspension_and_vacating_claims_equal_the_reference_matcher() {
    let mut eviction_count = 0;
    for seed in get_seeds(0..150) {
        let mut generator = Generator::new(seed);
        generator.claimed_percent = 85;
        generator.use_rank_by_size();
        let machines = generator.rng.usize(1..12);
        let mut pool = generator.generate_pool(machines, 10);
        generator.add_preemption_features(&mut pool);
        let (plan, _) = run_checked_cycle(&pool, seed);
        eviction_count += plan.iter().map(|new_match| new_match.victims.len()).sum::<usize>();
    }
    assert!(eviction_count > 100, "compared only {eviction_count} evictions");
}

#[test]
fn reservations_equal_the_reference_matcher() {
    let (mut machine_count, mut units_only_count) = (0, 0);
    // With seed 333, a match adds an anti-affinity rule that excludes a blocked job from a machine.
    for seed in get_seeds(0..100).chain([333]) {
        let mut generator = Generator::new(seed);
        generator.partitionable_percent = 90;
        generator.claimed_percent = 30;
        generator.gang_percent = 0;
        if seed % 4 != 0 {
            generator.use_trivial_expressions();
        }
        let machines = generator.rng.usize(1..10);
        let mut pool = generator.generate_pool(machines, 12);
        pool.config += &format!("RESERVATION_WAIT = 0\nRESERVATION_MAX_SHARE = 0.{}\n", generator.rng.u32(..10));
        pool.config += if seed % 4 == 2 { "DB_LIMIT = 3\n" } else { "" };
        let (_, mut matchmaker) = run_checked_cycle(&pool, seed);
        for reason in matchmaker.take_reason_updates(pool.now, 7) {
            if let Some(PendingReason::Reserved(reserved)) = reason.pending_reason {
                machine_count += reserved.count;
                units_only_count += usize::from(reserved.count == 0);
            }
        }
    }
    println!("{machine_count} reserved machines, {units_only_count} reservations of units only");
    assert!(machine_count > 5 && units_only_count > 0, "too few reservations: {machine_count}, {units_only_count}");
}

#[test]
fn cached_state_changes_no_match_and_no_pending_reason() {
    // With seed 131, the pending reason of a gang with anti-affinity depends on the order of the machines.
    for seed in get_seeds(0..15).chain([131]) {
        let mut generator = Generator::new(seed);
        let machines = generator.rng.usize(1..150);
        let mut pool = generator.generate_pool(machines, machines / 2 + 1);
        let mut incremental = pool.build_matchmaker(seed);
        let mut reported = BTreeMap::new();
        for round in 0..12 {
            let mut fresh = pool.build_matchmaker(seed + round + 1);
            let plan = pool.run_cycle(&mut incremental);
            let expected = to_decisions(&pool.run_cycle(&mut fresh));
            assert_same_decisions(
                &to_decisions(&plan),
                &expected,
                &format!("seed {seed}, round {round}:\n{}", pool.config),
            );

            reported.extend(take_reasons(&mut incremental, pool.now));
            reported.retain(|last, _| pool.requests.contains_key(last));
            assert_eq!(reported, take_reasons(&mut fresh, pool.now), "seed {seed}, round {round}");

            for new_match in plan {
                incremental.remove_claim(new_match.claim);
                incremental.release_job("", new_match.job);
            }
            for _ in 0..generator.rng.usize(..6) {
                apply_random_change(&mut generator, &mut pool, &mut incremental);
            }
        }
    }
}

/// Adds up to four copies of each request as new clusters, at random positions of their submitter's queue.
fn interleave_copies(generator: &mut Generator, pool: &mut PoolState) {
    let mut cluster = 1_000_000;
    for (_, ad) in pool.requests.clone().into_values() {
        for _ in 0..generator.rng.usize(..5) {
            cluster += 1;
            let copy = ad.clone().with("QDate", generator.rng.i32(0..6));
            pool.requests.insert(JobId { cluster, proc: 1 }, (generator.rng.u32(1..3), copy));
        }
    }
}

#[test]
fn interleaved_requests_equal_the_reference_matcher() {
    for seed in get_seeds(0..80) {
        let mut generator = Generator::new(seed);
        generator.gang_percent = 0;
        if seed % 2 == 0 {
            generator.use_trivial_expressions();
        }
        let machines = generator.rng.usize(1..12);
        let mut pool = generator.generate_pool(machines, 6);
        pool.config += if seed % 4 < 2 { "RESERVATION_WAIT = 0\n" } else { "" };
        interleave_copies(&mut generator, &mut pool);
        run_checked_cycle(&pool, seed);
    }
}

#[test]
fn parking_changes_no_match_and_no_pending_reason() {
    let mut saved_attempt_count = 0;
    for seed in get_seeds(0..20) {
        let mut generator = Generator::new(seed);
        generator.claimed_percent = 80;
        let machines = generator.rng.usize(1..12);
        let mut pool = generator.generate_pool(machines, 20);
        interleave_copies(&mut generator, &mut pool);
        let mut incremental = pool.build_matchmaker(seed);
        let mut reported = BTreeMap::new();
        for round in 0..20 {
            let mut fresh = pool.build_matchmaker(seed + round + 1);
            let previous_count = incremental.attempt_count();
            let plan = pool.run_cycle(&mut incremental);
            assert_eq!(to_decisions(&plan), to_decisions(&pool.run_cycle(&mut fresh)), "seed {seed}, round {round}");
            saved_attempt_count += fresh.attempt_count().saturating_sub(incremental.attempt_count() - previous_count);
            reported.extend(take_reasons(&mut incremental, pool.now));
            reported.retain(|last, _| pool.requests.contains_key(last));
            assert_eq!(reported, take_reasons(&mut fresh, pool.now), "seed {seed}, round {round}");
            // Removing the requests that match leaves those that keep failing.
            for new_match in plan {
                incremental.remove_claim(new_match.claim);
                incremental.release_job("", new_match.job);
                for (last, _) in pool.requests.extract_if(.., |last, _| last.cluster == new_match.job.cluster) {
                    incremental.resize_request("", last, 0);
                }
            }
            apply_random_change(&mut generator, &mut pool, &mut incremental);
        }
    }
    assert!(saved_attempt_count > 100, "parking saved only {saved_attempt_count} attempts");
}

fn take_reasons(matchmaker: &mut Matchmaker, now: i64) -> BTreeMap<JobId, Option<PendingReason>> {
    let updates = matchmaker.take_reason_updates(now, 7);
    updates.into_iter().map(|update| (update.last_job, update.pending_reason)).collect()
}

/// Applies one random change to both `pool` and `matchmaker`.
fn apply_random_change(generator: &mut Generator, pool: &mut PoolState, matchmaker: &mut Matchmaker) {
    let before = pool.clone();
    let machines: Vec<_> =
        pool.slots.iter().filter(|(_, ad)| !ad.holds("DynamicSlot")).map(|(name, _)| name.clone()).collect();
    pool.now += generator.rng.i64(0..2);
    match generator.rng.u32(1..12) {
        1 => generator.randomize_priorities(pool),
        2 => {
            pool.config = generator.generate_config();
            matchmaker.set_policy(Policy::new(&pool.parse_config()).unwrap());
        }
        3 | 4 => _ = generator.add_request(pool),
        5 => _ = pool.requests.pop_first(),
        6 => _ = generator.add_machine(pool, None),
        step => {
            let Some(machine) = generator.rng.choice(machines) else { return };
            for (_, claim) in pool.claims.extract_if(.., |_, claim| claim.parent_slot == machine) {
                pool.slots.remove(&claim.slot);
            }
            pool.slots.remove(&machine);
            if step > 7 {
                generator.add_machine(pool, Some(machine));
            }
        }
    }
    for name in before.slots.keys().filter(|name| !pool.slots.contains_key(*name)) {
        matchmaker.remove_slot(name);
    }
    for id in before.claims.keys().filter(|id| !pool.claims.contains_key(id)) {
        matchmaker.remove_claim(*id);
    }
    for last in before.requests.keys().filter(|last| !pool.requests.contains_key(last)) {
        matchmaker.resize_request("", *last, 0);
    }
    for (name, ad) in pool.slots.iter().filter(|(name, ad)| before.slots.get(*name) != Some(ad)) {
        matchmaker.put_slot(name, Arc::new(ad.clone()));
    }
    for (id, claim) in pool.claims.iter().filter(|(id, _)| !before.claims.contains_key(id)) {
        matchmaker.put_claim(claim.to_reported_claim(*id));
    }
    for (last, (count, ad)) in pool.requests.iter().filter(|(last, _)| !before.requests.contains_key(last)) {
        matchmaker.put_request("", *last, *count, Arc::new(ad.clone())).unwrap();
    }
}
