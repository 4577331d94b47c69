//! The evaluation budget: one submitter's expensive expressions take a bounded part of a cycle, and do not affect other
//! submitters.

use kuntur_classad::Ad;
use kuntur_fixtures::generator::Generator;
use kuntur_fixtures::pool_state::{PoolState, to_decisions};
use kuntur_model::{JobId, PendingReason};

/// Builds a job whose attribute `Expensive` takes about 4,000 steps, and has a different value for each slot and
/// cluster.
fn build_job(owner: &str, cluster: u32, attributes: &str) -> Ad {
    let doubling: String = (0..10).map(|n| format!("A{n} = A{0} + A{0}; ", n + 1)).collect();
    let defaults = "RequestCpus = 1; RequestMemory = 1; RequestDisk = 1; Requirements = true; Expensive = A0";
    let ad: Ad =
        format!("[{doubling} A10 = (TARGET.Serial ?: 0) + {cluster}; {defaults}; {attributes}]").parse().unwrap();
    ad.with("Owner", owner).with("QDate", cluster)
}

/// Builds a pool of 100 slots in which one search may take 20,000 steps. Each job is in its own cluster.
fn build_pool(slots: &str, jobs: &[(&str, &str)]) -> PoolState {
    let slot: Ad = format!("[Cpus = 1; Memory = 1; Disk = 1; Requirements = true; {slots}]").parse().unwrap();
    let to_slot = |n: u32| (format!("slot{n:03}"), slot.clone().with("Serial", n));
    let to_request = |(cluster, (owner, attributes)): (u32, &(&str, &str))| {
        (JobId { cluster, proc: 0 }, (1, build_job(owner, cluster, attributes)))
    };
    PoolState {
        config: "NEGOTIATOR_STEPS_PER_SUBMITTER = 100000".into(),
        slots: (0..100).map(to_slot).collect(),
        requests: (1..).zip(jobs).map(to_request).collect(),
        ..PoolState::default()
    }
}

/// Returns each job's pending reason, and asserts that it is the same with cold and warm caches.
fn get_pending_reasons(pool: &PoolState) -> Vec<Option<PendingReason>> {
    let mut matchmaker = pool.build_matchmaker(0);
    let mut reported = std::collections::BTreeMap::new();
    let [first, later] = [(); 2].map(|()| {
        let plan = pool.run_cycle(&mut matchmaker);
        reported.extend(
            matchmaker
                .take_reason_updates(pool.now, 7)
                .into_iter()
                .map(|reason| (reason.last_job, reason.pending_reason)),
        );
        for new_match in &plan {
            matchmaker.remove_claim(new_match.claim);
            matchmaker.release_job("", new_match.job);
        }
        (to_decisions(&plan), reported.clone())
    });
    assert_eq!(first, later);
    first.1.into_values().collect()
}

#[test]
fn an_over_budget_job_gets_that_reason_and_blocks_no_other_job() {
    let cases = [
        ("", "Requirements = Expensive < 0"),
        ("", "Rank = Expensive"),
        ("", r#"Requirements = eval("Expensive") < 0"#),
        ("", r#"Requirements = regexp("^(a|aa)+\\1b", strcat("aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa", TARGET.Serial))"#),
        ("", "ConcurrencyLimits = string(Expensive)"),
        ("Requirements = TARGET.Wish =!= 0", "Wish = Expensive * 0"),
        ("Rank = TARGET.Wish ?: 0", "Wish = Expensive"),
    ];
    for (slots, attributes) in cases {
        let pool = build_pool(slots, &[("eve", attributes), ("eve", ""), ("ana", "")]);
        assert_eq!(get_pending_reasons(&pool), [Some(PendingReason::OverBudget), None, None], "{attributes}");
    }
}

/// `A4` takes over 400 steps on one slot, so 100 separate evaluations would exceed the budget.
#[test]
fn a_rank_that_differs_by_slot_is_evaluated_in_batches() {
    let pool = build_pool("", &[("ana", "Rank = A4")]);
    assert_eq!(get_pending_reasons(&pool), [None]);
}

/// The first slot matches, so a search evaluates the clause once. An index over all slots would exceed the budget.
#[test]
fn a_failed_index_build_does_not_put_a_cheap_search_over_budget() {
    let pool = build_pool("", &[("ana", "Requirements = Expensive > 0")]);
    let mut matchmaker = pool.build_matchmaker(0);
    for cycle in 0..30 {
        let plan = pool.run_cycle(&mut matchmaker);
        assert_eq!(plan.len(), 1, "cycle {cycle}");
        matchmaker.remove_claim(plan[0].claim);
        matchmaker.release_job("", plan[0].job);
    }
}

#[test]
fn computing_a_pending_reason_is_bounded() {
    let pool = build_pool(r#"State = "Owner""#, &[("eve", "Requirements = Expensive < 0"), ("ana", "")]);
    assert_eq!(get_pending_reasons(&pool), [Some(PendingReason::OverBudget), Some(PendingReason::OutOfService)]);
}

#[test]
fn a_submitter_is_skipped_after_five_over_budget_jobs() {
    let jobs = [&[("eve", "Rank = Expensive"); 7][..], &[("eve", ""), ("ana", "")]].concat();
    let expected =
        [vec![Some(PendingReason::OverBudget); 5], vec![Some(PendingReason::SubmitterOverBudget); 3], vec![None]]
            .concat();
    assert_eq!(get_pending_reasons(&build_pool("", &jobs)), expected);
}

#[test]
fn jobs_that_exceed_the_budget_only_together_are_reached_over_several_cycles() {
    let mut jobs = vec![("eve", "Requirements = Expensive < 0"); 20];
    jobs.push(("eve", ""));
    let mut pool = build_pool("", &jobs);
    pool.slots.retain(|name, _| name.as_str() < "slot002");
    let mut matchmaker = pool.build_matchmaker(0);
    assert!(matches!((0..20).position(|_| !pool.run_cycle(&mut matchmaker).is_empty()), Some(1..)));
}

#[test]
fn an_over_budget_job_is_retried_after_a_minute() {
    let mut pool = build_pool("", &[("eve", "Rank = Expensive")]);
    let mut matchmaker = pool.build_matchmaker(0);
    assert_eq!(pool.run_cycle(&mut matchmaker), []);
    for name in pool.slots.keys().skip(1) {
        matchmaker.remove_slot(name);
    }
    pool.now += 60;
    assert_eq!(pool.run_cycle(&mut matchmaker).len(), 1);
}

/// Searches are aborted at varying points, inside memoized expressions and rank indexes that other jobs share.
#[test]
fn an_aborted_search_does_not_corrupt_the_caches() {
    let mut aborted_count = 0;
    for seed in 0..60 {
        let mut generator = Generator::new(seed);
        let pool = generator.generate_pool(80, 30);
        let mut incremental = pool.build_matchmaker(seed);
        let mut low_budget_pool = pool.clone();
        for steps in [1000, 3000, 9000, 27_000] {
            let steps = steps + generator.rng.usize(..steps);
            low_budget_pool.config = format!("{}\nNEGOTIATOR_STEPS_PER_SUBMITTER = {steps}", pool.config);
            incremental.set_policy(kuntur_matchmaker::Policy::new(&low_budget_pool.parse_config()).unwrap());
            let plan = pool.run_cycle(&mut incremental);
            aborted_count += incremental
                .take_reason_updates(pool.now, 7)
                .iter()
                .filter(|reason| reason.pending_reason == Some(PendingReason::OverBudget))
                .count();
            for new_match in plan {
                incremental.remove_claim(new_match.claim);
                incremental.release_job("", new_match.job);
            }
        }
        incremental.set_policy(kuntur_matchmaker::Policy::new(&pool.parse_config()).unwrap());
        assert_eq!(
            to_decisions(&pool.run_cycle(&mut incremental)),
            to_decisions(&pool.run_cycle(&mut pool.build_matchmaker(seed))),
            "{seed}"
        );
    }
    assert!(aborted_count > 100, "only {aborted_count} searches were aborted");
}

#[test]
fn a_skipped_job_keeps_no_reservation() {
    let mut pool = build_pool("", &[("ana", "")]);
    pool.config += "\nRESERVATION_WAIT = 0";
    let mut matchmaker = pool.build_matchmaker(0);
    let mut count_matches_after = |jobs: &[(u32, &str, &str)]| {
        for (cluster, owner, attributes) in jobs.iter().copied() {
            matchmaker
                .put_request("", JobId { cluster, proc: 0 }, 1, build_job(owner, cluster, attributes).into())
                .unwrap();
        }
        pool.run_cycle(&mut matchmaker).len()
    };
    assert_eq!(count_matches_after(&[]), 1);
    assert_eq!(
        count_matches_after(&[(2, "eve", "JobUniverse = 11; MinHosts = 100; MaxHosts = 100"), (3, "eve", "")]),
        0
    );
    let expensive_jobs: Vec<_> = (4..9).map(|cluster| (cluster, "eve", "Rank = Expensive; JobPrio = 1")).collect();
    assert_eq!(count_matches_after(&expensive_jobs) + count_matches_after(&[(9, "ana", "")]), 1);
}
