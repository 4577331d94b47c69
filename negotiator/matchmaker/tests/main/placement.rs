//! Affinity, topology spread and scoring a percentage of the slots, with scenarios from Kubernetes.

use std::sync::Arc;

use kuntur_classad::Ad;
use kuntur_fixtures::pool_builder::*;
use kuntur_fixtures::pool_state::{PoolState, to_decisions};
use kuntur_model::{JobId, PendingReason};

use crate::reference;

const ANTI_AFFINITY: &str = r#"JobLabels = "web"; AntiAffinity = "web:Zone""#;

/// Builds `count` zones named `a`, `b` and `c`, each with two machines of `cores` cores.
fn build_zones(config: &str, count: usize, cores: u32) -> PoolBuilder {
    let names = ["a", "b", "c"].into_iter().take(count).flat_map(|zone| [(zone, 1), (zone, 2)]);
    names.fold(pool(config), |pool, (zone, n)| {
        pool.machine(&format!("{zone}{n}"), cores, &format!("Zone = {zone:?}"), &[])
    })
}

fn add_running_job(pool: PoolBuilder, name: &str, zone: &str, attributes: &str) -> PoolBuilder {
    pool.slot(name, &format!(r#"State = "Claimed"; RemoteUser = "ana@pool"; Zone = "{zone}"; {attributes}"#))
}

#[test]
fn inter_pod_affinity_and_anti_affinity() {
    let (db, near_db) = (r#"JobLabels = "db""#, r#"Affinity = "db:Zone""#);
    #[rustfmt::skip]
    let cases = [
        ("one to a zone, within one cycle", build_zones("", 3, 4).jobs(4, "ana", ANTI_AFFINITY), "1.0 on a1, 1.1 on b1, 1.2 on c1"),
        ("a job with the label and no rule waits too", build_zones("", 3, 4).jobs(3, "ana", ANTI_AFFINITY).jobs(1, "ana", r#"JobLabels = "WEB""#), "1.0 on a1, 1.1 on b1, 1.2 on c1"),
        ("across cycles", add_running_job(build_zones("", 2, 4), "old", "A", ANTI_AFFINITY).jobs(2, "ana", ANTI_AFFINITY), "1.0 on b1"),
        ("a job that is being evicted is still there", add_running_job(build_zones("", 1, 4), "old", "a", &format!(r#"{ANTI_AFFINITY}; State = "Preempting""#)).jobs(1, "ana", ANTI_AFFINITY), ""),
        ("labels are each submitter's own", add_running_job(build_zones("", 1, 4), "old", "a", ANTI_AFFINITY).jobs(1, "ben", ANTI_AFFINITY), "1.0 on a1"),
        ("the host is the default domain", pool("").slot("s1@x", "").slot("s2@x", "").slot("s1@y", "").jobs(3, "ana", r#"JobLabels = "w"; AntiAffinity = "w""#), "1.0 on s1@x, 1.1 on s1@y"),
        ("a machine with no zone passes anti-affinity", pool("").slots(2).jobs(2, "ana", ANTI_AFFINITY), "1.0 on free000, 1.1 on free001"),
        ("and fails affinity", add_running_job(pool("").slots(1), "db", "a", db).jobs(1, "ana", near_db), ""),
        ("affinity follows a running job", add_running_job(build_zones("", 2, 4), "db", "b", db).jobs(1, "ana", near_db), "1.0 on b1"),
        ("or one that was just matched", build_zones("", 2, 4).jobs(1, "ana", &format!(r#"{db}; Requirements = Zone == "b""#)).jobs(1, "ana", near_db), "1.0 on b1, 2.0 on b1"),
        ("and waits while there is none", build_zones("", 2, 4).jobs(1, "ana", near_db), ""),
        ("jobs that need each other can begin", build_zones("", 2, 1).jobs(3, "ana", &format!("{db}; {near_db}")), "1.0 on a1, 1.1 on a2"),
    ];
    for (rule, pool, expected) in cases {
        assert_eq!(pool.describe_matches(), expected, "{rule}");
    }
}

#[test]
fn affinity_to_a_possible_victim() {
    let own = r#"RemoteUser = "ana@pool"; JobPrio = 0"#;
    let db = &*format!(r#"{own}; JobLabels = "db"; JobStart = 9"#);
    let x = &*format!("{own}; JobStart = 1");
    let needs_db = |pool: PoolBuilder, attributes: &str| {
        pool.jobs(1, "ana", &format!(r#"Class = 10; Affinity = "db"; {attributes}"#)).describe_matches()
    };
    let both = pool("").machine("n", 0, RANK_BY_CLASS, &[("db", 1, 1, db), ("x", 1, 2, x)]);
    assert_eq!(both.clone().jobs(1, "ana", "Class = 10").describe_matches(), "1.0 on n evicts db");
    assert_eq!(needs_db(both.clone(), ""), "1.0 on n evicts x");
    assert_eq!(needs_db(both, "RequestCpus = 2"), "");
    assert_eq!(
        needs_db(pool("").machine("n", 0, RANK_BY_CLASS, &[("db1", 1, 1, db), ("db2", 1, 1, db)]), ""),
        "1.0 on n evicts db1"
    );
}

#[test]
fn topology_spread() {
    let spread = |skew: u32| format!(r#"JobLabels = "web"; Spread = "web:Zone:{skew}""#);
    let uneven =
        || add_running_job(add_running_job(build_zones("", 3, 4), "one", "a", &spread(1)), "two", "b", &spread(1));
    assert_eq!(uneven().jobs(1, "ana", &spread(1)).describe_matches(), "1.0 on c1");
    assert_eq!(uneven().jobs(1, "ana", &spread(2)).describe_matches(), "1.0 on a1");
    let slots = |pool: PoolBuilder| {
        pool.negotiate().matches.iter().map(|new_match| new_match.slot[..1].to_owned()).collect::<String>()
    };
    assert_eq!(slots(build_zones("", 3, 4).jobs(7, "ana", &spread(1))), "abcabca");
    let avoids_zone_c = format!(r#"{}; Requirements = Zone != "c""#, spread(1));
    assert_eq!(
        slots(build_zones("", 3, 4).jobs(4, "ana", &avoids_zone_c)),
        "abab",
        "a zone that it cannot use does not count"
    );
    let full = build_zones("", 1, 4).machine("b1", 1, r#"Zone = "b""#, &[]);
    assert_eq!(slots(full.jobs(9, "ana", &spread(1))), "baa", "a full one does");
}

#[test]
fn each_rule_gives_its_own_reason() {
    let get_pending_reason = |pool: PoolBuilder| {
        pool.negotiate().pending.pop().and_then(|update| update.pending_reason).unwrap().to_string()
    };
    let taken = || add_running_job(build_zones("", 1, 4), "old", "a", ANTI_AFFINITY);
    #[rustfmt::skip]
    let cases = [
        (taken().jobs(1, "ana", ANTI_AFFINITY), "it may not share a Zone with a job labelled web"),
        (taken().jobs(1, "ana", r#"JobLabels = "web""#), "each Zone with free capacity has a job of yours with an anti-affinity for the label web"),
        (taken().jobs(1, "ana", r#"Affinity = "db:Rack""#), "uses the attribute Rack, which no machine has"),
        (taken().jobs(1, "ana", r#"Affinity = "bd:Zone""#), "your jobs labelled bd, and none is running"),
        (add_running_job(build_zones("", 1, 4), "old", "b", ANTI_AFFINITY).jobs(1, "ana", r#"Affinity = "web:Zone""#), "it must share a Zone with a job labelled web"),
        (build_zones("", 1, 4).machine("b", 0, r#"Zone = "b""#, &[("b_1", 1, 0, "")]).jobs(2, "ana", r#"JobLabels = "w"; Spread = "w:Zone""#), "no Zone may have over 1 more job(s) labelled w"),
        (taken().jobs(1, "ana", r#"Spread = "web:Zone:0""#), "the skew must be a positive integer"),
    ];
    for (pool, expected) in cases {
        let reason = get_pending_reason(pool);
        assert!(reason.contains(expected), "{reason}");
    }
    let full = add_running_job(pool(""), "old", "a", ANTI_AFFINITY).jobs(1, "ana", ANTI_AFFINITY).negotiate();
    assert_eq!(full.pending[0].pending_reason, Some(PendingReason::NoCapacity));
}

/// `equivalence` compares the matches with and without caches, including affinities.
#[test]
fn equivalence_cache_searches_once_for_identical_unmatchable_jobs() {
    let steps = "NEGOTIATOR_STEPS_PER_SUBMITTER = 150000";
    let slots = (0..1000).fold(pool(steps), |pool, n| pool.slot(&format!("s{n}"), &format!("Serial = {n}")));
    let unsatisfiable = |n: u32| format!("Requirements = Serial * {n} + Serial * Serial + Serial * Serial < 0");
    let identical = (0..100).fold(slots.clone(), |pool, _| pool.jobs(100, "ana", &unsatisfiable(0))).negotiate();
    assert!(identical.pending.iter().all(|reason| reason.pending_reason == Some(PendingReason::NoSlotMatches)));
    assert_eq!(identical.pending.iter().map(|reason| reason.unmatched_count).sum::<u64>(), 10_000);
    let distinct = (0..100).fold(slots, |pool, n| pool.jobs(1, "ana", &unsatisfiable(n))).negotiate();
    assert!(
        distinct.pending.iter().any(|reason| reason.pending_reason == Some(PendingReason::SubmitterOverBudget)),
        "a search each is too much"
    );
}

#[test]
fn percentage_of_nodes_to_score() {
    let numbered = |config: &str, count: usize| {
        (1..=count).fold(pool(config), |pool, n| pool.slot(&format!("s{n:04}"), &format!("Serial = {n}")))
    };
    // The job takes the last slot that was scored.
    for (count, scored) in [(100, 100), (1000, 420), (5000, 500)] {
        let plan = numbered("NEGOTIATOR_SCORE_PERCENT = 0", count).jobs(1, "ana", "Rank = Serial").describe_matches();
        assert_eq!(plan, format!("1.0 on s{scored:04}"));
    }
    let tenth = || numbered("NEGOTIATOR_SCORE_PERCENT = 10", 5000);
    assert_eq!(tenth().jobs(2, "ana", "Rank = Serial").describe_matches(), "1.0 on s0500, 1.1 on s1000");
    assert_eq!(tenth().jobs(1, "ana", "Requirements = Serial == 4999").describe_matches(), "1.0 on s4999");
    assert_eq!(numbered("", 1000).jobs(1, "ana", "Rank = Serial").describe_matches(), "1.0 on s1000");

    let one_at_a_time =
        pool("NEGOTIATOR_SCORE_PERCENT = 1\nNEGOTIATOR_SCORE_AT_LEAST = 1\nNEGOTIATOR_ZONE_ATTRIBUTE = Rack");
    let racks =
        (1..=6).fold(one_at_a_time, |pool, n| pool.machine(&n.to_string(), 9, &format!("Rack = {}", n / 5), &[]));
    let visited: String =
        racks.jobs(7, "ana", "").negotiate().matches.iter().map(|new_match| &*new_match.slot).collect();
    assert_eq!(visited, "1526341");
}

#[test]
fn a_slot_with_its_own_clause_is_reconsidered_when_it_changes() {
    let build_slot = |number: u32, is_open: bool| {
        let requirements = format!(r#"IsOpen || TARGET.Owner == "user{number}""#);
        let text = format!("[Cpus = 1; Memory = 1; Disk = 1; IsOpen = {is_open}; Requirements = {requirements}]");
        text.parse::<Ad>().unwrap()
    };
    let job = r#"[Owner = "ana"; RequestCpus = 1; RequestMemory = 1; RequestDisk = 1; Requirements = true]"#;
    let mut pool = PoolState {
        slots: (0..200).map(|number| (format!("slot{number:03}"), build_slot(number, false))).collect(),
        requests: [(JobId { cluster: 1, proc: 99 }, (100, job.parse().unwrap()))].into(),
        ..PoolState::default()
    };
    let mut incremental = pool.build_matchmaker(0);
    assert_eq!(pool.run_cycle(&mut incremental), []);
    for number in 150..170 {
        let name = format!("slot{number:03}");
        incremental.put_slot(&name, Arc::new(build_slot(number, true)));
        pool.slots.insert(name, build_slot(number, true));
    }
    let plan = pool.run_cycle(&mut incremental);
    assert_eq!(plan.len(), 20);
    assert_eq!(to_decisions(&plan), reference::compute_matches(&pool));
}
