//! Gang matching, and reservations for wide jobs within one cycle.

use std::collections::BTreeMap;

use kuntur_fixtures::pool_builder::*;
use kuntur_model::{PendingReason, ReservationInfo};

fn build_gang_attributes(min_size: u32, max_size: u32, attributes: &str) -> String {
    format!("JobUniverse = 11; MinHosts = {min_size}; MaxHosts = {max_size}; {attributes}")
}

/// Describes each job's member count on each host, like `1.0 a 4, 1.0 b 2`.
fn describe_placement(pool: PoolBuilder) -> String {
    let mut counts = BTreeMap::<_, u32>::new();
    for new_match in pool.negotiate().matches {
        *counts.entry((new_match.job, new_match.slot.rsplit('@').next().unwrap().to_owned())).or_default() += 1;
    }
    counts.iter().map(|((job, host), count)| format!("{job} {host} {count}")).collect::<Vec<_>>().join(", ")
}

fn get_pending_reasons(pool: PoolBuilder) -> Vec<PendingReason> {
    pool.negotiate().pending.into_iter().filter_map(|reason| reason.pending_reason).collect()
}

#[test]
fn gangs_are_matched_atomically() {
    let four = build_gang_attributes(4, 4, "");
    let claimed_pool = |count| pool("").claimed(count, "low", RANK_BY_CLASS);
    let high = build_gang_attributes(4, 4, "Class = 1");
    #[rustfmt::skip]
    let cases = [
        ("of two gangs of 4 on 6 slots one runs", pool("").slots(6).jobs(1, "ana", &four).jobs(1, "ben", &four), "ana 4"),
        ("the other holds nothing", pool("").slots(6).jobs(2, "ana", &four).jobs(9, "ana", ""), "ana 6"),
        ("it takes what there is above its minimum size", pool("").slots(6).jobs(1, "ana", &build_gang_attributes(2, 9, "")), "ana 6"),
        ("and is charged for all", pool("").slots(9).jobs(1, "ana", &four).jobs(9, "ana", "").jobs(9, "ben", ""), "ana 5, ben 4"),
        ("a quota of 3 rejects the whole gang", pool("GROUP_NAMES = g\nGROUP_QUOTA_g = 3").slots(6).jobs(1, "g.ana", &four), ""),
        ("each member takes its units", pool("DB_LIMIT = 5").slots(9).jobs(2, "ana", &build_gang_attributes(3, 3, r#"ConcurrencyLimits = "db""#)), "ana 3"),
        ("it evicts nobody for 3 slots", claimed_pool(3).jobs(1, "ana", &high), ""),
        ("but does for 4", claimed_pool(3).slots(1).jobs(1, "ana", &high), "ana 4"),
        ("and only to reach its minimum size", claimed_pool(9).slots(1).jobs(1, "ana", &build_gang_attributes(3, 9, "Class = 1")), "ana 3"),
        ("user priority counts all of it", pool(PRIORITY_PREEMPTION).claimed(6, "ben", "").jobs(1, "ana", &four).jobs(1, "ana", &build_gang_attributes(3, 3, "")), "ana 3"),
        ("the cap on evictions too", pool("PREEMPTION_MAX_SHARE_PER_MINUTE = 0.5").claimed(8, "low", RANK_BY_CLASS).jobs(1, "ana", "Class = 1").jobs(1, "ana", &high), "ana 1"),
        ("a displaced member cancels its gang", pool("").slots(3).slot("x", RANK_BY_CLASS).jobs(1, "ana", &four).jobs(1, "ben", "Class = 1"), "ben 1"),
    ];
    for (rule, pool, expected) in cases {
        assert_eq!(pool.describe_shares(), expected, "{rule}");
    }
    let one_victim = pool("").machine("n", 0, RANK_BY_CLASS, &[("big", 2, 0, "")]).jobs(
        1,
        "ana",
        &build_gang_attributes(2, 2, "Class = 1"),
    );
    assert_eq!(one_victim.describe_matches(), "1.0 on n evicts big, 1.0 on n");
    let members =
        pool("").slots(3).jobs(1, "ben", "").jobs(1, "cai", &build_gang_attributes(2, 2, "")).negotiate().matches;
    let members_by_index: Vec<_> = members
        .iter()
        .map(|new_match| new_match.member.map(|member| (member.first_claim, member.index, member.member_count)))
        .collect();
    assert_eq!(members_by_index, [None, Some((members[1].claim, 0, 2)), Some((members[1].claim, 1, 2))]);
}

#[test]
fn a_restarted_gang_evicts_only_what_all_its_machines_rank_lower() {
    let plan = |attributes| {
        pool("")
            .slots(1)
            .claimed(1, "low", RANK_BY_CLASS)
            .jobs(1, "ana", &build_gang_attributes(2, 2, attributes))
            .describe_matches()
    };
    assert_eq!(plan("Class = 1"), "1.0 on free000, 1.0 on low000 evicts low000");
    assert_eq!(plan("Class = 1; NumGangRestarts = 1"), "");
}

#[test]
fn a_victim_is_weighted_with_its_whole_gang() {
    let member = format!("JobUniverse = 11; GangSize = 6; {RANK_BY_CLASS}");
    let claimed_pool = || pool(PRIORITY_PREEMPTION).claimed(6, "ben", &member);
    assert_eq!(
        claimed_pool().jobs(1, "ana", "Class = 0").describe_matches(),
        "",
        "ben would be left with less than ana"
    );
    let with_single_job = claimed_pool().claimed(1, "cai", &format!("JobStart = 0; {RANK_BY_CLASS}"));
    assert_eq!(with_single_job.jobs(1, "ana", "Class = 1").describe_matches(), "1.0 on cai000 evicts cai000");
}

#[test]
fn allocation_rules() {
    let partitionable_pool = ["a", "b", "c"].into_iter().fold(pool(""), |pool, host| pool.machine(host, 4, "", &[]));
    let static_pool =
        (0..12).fold(pool(""), |pool, n| pool.slot(&format!("slot{}@{}", n / 3, ["a", "b", "c"][n % 3]), ""));
    let cases = [
        ("fill_up", 6, 6, "1.0 a 4, 1.0 b 2"),
        ("round_robin", 6, 6, "1.0 a 2, 1.0 b 2, 1.0 c 2"),
        ("one_host", 6, 6, ""),
        ("one_host", 2, 6, "1.0 a 4"),
        ("3", 6, 6, "1.0 a 3, 1.0 b 3"),
        ("3", 2, 8, "1.0 a 3, 1.0 b 3"),
        ("2", 8, 8, ""),
    ];
    for (pool, (rule, min_size, max_size, expected)) in
        [partitionable_pool, static_pool].iter().flat_map(|pool| cases.map(|case| (pool, case)))
    {
        let job = build_gang_attributes(min_size, max_size, &format!("AllocationRule = {rule:?}"));
        assert_eq!(describe_placement(pool.clone().jobs(1, "ana", &job)), expected, "{rule}");
    }
    let tight = pool("").machine("a", 2, "", &[]).machine("b", 9, "Memory = 256", &[]).machine("c", 20, "", &[]);
    assert_eq!(
        describe_placement(tight.jobs(1, "ana", &build_gang_attributes(3, 3, r#"AllocationRule = "one_host""#))),
        "1.0 c 3"
    );
}

#[test]
fn a_gang_has_a_pending_reason() {
    let four = build_gang_attributes(4, 4, "");
    assert_eq!(
        get_pending_reasons(pool("").slots(3).claimed(1, "ben", "").jobs(1, "ana", &four)),
        [PendingReason::NoGangCapacity(4)]
    );
    assert_eq!(get_pending_reasons(pool("").slots(3).jobs(1, "ana", &four)), [PendingReason::GangTooLarge(4)]);
    let with_anti_affinity = build_gang_attributes(2, 2, r#"JobLabels = "w"; AntiAffinity = "w""#);
    assert_eq!(
        get_pending_reasons(pool("").machine("n", 8, "", &[]).jobs(1, "ana", &with_anti_affinity)),
        [PendingReason::GangTooLarge(2)]
    );
    let needs_three_cores = build_gang_attributes(3, 3, "Requirements = TARGET.Cpus >= 3");
    assert_eq!(
        get_pending_reasons(pool("").machine("n", 4, "", &[]).jobs(1, "ana", &needs_three_cores)),
        [PendingReason::GangTooLarge(3)]
    );
    let limited = |count| {
        pool("DB_LIMIT = 4").slots(9).jobs(count, "ana", &build_gang_attributes(3, 5, r#"ConcurrencyLimits = "db""#))
    };
    assert_eq!(get_pending_reasons(limited(2)), [PendingReason::LimitFull("db".into())]);
    let capped = pool("").slots(9).user("ana", "Ceiling = 3").jobs(1, "ana", &four);
    assert!(matches!(&get_pending_reasons(capped)[..], [PendingReason::TooLargeFor(_)]));
}

#[test]
fn backfill_and_wide_jobs() {
    let minutes = |count: u32| format!("AllowedExecuteDuration = {}", count * 60);
    let queue = |config: &str, busy: &str| {
        let nodes = pool(config).slots(2).claimed(2, "old", &format!("JobStart = {NOW}; {busy}"));
        nodes
            .jobs(1, "ana", &build_gang_attributes(4, 4, ""))
            .jobs(1, "ana", &build_gang_attributes(2, 2, &minutes(200)))
            .jobs(1, "ana", &build_gang_attributes(2, 2, &minutes(60)))
    };
    let no_wait = "RESERVATION_WAIT = 0";
    assert_eq!(queue(no_wait, &minutes(100)).describe_matches(), "3.0 on free000, 3.0 on free001");
    assert_eq!(queue(no_wait, "").describe_matches(), "", "without time limits no job can backfill");
    assert_eq!(
        queue("", &minutes(100)).describe_matches(),
        "2.0 on free000, 2.0 on free001",
        "a snapshot has no clock"
    );
    let reasons = get_pending_reasons(queue(no_wait, &minutes(100)));
    let PendingReason::Reserved(reserved) = &reasons[0] else { panic!("{reasons:?}") };
    assert!(matches!(**reserved, ReservationInfo { count: 4, start, .. } if start == Some(NOW + 6000)), "{reserved}");
}

#[test]
fn a_starved_submitter_reserves_machines() {
    let two_machines = |config: &str, a: &str, b: &str| {
        let config = format!("RESERVATION_WAIT = 0\n{config}");
        pool(&config).machine("a", 1, "", &[("x", 3, 0, a)]).machine("b", 2, "", &[("y", 2, 0, b)])
    };
    let wide_then_small = |pool: PoolBuilder| pool.jobs(1, "ana", "RequestCpus = 4").jobs(9, "ana", "");
    let limit = |seconds: u32| format!("JobStart = {NOW}; AllowedExecuteDuration = {seconds}");
    let competing_submitters = |priority: u32| {
        two_machines("", "", "")
            .user("ben", &format!("Priority = {priority}"))
            .jobs(1, "ana", "RequestCpus = 4")
            .jobs(9, "ben", "")
    };
    let two_wide = |priority: u32| {
        let pool = two_machines("RESERVATION_MAX_SHARE = 1", "", "")
            .claimed(7, "ben", "")
            .user("ben", &format!("Priority = {priority}"));
        pool.user("ana", "Priority = 100").jobs(2, "ana", "RequestCpus = 4").jobs(9, "ben", "")
    };
    let both_wide =
        |config| wide_then_small(two_machines(config, "", "")).jobs(1, "ben", "RequestCpus = 4").jobs(9, "ben", "");
    #[rustfmt::skip]
    let cases = [
        ("the machine with the least usage to free", wide_then_small(two_machines("", "", "")), "2.0 on a"),
        ("or that frees up first", wide_then_small(two_machines("", &limit(10), &limit(20))), "2.0 on b, 2.1 on b"),
        ("not while its weight would put it behind", competing_submitters(500), "2.0 on a, 2.1 on b, 2.2 on b"),
        ("but once it would not", competing_submitters(2000), "2.0 on a"),
        ("not for a job that could never run", two_machines("", "", "").jobs(1, "ana", "RequestCpus = 5").jobs(1, "ana", ""), "2.0 on a"),
        ("nor for one that a cap blocks", wide_then_small(two_machines("", "", "")).user("ana", "Ceiling = 3"), "2.0 on a, 2.1 on b, 2.2 on b"),
        ("one for each job that the deficit covers", two_wide(200), ""),
        ("but no more", two_wide(100), "2.0 on a"),
        ("a second reservation must be within the share", both_wide(""), "4.0 on a"),
        ("and then is made", both_wide("RESERVATION_MAX_SHARE = 1\nRESERVATION_JOB_ORDER_MAX_SHARE = 1"), ""),
        ("unless it is only for job order", both_wide("RESERVATION_MAX_SHARE = 1"), "4.0 on a"),
    ];
    for (rule, pool, expected) in cases {
        assert_eq!(pool.describe_matches(), expected, "{rule}");
    }
    let owned = pool("RESERVATION_WAIT = 0").machine("a", 2, RANK_BY_CLASS, &[("x", 2, 0, "")]);
    let queue =
        owned.jobs(1, "ana", "RequestCpus = 4; Class = 0").jobs(1, "ana", "Class = 0").jobs(1, "ana", "Class = 1");
    assert_eq!(queue.clone().describe_matches(), "3.0 on a", "Machine Rank overrides a reservation");
    assert_eq!(get_pending_reasons(queue)[1], PendingReason::ReservedForOther("a".into()));
}

#[test]
fn only_a_limit_that_cannot_grow_lets_a_job_backfill() {
    let busy = format!("JobStart = {NOW}; AllowedExecuteDuration = 600");
    let queue =
        pool("RESERVATION_WAIT = 0").machine("a", 1, "", &[("x", 1, 0, &busy)]).jobs(1, "ana", "RequestCpus = 2");
    let plan = |limit| {
        queue.clone().jobs(1, "ana", &format!("JobStatus = 1; AllowedExecuteDuration = {limit}")).describe_matches()
    };
    assert_eq!(plan("5 * 60"), "2.0 on a");
    assert_eq!(plan("JobStatus == 1 ? 300 : 86400"), "");
}

#[test]
fn a_gang_with_self_affinity_gets_a_domain_that_fits_all_members() {
    let racks = |config: &str, machines: &[(&str, u32, u32)]| {
        machines.iter().fold(pool(config), |pool, (name, free, busy)| {
            let running = [(&*format!("{name}_1"), *busy, 0, "")];
            pool.machine(name, *free, &format!("Rack = {:?}", &name[..1]), &running[..usize::from(*busy > 0)])
        })
    };
    let with_affinity = |size| build_gang_attributes(size, size, r#"JobLabels = "mpi"; Affinity = "mpi:Rack""#);
    let uneven = || racks("", &[("a1", 1, 0), ("b1", 2, 0), ("b2", 2, 0)]);
    assert_eq!(describe_placement(uneven().jobs(1, "ana", &with_affinity(4))), "1.0 b1 2, 1.0 b2 2");
    assert_eq!(get_pending_reasons(uneven().jobs(1, "ana", &with_affinity(5))), [PendingReason::GangTooLarge(5)]);
    assert_eq!(
        describe_placement(racks("", &[("a@h", 1, 0), ("b@h", 2, 0)]).jobs(1, "ana", &with_affinity(2))),
        "1.0 h 2"
    );
    let busy = racks("RESERVATION_WAIT = 0", &[("a1", 2, 0), ("b1", 1, 1), ("b2", 1, 1)]);
    assert_eq!(describe_placement(busy.jobs(1, "ana", &with_affinity(4)).jobs(9, "ana", "")), "2.0 a1 1, 2.1 a1 1");
}
