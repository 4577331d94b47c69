//! Explanations of small pools with pending reasons from a real cycle, and clause counts on random pools.

use kuntur_analysis::explain::render::render_job;
use kuntur_analysis::explain::{AnalysisInput, JobExplainer, JobExplanation, SlotExplainer};
use kuntur_classad::{Ad, Context};
use kuntur_config::Config;
use kuntur_fixtures::generator::Generator;
use kuntur_fixtures::pool_builder::{NOW, PoolBuilder, parse_ad, pool};
use kuntur_model::JobId;

/// Runs a cycle on `pool`, and sets `WaitingReason` on each job that stays idle.
fn build_input(mut pool: PoolBuilder) -> AnalysisInput {
    for reason in pool.clone().negotiate().pending {
        let is_pending = |id: JobId| {
            id.cluster == reason.last_job.cluster
                && reason.last_job.proc.checked_sub(id.proc).is_some_and(|n| u64::from(n) < reason.unmatched_count)
        };
        for job in pool.jobs.iter_mut().filter(|job| JobId::from_ad(job).is_some_and(is_pending)) {
            job.set("WaitingReason", reason.pending_reason.as_ref().unwrap().to_string());
        }
    }
    let config = Config::parse(&pool.config).unwrap();
    AnalysisInput { config, slots: pool.slots, jobs: pool.jobs, users: pool.users, ..AnalysisInput::default() }
}

fn explain_last_job(input: &AnalysisInput) -> JobExplanation {
    JobExplainer::new(input, NOW).explain(input.jobs.last().unwrap())
}

fn list_findings(explanation: &JobExplanation) -> Vec<&str> {
    explanation.findings.iter().map(|finding| &*finding.text).collect()
}

fn build_mixed_pool() -> PoolBuilder {
    pool("ARCH = X86_64")
        .slot("big", r#"Memory = 65536; OpSys = "LINUX"; Speed = 3; Disk = 3670017; Arch = "X86_64""#)
        .slot("fast", r#"Memory = 2048; OpSys = "LINUX"; Speed = 9; HasMatlab = true"#)
        .slot("mac", r#"Memory = 4096; OpSys = "MACOS"; Speed = 5"#)
}

#[test]
fn a_job_that_matches_no_slot_gets_a_hint() {
    let cases = [
        ("TARGET.Memory >= 131072", "The largest slot has 64 GiB of memory, and the job asks for 128 GiB."),
        (
            "HasMatlab && 100000 < Memory",
            "The largest slot that meets its other clauses has 2 GiB of memory, and the job asks for over 100000 MiB.",
        ),
        ("Disk > 1e12", "The largest slot has 3670017 KiB (3.5 GiB) of disk"),
        ("Speed > 1e300", "The highest Speed of any slot is 9, and"),
        ("Speed < 2", "The lowest Speed of any slot is 3, and the job asks for under 2."),
        ("Speed == 6", "The nearest Speed of any slot is 5, and the job asks for exactly 6."),
        ("TARGET.HasMatlba", "No machine has the attribute HasMatlba; did you mean HasMatlab?"),
        ("TARGET.GPUs > 0", "No machine has the attribute GPUs."),
        (r#"OpSys == "Linxu""#, r#"On each slot, OpSys is "LINUX" or "MACOS"; did you mean "LINUX"?"#),
        ("OpSys == LINUX", r#"No machine has the attribute LINUX; did you mean the text "LINUX", in quotes?"#),
        (r#"!regex("a", OpSys)"#, "There is no function regex."),
        ("Memory >= MY.Need", "The job compares Memory with MY.Need, which is undefined, so no slot matches."),
        ("ProcId > 0", "The clause ProcId > 0 is false on any machine, since ProcId = 0."),
        ("Speed > 10 || Speed < 1", "No slot meets Speed > 10 || Speed < 1."),
        (
            "Speed > 1 && HasMatlab && Speed > 4 && Memory > 3000",
            "Some slots meet each of HasMatlab and Memory > 3000, but none meets them together.",
        ),
    ];
    for (requirements, detail) in cases {
        let summary = explain_last_job(&build_input(build_mixed_pool().jobs(
            1,
            "ana",
            &format!("Requirements = {requirements}"),
        )))
        .summary;
        let expected = format!("Job 1.0 waits: no machine in the pool matches it. {detail}");
        assert!(summary.starts_with(&expected), "{requirements}: {summary}");
    }
}

#[test]
fn clauses_are_counted_through_references_and_a_conflict_has_its_nearest_value() {
    let job = "Wish = Speed > 4 && HasMatlab; Requirements = Wish && Memory >= 4096";
    let matching = explain_last_job(&build_input(build_mixed_pool().jobs(1, "ana", job))).match_analysis.unwrap();
    let counts: Vec<_> = matching.clauses.iter().map(|clause| (clause.match_count, clause.cumulative_count)).collect();
    assert_eq!(counts, [(2, 2), (1, 1), (2, 0)]);
    assert_eq!(matching.conflicts, [[2, 3]]);
    assert_eq!(matching.clauses[2].hints[0].data["nearest"], 2048.0);
}

#[test]
fn each_clause_has_its_origin() {
    let cases = [
        (r#"Requirements = (Speed > 1 && Speed < 9) && (TARGET.Memory >= RequestMemory)"#, "user user submit"),
        (r#"Requirements = (TARGET.Arch == "X86_64") && (TARGET.OpSys == "LINUX")"#, "submit submit"),
        (r#"Requirements = (TARGET.Arch == "ppc64le") && (TARGET.OpSys == "LINUX")"#, "user submit"),
        ("Requirements = (Speed > 1) && (Speed < 9)", "user user"),
        (
            "Requirements = (Speed > 1) && TARGET.HasMatlab; Untransformed = [Requirements = Speed > 1]",
            "user transform",
        ),
    ];
    for (job, expected) in cases {
        let matching = explain_last_job(&build_input(build_mixed_pool().jobs(1, "ana", job))).match_analysis.unwrap();
        let sources: Vec<_> = matching.clauses.iter().map(|clause| clause.source.as_str()).collect();
        assert_eq!(sources.join(" "), expected, "{job}");
    }
    let job = "Requirements = Memory >= RequestMemory; RequestMemory = 99999; Untransformed = [RequestMemory = 1]";
    let matching = explain_last_job(&build_input(build_mixed_pool().jobs(1, "ana", job))).match_analysis.unwrap();
    assert_eq!(matching.clauses[0].hints[1].text, "A transform changed RequestMemory from 1 to 99999.");
}

#[test]
fn a_rejecting_machine_shows_the_failed_clause() {
    let desktop = r#"Idle = 12; Start = TARGET.Owner != "eve" && Idle > 900"#;
    let pool = pool("").slot("small", "Memory = 64").slot("desk1", desktop).slot("desk2", desktop).jobs(1, "ana", "");
    let explanation = explain_last_job(&build_input(pool));
    let detail = "On 2 slots it fails this clause of the START: Idle > 900 (for desk1, Idle = 12).";
    assert!(explanation.summary.ends_with(detail), "{}", explanation.summary);
    let size = &explanation.match_analysis.unwrap().rejections[1];
    assert_eq!(
        (size.count, size.in_start, size.values.join(", ")),
        (1, false, "TARGET.RequestMemory = 128, Memory = 64".into())
    );
}

#[test]
fn a_matching_job_gets_the_values_behind_its_pending_reason() {
    let account = |used: u32, attributes: &str| {
        format!("WeightedResourcesUsed = {used}; DueShare = 1; PoolWeight = 2; IdleJobs = 1; {attributes}")
    };
    let half_full = |config, claim_attributes| pool(config).claimed(1, "ana", claim_attributes).slots(1);
    let capacity = r#"MachineResources = "Cpus Memory"; TotalSlotCpus = 4; TotalSlotMemory = 4224"#;
    let gang = |members| format!("JobUniverse = 11; MinHosts = {members}; MaxHosts = {members}");
    let cases = [
        (
            pool("").claimed(2, "ana", "").user("ana", &account(2, "")).user("ben", &account(0, "")).jobs(1, "ana", ""),
            "are in use. The submitter ana@pool uses 2 of the pool's 2 cores, and their fair share is 1; ahead of them: ben@pool.",
        ),
        (
            half_full("", "").user("ana", &account(1, "Ceiling = 1")).jobs(1, "ana", ""),
            "its submitter's ceiling. The submitter uses 1 core(s), and their ceiling is 1.",
        ),
        (
            half_full("DB_LIMIT = 3", r#"ConcurrencyLimits = "db:2""#).jobs(1, "ana", r#"ConcurrencyLimits = "db:2""#),
            "is used up. The limit db has 2 of 3 in use, and the job needs 2.",
        ),
        (
            (pool("GROUP_NAMES = lab\nGROUP_QUOTA_lab = 1").claimed(1, "lab.ana", "").slots(1))
                .user("lab.ana", r#"AccountingGroup = "lab""#)
                .jobs(1, "ana", r#"AccountingGroup = "lab.ana""#),
            "the quota of lab. The group lab uses 1 core(s) of its quota of 1, and accepts no surplus.",
        ),
        (
            pool("").machine("node", 2, capacity, &[("node_1", 2, 0, "")]).jobs(1, "ana", &gang(3)),
            "It needs 3 members at once. By size alone, its slots have capacity for 2 now, and for 4 when empty.",
        ),
        (
            pool("").slots(2).jobs(1, "ana", &gang(3)),
            "It needs 3 members at once. By size alone, its slots have capacity for 2 now, and for 2 when empty.",
        ),
        (
            (pool("").claimed(1, "ana", r#"Rack = 1; JobLabels = "web""#).slot("near", "Rack = 1")).jobs(
                1,
                "ana",
                r#"AntiAffinity = "web:Rack""#,
            ),
            "the free slots. Its slots have 1 value of Rack, with a job labelled web in 1 of them.",
        ),
    ];
    for (pool, expected_suffix) in cases {
        let mut input = build_input(pool);
        input.limits.push(parse_ad(r#"Name = "db""#, "InUse = 2; Limit = 3"));
        input.groups.push(parse_ad(r#"Name = "lab""#, "WeightedResourcesUsed = 1; EffectiveQuota = 1"));
        let summary = explain_last_job(&input).summary;
        assert!(summary.ends_with(expected_suffix), "{summary}");
    }
}

#[test]
fn only_the_submitters_own_jobs_that_could_run_are_ahead_of_it() {
    let pool =
        (pool("").claimed(1, "eve", "ReservedForWideJob = true").jobs(2, "ana", "").jobs(1, "ana", "JobPrio = 5"))
            .jobs(1, "ana", "JobPrio = 9; Requirements = false")
            .jobs(1, "ana", "JobPrio = -1")
            .jobs(4, "ben", "")
            .jobs(1, "ana", "");
    let expected = [
        "Wide jobs have reserved 1 of its 1 matching slot.",
        "It is behind 3 waiting jobs of its own submitter, of which 2.0 goes first, with job priority 5.",
    ];
    assert_eq!(list_findings(&explain_last_job(&build_input(pool))), expected);
}

#[test]
fn newer_counts_do_not_override_the_pending_reason() {
    let job = r#"WaitingReason = "no machine in the pool matches it""#;
    let summary = explain_last_job(&build_input(pool("").slots(1).jobs(1, "ana", job))).summary;
    assert!(summary.starts_with("Job 1.0 waits: no machine in the pool matches it. The counts below were taken after"));
}

#[test]
fn a_job_that_has_run_shows_the_four_orderings() {
    let last =
        format!(r#"LastRemoteHost = "slot1_1@a"; NumVacates = 2; LastVacateTime = {}; VacateReason = "no""#, NOW - 300);
    let evicted = "It was evicted 2 times, last 5 min ago: no.";
    let placed = "By Machine Rank and then Job Rank, 1 of its 2 matching slots rank above its current slot.";
    let cases = [
        (
            format!(r#"JobStatus = 2; RemoteHost = "slot1_1@a"; JobCurrentStartDate = {}"#, NOW - 9),
            "runs on slot1_1@a, where it started 9 s ago.",
            placed,
            6.0,
        ),
        (
            format!(r#"JobStatus = 5; HoldReason = "later"; HoldReasonCode = 1; {last}"#),
            "is held with code 1/0: later.",
            evicted,
            7.0,
        ),
    ];
    for (job, summary, finding, machine_rank) in cases {
        let pool = (pool("").machine("slot1@a", 1, "Rank = 7", &[("slot1_1@a", 1, 6, "")]).slot("b", "Rank = 8"))
            .user("ana", "Priority = 750")
            .jobs(1, "ana", &format!("Rank = TARGET.Memory; JobPrio = -3; {job}"));
        let explanation = explain_last_job(&build_input(pool));
        assert_eq!(
            (&*explanation.summary, list_findings(&explanation)),
            (&*format!("Job 1.0 {summary}"), vec![finding])
        );
        let orderings: Vec<_> = explanation
            .orderings
            .iter()
            .map(|ordering| (ordering.name, ordering.value.unwrap(), ordering.better))
            .collect();
        let expected = [
            ("Machine Rank", machine_rank, "higher"),
            ("Job Rank", 4096.0, "higher"),
            ("User priority", 750.0, "lower"),
            ("Job priority", -3.0, "higher"),
        ];
        assert_eq!(orderings, expected);
    }
}

#[test]
fn the_line_about_similar_jobs_depends_on_the_status() {
    let cases = [
        (1, 1, "1 other job in its cluster is waiting for the same reason."),
        (2, 4, "4 other jobs in its cluster are also running."),
        (3, 1, "1 other job in its cluster has been removed for the same reason."),
        (4, 4, "4 other jobs in its cluster have ended with the same exit status."),
        (5, 4, "4 other jobs in its cluster are held for the same reason."),
    ];
    for (status, similar_job_count, expected) in cases {
        let explanation =
            JobExplainer::new(&AnalysisInput::default(), NOW).explain(&Ad::new().with("JobStatus", status));
        let paragraphs = render_job(&JobExplanation { similar_job_count, ..explanation });
        assert_eq!(paragraphs.last().unwrap(), &[expected]);
    }
}

#[test]
fn a_slot_explanation_gives_the_idle_reason_or_the_running_jobs() {
    let slot = |attributes| pool("DB_LIMIT = 1").slot("s", attributes);
    let limited = r#"ConcurrencyLimits = "db""#;
    let cases = [
        (slot(""), "is idle: no job waits."),
        (slot(r#"State = "Drained"; DrainReason = "new disk""#), "is idle: it is drained (new disk)."),
        (slot(r#"State = "Absent""#), "is idle: its machine is disconnected from the negotiator."),
        (slot(r#"State = "Owner""#), "is idle: it is in the Owner state (IS_OWNER is true)."),
        (
            slot("Idle = 3; Start = TARGET.Nice && Idle > 9"),
            "is idle: its START rejects every job, because of Idle > 9 (Idle = 3).",
        ),
        (
            slot(r#"Start = TARGET.Owner == "ben""#).jobs(2, "ana", ""),
            r#"is idle: it rejects all 2 waiting jobs, because of TARGET.Owner == "ben"."#,
        ),
        (
            slot("KeyboardIdle = 999; Start = KeybordIdle > 9").jobs(1, "ana", ""),
            "is idle: it rejects the only waiting job, because of KeybordIdle > 9. \
            Neither the slot nor any waiting job has the attribute KeybordIdle; did you mean KeyboardIdle?",
        ),
        (
            slot("Start = TARGET.RequestGpus > 0").jobs(2, "ana", ""),
            "is idle: it rejects all 2 waiting jobs, because of TARGET.RequestGpus > 0. \
            Neither the slot nor any waiting job has the attribute RequestGpus.",
        ),
        (
            slot("").jobs(1, "ana", "Requirements = TARGET.Cpus > 1"),
            "is idle: the waiting jobs that it accepts reject it, most often because of TARGET.Cpus > 1 (for job 1.0, TARGET.Cpus = 1).",
        ),
        (
            slot("").claimed(1, "ana", limited).jobs(2, "ana", limited),
            "is idle: 2 waiting jobs would fit, but for 2 of them the concurrency limit db is used up.",
        ),
        (slot(r#"State = "Claimed"; RemoteUser = "ana@pool"; JobId = "7.0""#), "runs job 7.0 of ana@pool."),
        (
            (pool("").machine(
                "s",
                1,
                r#"MachineResources = "Cpus"; TotalSlotCpus = 3"#,
                &[("a", 1, 0, ""), ("b", 1, 0, "")],
            ))
            .jobs(1, "ana", "RequestCpus = 2"),
            "runs 2 jobs, and accepts no more: its free resources are too small for the waiting jobs that it matches.",
        ),
    ];
    for (pool, summary) in cases {
        let input = build_input(pool);
        assert_eq!(SlotExplainer::new(&input, NOW).explain(&input.slots[0]).summary, format!("s {summary}"));
    }
}

#[test]
fn an_expensive_clause_is_evaluated_once_per_value_within_a_budget() {
    let expensive_clause = format!("size(join(\"\", {{{}}})) > Memory", vec!["Text"; 400].join(", "));
    let job = parse_ad(&format!("Requirements = {expensive_clause}"), "ClusterId = 1; ProcId = 0")
        .with("Text", "x".repeat(20_000));
    let explain = |memory: fn(i64) -> i64| {
        let slots = (0..2000).map(|n| parse_ad("Requirements = true", "").with("Memory", memory(n))).collect();
        let input = AnalysisInput { slots, ..AnalysisInput::default() };
        JobExplainer::new(&input, NOW).explain(&job)
    };
    assert_eq!(explain(|n| n % 3).match_analysis.unwrap().mutual_count, 2000);
    let over_budget = explain(|n| n);
    assert!(over_budget.match_analysis.is_none() && over_budget.findings[0].kind == "costly");
}

#[test]
fn counts_equal_unindexed_evaluation() {
    let mut partly_satisfied_count = 0;
    for seed in 0..60 {
        let pool = Generator::new(seed).generate_pool(25, 6);
        let slots: Vec<Ad> = pool.slots.values().filter(|slot| !slot.holds("DynamicSlot")).cloned().collect();
        let empty_slots: Vec<_> = slots.iter().cloned().map(kuntur_model::to_empty_slot_ad).collect();
        let input = AnalysisInput { config: pool.parse_config(), slots, ..AnalysisInput::default() };
        let explainer = JobExplainer::new(&input, pool.now);
        for (_, job) in pool.requests.values() {
            let count = |predicate: &dyn Fn(Context, Context) -> bool| {
                let build_context = |my, target, row| Context::new(my).target(target).at(pool.now).seeded(row);
                empty_slots
                    .iter()
                    .zip(0..)
                    .filter(|(slot, row)| predicate(build_context(job, slot, *row), build_context(slot, job, *row)))
                    .count()
            };
            let (matching, accepts) = (explainer.explain(job).match_analysis.unwrap(), |context: Context| {
                context.attribute("Requirements").holds()
            });
            let expected = [
                count(&|job, _| accepts(job)),
                count(&|_, slot| accepts(slot)),
                count(&|job, slot| accepts(job) && accepts(slot)),
            ];
            assert_eq!(
                [matching.accepted_count, matching.accepting_count, matching.mutual_count],
                expected,
                "seed {seed}: {job}"
            );
            for clause in &matching.clauses {
                assert_eq!(
                    clause.match_count,
                    count(&|job, _| job.evaluate(&clause.expr).holds()),
                    "seed {seed}: {}",
                    clause.expr
                );
                partly_satisfied_count += usize::from((1..empty_slots.len()).contains(&clause.match_count));
            }
        }
    }
    assert!(partly_satisfied_count > 50, "the pools are too strange to test anything");
}

#[test]
fn equivalent_jobs_of_different_clusters_share_one_match_analysis() {
    let mut pool = build_mixed_pool();
    for index in 0..40 {
        let requirements = "Requirements = TARGET.Memory >= MY.Needed; Rank = MY.Sign * TARGET.Speed";
        let attributes = format!("Needed = {}; Sign = {}; Unread = {index}", index % 5 * 2000, index % 2 * 2 - 1);
        pool = pool.jobs(1, "ana", &format!("{requirements}; {attributes}"));
    }
    let mut input = build_input(pool);
    for job in &mut input.jobs {
        job.set("WaitingReason", "the machines that match it are in use");
    }
    let explainer = JobExplainer::new(&input, NOW);
    let mut analyses = Vec::new();
    for job in &input.jobs {
        let explanation = explainer.explain(job);
        let uncached = JobExplainer::new(&input, NOW).explain(job);
        assert_eq!(serde_json::json!(explanation), serde_json::json!(uncached));
        analyses.extend(explanation.match_analysis);
    }
    let distinct: std::collections::HashSet<_> = analyses.iter().map(std::sync::Arc::as_ptr).collect();
    assert_eq!((analyses.len(), distinct.len()), (40, 10));
}

#[test]
fn a_rank_that_an_undefined_term_cancels_is_reported() {
    let rank = r#"Rank = (TARGET.Urgent =?= true) * 10 + (TARGET.Department == "physics") * 5"#;
    let corrected =
        r#"It would be 10 with `RANK = (TARGET.Urgent =?= true) * 10 + ((TARGET.Department == "physics") ?: 0) * 5`."#;
    let cases = [
        ("Urgent = true", Some(corrected)),
        (r#"Urgent = true; Department = "art""#, None),
        ("Urgent = false", None),
        ("Rank = 2 * (Speed + 1)", Some("It would be 2 with `rank = 2 * ((Speed ?: 0) + 1)`.")),
    ];
    for (attributes, expected) in cases {
        let mut input = build_input(pool("").slot("node", rank).jobs(1, "ana", ""));
        input.jobs[0].update(&parse_ad("Cpus = 1", attributes));
        let findings = explain_last_job(&input).findings;
        let finding = findings.iter().find(|finding| finding.kind == "undefined_rank");
        assert_eq!(finding.map(|finding| finding.text.split_once("). ").unwrap().1), expected, "{attributes}");
        let slot_findings = SlotExplainer::new(&input, NOW).explain(&input.slots[0]).findings;
        assert_eq!(slot_findings.iter().any(|finding| finding.kind == "undefined_rank"), expected == Some(corrected));
    }
}
