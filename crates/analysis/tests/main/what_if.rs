//! Comparisons of two policies on one snapshot, and checks of inconsistent quotas.

use kuntur_analysis::replay::SimulatedPool;
use kuntur_analysis::{Comparison, Snapshot};
use kuntur_config::Config;
use kuntur_fixtures::pool_builder::{NOW, PRIORITY_PREEMPTION, PoolBuilder, pool};
use kuntur_matchmaker::check_config;

fn compare(PoolBuilder { config, slots, jobs, users }: PoolBuilder, line: &str) -> Comparison {
    let config = Config::parse(&config).unwrap();
    let other = config.reload_with_amendment(line, "test").unwrap();
    Snapshot { config, slots, jobs, users }.compare(&other, NOW, 0).unwrap()
}

/// Returns each submitter's weight and fair share, before and after.
fn list_allocations(comparison: &Comparison) -> Vec<(&str, [f64; 4])> {
    let rows = comparison
        .submitters
        .iter()
        .map(|submitter| (&*submitter.name, submitter.allocations.before, submitter.allocations.after));
    rows.map(|(name, before, after)| (name, [before.weight, after.weight, before.fair_share, after.fair_share]))
        .collect()
}

#[test]
fn preemption_lists_evictions_and_changes_no_fair_share() {
    let comparison = compare(pool("").claimed(4, "ana", r#"JobId = "7.0""#).jobs(3, "ben", ""), PRIORITY_PREEMPTION);
    assert_eq!(list_allocations(&comparison), [("ben@pool", [0.0, 2.0, 2.0, 2.0]), ("ana@pool", [4.0, 2.0, 2.0, 2.0])]);
    assert_eq!(
        [comparison.submitters[0].allocations.after.started, comparison.submitters[1].allocations.after.evicted],
        [2, 2]
    );
    assert_eq!([comparison.evictions.before.len(), comparison.evictions.after.len()], [0, 2]);
    let first = &comparison.evictions.after[0];
    assert_eq!((first.job.as_deref(), &*first.preempting_job, first.reason), (Some("7.0"), "1.0", "user priority"));
}

#[test]
fn a_new_default_factor_does_not_override_an_explicit_factor() {
    let users = pool("").user("ana", "PriorityFactor = 1000").user("ben", "PriorityFactor = 100");
    let comparison = compare(users.slots(8).jobs(8, "ana", "").jobs(8, "ben", ""), "DEFAULT_PRIO_FACTOR = 3000");
    assert_eq!(list_allocations(&comparison), [("ben@pool", [4.0, 6.0, 4.0, 6.0]), ("ana@pool", [4.0, 2.0, 4.0, 2.0])]);
}

#[test]
fn another_rank_places_jobs_elsewhere() {
    let two = pool("").slot("small", "").slot("big", "Memory = 4096").jobs(1, "ana", "");
    assert_eq!(compare(two, "NEGOTIATOR_POST_JOB_RANK = Memory").relocated_count, 1);
}

#[test]
fn knobs_without_effect_on_a_snapshot_are_listed_separately() {
    let lines = "START = false\nSLOT_WEIGHT = 2\nRESERVATION_WAIT = 5\nNEGOTIATOR.db_LIMIT = 1\nUID_DOMAIN = other\n\
        PREEMPTION_DEAD_ZONE = 0.1\nPRIORITY_HALFLIFE = 9";
    let comparison = compare(pool("").slot("one", "SlotWeight = Cpus").jobs(1, "ana", ""), lines);
    assert_eq!(comparison.changed_knobs, ["db_LIMIT"]);
    assert_eq!(
        comparison.unobservable_knobs,
        ["PRIORITY_HALFLIFE", "RESERVATION_WAIT", "SLOT_WEIGHT", "START", "UID_DOMAIN"]
    );
    assert_eq!(list_allocations(&comparison), [("ana@pool", [1.0; 4])]);
}

#[test]
fn quota_sums_are_checked() {
    let (static_knob, dynamic_knob) = ("GROUP_QUOTA_", "GROUP_QUOTA_DYNAMIC_");
    let allow_oversubscription = "NEGOTIATOR_ALLOW_QUOTA_OVERSUBSCRIPTION = true";
    let cases = [
        (format!("{static_knob}a.x = 4\n{static_knob}a.y = 6"), ""),
        (format!("{dynamic_knob}a.x = 0.7\n{dynamic_knob}a.y = 0.3"), ""),
        (format!("{static_knob}a.x = 8\n{static_knob}a.y = 6\n{allow_oversubscription}"), ""),
        (format!("{static_knob}a.x = 8\nGROUP_ACCEPT_SURPLUS_a.y = true"), ""),
        (
            format!("{static_knob}a.x = 8\n{static_knob}a.y = 6"),
            ":4: GROUP_QUOTA_a.y: the quotas of a.x (8), a.y (6) add up to 14",
        ),
        (format!("{dynamic_knob}a.x = 0.7\n{dynamic_knob}a.y = 0.6"), "add up to 1.3, which is more than 1"),
        (
            format!("{dynamic_knob}a.x = 0.5\n{static_knob}a.y = 10"),
            ":3: GROUP_QUOTA_DYNAMIC_a.x: no quota is left for this fraction",
        ),
        (format!("{static_knob}a.x = 8"), ":1: GROUP_NAMES: a.y has no quota"),
        (format!("{static_knob}a.z = 8"), "GROUP_NAMES has no group a.z"),
    ];
    for (lines, expected) in cases {
        let config = Config::parse(&format!("GROUP_NAMES = a, a.x, a.y\n{static_knob}a = 10\n{lines}")).unwrap();
        let messages: String = check_config(&config).iter().map(ToString::to_string).collect();
        assert!(messages.contains(expected) && messages.is_empty() == expected.is_empty(), "{lines} gave {messages:?}");
    }
}

#[test]
fn a_snapshot_with_a_factor_outside_the_range_is_refused() {
    let make_snapshot = |attributes| pool("").slots(1).user("ana", attributes).into_snapshot();
    let snapshot = make_snapshot("PriorityFactor = 1e308");
    let errors =
        [SimulatedPool::from_snapshot(&snapshot, snapshot.config.clone()).err(), snapshot.negotiate(NOW, 0).err()];
    for error in errors.map(Option::unwrap) {
        assert_eq!(
            format!("{error:#}"),
            "in users.ads: the PriorityFactor of ana@pool must be from 1 to 1e12, not 1e308"
        );
    }
    let error = make_snapshot("Priority = 1e308").negotiate(NOW, 0).err().unwrap();
    assert_eq!(format!("{error:#}"), "in users.ads: the Priority of ana@pool must be at most 1e24, not 1e308");
}
