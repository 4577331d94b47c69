//! The scheduling rules, as tables of small pools and their expected matches.

use kuntur_classad::Ad;
use kuntur_config::Config;
use kuntur_fixtures::pool_builder::*;
use kuntur_matchmaker::Policy;
use kuntur_model::PendingReason;

#[test]
fn submitter_order_shares_the_pool() {
    let both = |pool: PoolBuilder| pool.jobs(99, "ana", "").jobs(99, "ben", "");
    let groups = "GROUP_NAMES = red, blue\nGROUP_QUOTA_red = 8\nGROUP_QUOTA_blue = 4\n";
    let tree = "GROUP_NAMES = a, a.x, a.y\nGROUP_QUOTA_DYNAMIC_a = 0.5\nGROUP_QUOTA_DYNAMIC_a.x = 0.75\nGROUP_QUOTA_DYNAMIC_a.y = 0.25\n";
    #[rustfmt::skip]
    let cases = [
        ("equal users get equal shares", both(pool("").slots(12)), "ana 6, ben 6"),
        ("twice the priority value gets half", both(pool("").slots(12).user("ben", "Priority = 1000")), "ana 8, ben 4"),
        ("an unused share is passed on by weight",
            pool("").slots(100).jobs(10, "ana", "").jobs(99, "ben", "").jobs(99, "cai", "").user("ben", "Priority = 1000").user("cai", "Priority = 2000"),
            "ana 10, ben 60, cai 30"),
        ("no slot is left over", both(pool("").slots(10)).jobs(99, "cai", ""), "ana 4, ben 3, cai 3"),
        ("current usage counts", both(pool("").slots(6).claimed(4, "ana", "")), "ana 1, ben 5"),
        ("cores count, not jobs", pool("").machine("n", 12, "", &[]).jobs(9, "ana", "RequestCpus = 3").jobs(9, "ben", ""), "ana 2, ben 6"),
        ("SLOT_WEIGHT decides what counts", pool("SLOT_WEIGHT = 1").machine("n", 12, "", &[]).jobs(9, "ana", "RequestCpus = 3").jobs(9, "ben", ""), "ana 3, ben 3"),
        ("a floor comes first", both(pool("").slots(6).user("ben", "Priority = 1e6; Floor = 4")), "ana 2, ben 4"),
        ("a ceiling leaves slots idle", pool("").slots(6).jobs(9, "ana", "").user("ana", "Ceiling = 2"), "ana 2"),
        ("nice users get only unused slots", pool("").slots(6).jobs(4, "ana", "").jobs(9, "nice-user.ben", ""), "ana 4, nice-user.ben 2"),
        ("a quota is a cap", pool(groups).slots(12).jobs(99, "blue.ana", ""), "blue.ana 4"),
        ("groups fill in proportion", pool(groups).slots(6).jobs(99, "blue.ana", "").jobs(99, "red.ben", ""), "blue.ana 2, red.ben 4"),
        ("a surplus is taken if accepted", pool(&format!("{groups}GROUP_ACCEPT_SURPLUS = true")).slots(12).jobs(99, "blue.ana", "").jobs(1, "red.ben", ""), "blue.ana 11, red.ben 1"),
        ("those in no group have the remaining quota", pool(groups).slots(15).jobs(99, "blue.ana", "").jobs(99, "red.ben", "").jobs(99, "cai", ""), "blue.ana 4, cai 3, red.ben 8"),
        ("a parent caps a child that accepts surplus", pool(&format!("{tree}GROUP_ACCEPT_SURPLUS_a.y = true")).slots(16).jobs(99, "a.y.ana", ""), "a.y.ana 8"),
        ("dynamic quotas nest", pool(tree).slots(16).jobs(99, "a.x.ana", "").jobs(99, "A.Y.ben", ""), "A.Y.ben 2, a.x.ana 6"),
        ("a tiny quota still runs one job", pool("GROUP_NAMES = a\nGROUP_QUOTA_DYNAMIC_a = 0.01").slots(48).jobs(9, "a.ana", ""), "a.ana 1"),
        ("oversubscribed quotas can be scaled down", pool(&format!("{groups}NEGOTIATOR_ALLOW_QUOTA_OVERSUBSCRIPTION = false")).slots(6).jobs(99, "red.ben", ""), "red.ben 4"),
        ("a limit is shared fairly too", pool("DB_LIMIT = 4").slots(12).jobs(9, "ana", r#"ConcurrencyLimits = "db""#).jobs(9, "ben", r#"ConcurrencyLimits = "DB""#), "ana 2, ben 2"),
        ("running jobs hold their units", pool("CONCURRENCY_LIMIT_DEFAULT_db = 5").slots(9).claimed(1, "ben", r#"ConcurrencyLimits = "db.x""#).jobs(9, "ana", r#"ConcurrencyLimits = "db.x:2""#), "ana 2"),
    ];
    for (rule, pool, expected) in cases {
        assert_eq!(pool.describe_shares(), expected, "{rule}");
    }
}

#[test]
fn job_order_slot_selection_and_partitioning() {
    #[rustfmt::skip]
    let cases = [
        ("higher job priority, then earlier submission",
            pool("").slots(3).jobs(1, "ana", "QDate = 2").jobs(1, "ana", "QDate = 1").jobs(1, "ana", "QDate = 3; JobPrio = 2147483647"),
            "3.0 on free000, 2.0 on free001, 1.0 on free002"),
        ("an unmatchable job blocks no other job", pool("").slots(1).jobs(1, "ana", "RequestCpus = 9").jobs(1, "ana", ""), "2.0 on free000"),
        ("Job Rank picks the slot", pool("").slot("a", "").slot("b", "Memory = 2048").jobs(1, "ana", "Rank = Memory"), "1.0 on b"),
        ("Machine Rank comes before it", pool("").slot("a", "Rank = 1").slot("b", "Memory = 2048").jobs(1, "ana", "Rank = Memory"), "1.0 on a"),
        ("the tightest fit comes last", pool("").slot("a", "Cpus = 4").slot("b", "Cpus = 2").jobs(1, "ana", ""), "1.0 on b"),
        ("keys are compared as f64", pool("").slot("a", "Speed = 16777216").slot("b", "Speed = 16777217").jobs(1, "ana", "Rank = Speed"), "1.0 on b"),
        ("names are compared bytewise", pool("").slot("a", "").slot("B", "").jobs(1, "ana", ""), "1.0 on B"),
        ("a partitionable slot is ranked again", pool("").machine("a", 3, "", &[]).machine("b", 2, "", &[]).jobs(3, "ana", "Rank = Cpus"), "1.0 on a, 1.1 on a, 1.2 on b"),
        ("memory is allocated in steps of 128", pool("").machine("a", 9, "Memory = 600", &[]).jobs(9, "ana", "RequestMemory = 129"), "1.0 on a, 1.1 on a"),
        ("but never more than is left", pool("").machine("a", 9, "Memory = 400", &[]).jobs(9, "ana", "RequestMemory = 129"), "1.0 on a, 1.1 on a"),
    ];
    for (rule, pool, expected) in cases {
        assert_eq!(pool.describe_matches(), expected, "{rule}");
    }
}

#[test]
fn preemption_selects_victims() {
    let with_budget = r#"DisruptionBudget = "web"; DisruptionMinRunning = 2"#;
    let suspending = format!("{RANK_BY_CLASS}; SuspendVictims = true; Memory = 128");
    let low = [
        ("a", 1, 0, "JobStart = 1"),
        ("b", 1, 0, "JobStart = 4"),
        ("c", 1, 0, "JobStart = 2"),
        ("d", 1, 0, "JobStart = 3"),
    ];
    #[rustfmt::skip]
    let cases = [
        ("preemption can be off", pool("NEGOTIATOR_CONSIDER_PREEMPTION = false").claimed(1, "low", RANK_BY_CLASS).jobs(1, "ana", "Class = 1"), ""),
        ("within a machine, jobs with a disruption budget go last",
            pool("").machine("n", 0, RANK_BY_CLASS, &[("a", 1, 0, "JobStart = 1"), ("b", 1, 0, with_budget)]).jobs(1, "ana", "Class = 1"), "1.0 on n evicts a"),
        ("least work lost", pool("").claimed(1, "new", &format!("{RANK_BY_CLASS}; JobStart = 900")).claimed(1, "aged", &format!("{RANK_BY_CLASS}; JobStart = 5")).jobs(1, "ana", "Class = 1"), "1.0 on new000 evicts new000"),
        ("a free slot beats any eviction", pool("").claimed(1, "low", RANK_BY_CLASS).slot("z", "Rank = -5").jobs(1, "ana", "Class = 9"), "1.0 on z"),
        ("a wide victim's spare capacity is used before another is evicted",
            pool("").machine("n1", 0, RANK_BY_CLASS, &[("a", 2, 0, "")]).machine("n2", 0, RANK_BY_CLASS, &[("b", 2, 0, "")]).jobs(2, "ana", "Class = 1"), "1.0 on n1 evicts a, 1.1 on n1"),
        ("nothing is started only to be evicted", pool("").slot("n", RANK_BY_CLASS).jobs(1, "ana", "Class = 0").jobs(1, "ben", "Class = 1"), "2.0 on n"),
        ("a displaced match's victims keep running if they are not needed",
            pool("").machine("n", 0, RANK_BY_CLASS, &low).jobs(1, "ana", "Class = 1; RequestCpus = 4").jobs(1, "ben", "Class = 2"), "2.0 on n evicts b"),
        ("but not those whose resources the preemptor's Requirements need",
            pool("").machine("n", 0, RANK_BY_CLASS, &low).jobs(1, "ana", "Class = 1; RequestCpus = 4").jobs(1, "ben", "Class = 2; Requirements = TARGET.Cpus >= 2"), "2.0 on n evicts b d"),
        ("one's own job goes if it is no more important", pool("").claimed(1, "ana", &format!("{RANK_BY_CLASS}; JobPrio = 0")).jobs(1, "ana", "Class = 1"), "1.0 on ana000 evicts ana000"),
        ("but not if it is", pool("").claimed(1, "ana", &format!("{RANK_BY_CLASS}; JobPrio = 1")).jobs(1, "ana", "Class = 1"), ""),
        ("nor if that is unknown", pool("").claimed(1, "ana", RANK_BY_CLASS).jobs(1, "ana", "Class = 1"), ""),
        ("a victim's units are credited", pool("DB_LIMIT = 1").claimed(1, "low", &format!(r#"{RANK_BY_CLASS}; ConcurrencyLimits = "db""#)).jobs(1, "ana", r#"Class = 1; ConcurrencyLimits = "db""#), "1.0 on low000 evicts low000"),
        ("but only to the job that waits for it",
            pool("DB_LIMIT = 1").claimed(1, "low", &format!(r#"{RANK_BY_CLASS}; ConcurrencyLimits = "db""#)).slot("z", "Start = TARGET.Class == 0")
                .jobs(1, "ana", "Class = 1").jobs(1, "ben", r#"Class = 0; ConcurrencyLimits = "db""#), "1.0 on low000 evicts low000"),
        ("the youngest is suspended", pool("").machine("n", 0, &suspending, &low).jobs(1, "ana", "Class = 1"), "1.0 on n evicts b"),
        ("a suspended job keeps its memory", pool("").machine("n", 0, &suspending, &low).jobs(1, "ana", "Class = 1; RequestMemory = 256"), ""),
    ];
    for (rule, pool, expected) in cases {
        assert_eq!(pool.describe_matches(), expected, "{rule}");
    }
}

#[test]
fn an_urgent_job_takes_an_empty_machine_before_it_suspends_anything() {
    let suspending = format!("{RANK_BY_CLASS}; SuspendVictims = true");
    for (busy, empty) in [("h1", "h2"), ("h2", "h1")] {
        for (count, cores) in [(1, 4), (4, 1)] {
            let with_busy = |pool: PoolBuilder| pool.machine(busy, 0, &suspending, &[("low", 4, 0, "")]);
            let with_empty = |pool: PoolBuilder| pool.machine(empty, 4, &suspending, &[]);
            for pool in [with_empty(with_busy(pool(""))), with_busy(with_empty(pool("")))] {
                let expected: Vec<_> = (0..count).map(|proc| format!("1.{proc} on {empty}")).collect();
                assert_eq!(
                    pool.jobs(count, "ana", &format!("Class = 9; RequestCpus = {cores}")).describe_matches(),
                    expected.join(", ")
                );
            }
        }
    }
}

#[test]
fn priority_preemption_is_stable() {
    let halves = format!(
        "{PRIORITY_PREEMPTION}\nGROUP_NAMES = a, b\nGROUP_QUOTA_a = 50\nGROUP_QUOTA_b = 50\nGROUP_ACCEPT_SURPLUS = true\n"
    );
    let full = |config: &str| pool(config).claimed(100, "ana", "").jobs(100, "ben", "");
    #[rustfmt::skip]
    let cases = [
        ("by default nobody is evicted", full(""), ""),
        ("the dead zone stops it short of half", full(PRIORITY_PREEMPTION), "ben 48"),
        ("with none it goes all the way", full(&format!("{PRIORITY_PREEMPTION}\nPREEMPTION_DEAD_ZONE = 0")), "ben 50"),
        ("borrowed quota is reclaimed in full", pool(&halves).claimed(100, "a.ana", "").jobs(100, "b.ben", ""), "b.ben 50"),
        ("a floor is kept", full(PRIORITY_PREEMPTION).user("ana", "Floor = 90"), "ben 10"),
        ("PREEMPTION_REQUIREMENTS sees both priorities", full("PREEMPTION_REQUIREMENTS = RemoteUserPrio > SubmitterUserPrio"), ""),
        ("and both groups", pool(&format!("{halves}PREEMPTION_REQUIREMENTS = RemoteGroupResourcesInUse > RemoteGroupQuota && SubmitterGroup == \"b\"")).claimed(100, "a.ana", "").jobs(9, "b.ben", ""), "b.ben 9"),
        ("the pool's evictions can be capped", full(&format!("{PRIORITY_PREEMPTION}\nPREEMPTION_MAX_SHARE_PER_MINUTE = 0.1")), "ben 10"),
        ("so can the part of an excess", full(&format!("{PRIORITY_PREEMPTION}\nPREEMPTION_RECLAIM_FRACTION = 0.04")), "ben 2"),
        ("a single slot does not thrash", pool(PRIORITY_PREEMPTION).claimed(1, "ana", "").jobs(1, "ben", ""), ""),
        ("a job that was evicted before is protected for a period", pool(PRIORITY_PREEMPTION).claimed(4, "ana", "SafeFromPriorityUntil = 100001").jobs(4, "ben", ""), ""),
        ("jobs with a higher Machine Rank are protected", pool(PRIORITY_PREEMPTION).claimed(4, "ana", "CurrentRank = 1").jobs(4, "ben", ""), ""),
    ];
    for (rule, pool, expected) in cases {
        assert_eq!(pool.describe_shares(), expected, "{rule}");
    }
}

#[test]
fn every_idle_job_has_a_pending_reason() {
    #[rustfmt::skip]
    let cases = [
        (pool("").slots(1).jobs(2, "ana", ""), PendingReason::NoCapacity),
        (pool("").machine("n", 1, "", &[("a", 1, 0, "")]).jobs(1, "ana", "RequestCpus = 2"), PendingReason::NoCapacity),
        (pool("").machine("n", 1, "", &[("a", 1, 0, "")]).jobs(1, "ana", "Requirements = Cpus >= 3"), PendingReason::NoSlotMatches),
        (pool("").jobs(1, "ana", ""), PendingReason::NoMachines),
        (pool("").slot("n", "Start = false").jobs(1, "ana", ""), PendingReason::NotAdmitted),
        (pool("").slot("n", r#"State = "Drained""#).slot("m", "Start = false").jobs(1, "ana", ""), PendingReason::OutOfService),
        (pool("DB_LIMIT = 1").slots(1).jobs(1, "ana", r#"ConcurrencyLimits = "db:2""#), PendingReason::TooLargeFor("the concurrency limit db, which is 1".into())),
        (pool("GROUP_NAMES = a").slots(1).jobs(1, "a.ana", ""), PendingReason::TooLargeFor("the quota of a, which is 0".into())),
        (pool(&format!("{PRIORITY_PREEMPTION}\nPREEMPTION_MAX_SHARE_PER_MINUTE = 0.1")).claimed(10, "low", "").jobs(2, "ana", ""), PendingReason::EvictionsPaused),
        (pool("DB_LIMIT = 1").slots(2).jobs(2, "ana", r#"ConcurrencyLimits = "db""#), PendingReason::LimitFull("db".into())),
        (pool("GROUP_NAMES = a\nGROUP_QUOTA_a = 3").slot("n", "Cpus = 4").slot("m", "Start = false").jobs(1, "a.ana", ""), PendingReason::QuotaFull("a".into())),
        (pool("").slots(2).jobs(2, "ana", "").user("ana", "Ceiling = 1"), PendingReason::AtCeiling),
        (pool("").slot("n", RANK_BY_CLASS).jobs(1, "ana", "Class = 0; JobPrio = 1").jobs(1, "ana", "Class = 1"), PendingReason::PriorityAgainstRank("n".into())),
    ];
    for (pool, expected) in cases {
        let reasons: Vec<_> = pool
            .negotiate()
            .pending
            .into_iter()
            .map(|reason| (reason.unmatched_count, reason.pending_reason))
            .collect();
        assert_eq!(reasons, [(1, Some(expected))]);
    }
}

#[test]
fn a_claim_is_reused_only_if_no_other_submitter_is_entitled_to_it() {
    let claimed_pool = |count| pool("").claimed(count, "ana", "").jobs(9, "ana", "");
    #[rustfmt::skip]
    let cases = [
        ("nobody else waits", claimed_pool(4), vec!["ana@pool"]),
        ("another submitter waits", claimed_pool(4).jobs(1, "ben", ""), vec![]),
        ("the other job could never run", claimed_pool(4).jobs(1, "ben", "RequestCpus = 2"), vec!["ana@pool"]),
        ("both have their share", claimed_pool(4).claimed(4, "ben", "").jobs(9, "ben", ""), vec!["ana@pool", "ben@pool"]),
        ("a ceiling has shrunk", claimed_pool(4).user("ana", "Ceiling = 3"), vec![]),
    ];
    for (rule, pool, expected) in cases {
        let allowed: Vec<_> = pool
            .negotiate()
            .matchmaker
            .list_reuse_permissions()
            .iter()
            .map(|reuse| reuse.submitter.to_string())
            .collect();
        assert_eq!(allowed, expected, "{rule}");
    }
}

#[test]
fn random_depends_on_the_job_and_the_slot_and_nothing_else() {
    let plan_with_random_rank = || pool("").slots(20).jobs(5, "ana", "Rank = random()").describe_matches();
    assert_eq!(plan_with_random_rank(), plan_with_random_rank());
    assert_ne!(plan_with_random_rank(), pool("").slots(20).jobs(5, "ana", "").describe_matches());
}

#[test]
fn an_invalid_group_tree_is_rejected() {
    for (config, expected_error) in [
        ("GROUP_NAMES = a.b", "not its parent, a"),
        ("GROUP_NAMES = a, A", "group a is listed more than once"),
        ("GROUP_NAMES = physics\nGROUP_QUOTA_phisics = 3", "no group phisics"),
        ("GROUP_NAMES = a\nGROUP_QUOTA_a = 3\nGROUP_QUOTA_DYNAMIC_a = 0.5", "also has a static quota"),
    ] {
        let error = Policy::new(&Config::parse(config).unwrap()).unwrap_err().to_string();
        assert!(error.contains(expected_error), "{error}");
    }
}

#[test]
fn a_match_backoff_ends_early_only_if_the_slot_policy_changes() {
    for (change, matches) in [("LoadAvg = 0.5", 0), ("PreemptInputs = {false}", 1), ("Requirements = Cpus > 0", 1)] {
        let pool = pool("").slot("a", "PreemptInputs = {TARGET.Big}").jobs(1, "ana", "");
        let slot = pool.slots[0].clone();
        let mut outcome = pool.negotiate();
        let matchmaker = &mut outcome.matchmaker;
        let refused = &outcome.matches[0];
        matchmaker.remove_claim(refused.claim);
        matchmaker.release_job(&refused.schedd, refused.job);
        matchmaker.record_rejection("a", refused.job_ad.clone(), NOW + 10, "PREEMPT holds".into());
        matchmaker.put_slot("a", change.parse::<Ad>().unwrap().with_base(slot.into()).into());
        assert_eq!(matchmaker.run_cycle(NOW, 0, &|name| outcome.priorities.get(name)).len(), matches, "{change}");
    }
}

#[test]
fn undefined_checks_merge_only_slots_with_equal_results() {
    for (rank, outlier) in [
        ("Tag =?= undefined", ""),
        ("Tag =?= undefined", "Tag = undefined"),
        ("Tag =?= undefined", "Tag = Missing"),
        ("(Tag =!= undefined) + Tag", "Tag = 99"),
        ("(Tag =!= undefined) + Twice", "Tag = 99"),
        ("(Tag =!= undefined) + Wish", "Tag = 99"),
    ] {
        let tagged = |pool: PoolBuilder, number| {
            pool.slot(&format!("a{number}"), &format!("Twice = 2 * Tag; Tag = {}", number % 3))
        };
        let pool = (0..60).fold(pool(""), tagged).slot("odd", &format!("Twice = 2 * Tag; {outlier}"));
        assert_eq!(
            pool.jobs(1, "ana", &format!("Wish = TARGET.Tag; Rank = {rank}")).describe_matches(),
            "1.0 on odd",
            "{rank}: {outlier}"
        );
    }
}
