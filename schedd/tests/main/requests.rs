use std::collections::BTreeMap;

use kuntur_classad::Ad;
use kuntur_model::{ClaimId, JobId, PendingReason, StateMachine};
use kuntur_protocol::api::{JobAction, JobGroupsQuery, JobSelector};
use kuntur_protocol::messages::{NegotiatorToSchedd, RunOutcome};
use kuntur_schedd::Event;

use crate::fixture::*;

fn list_request_sizes(fixture: &Fixture) -> Vec<String> {
    fixture.requests.iter().map(|(last, (count, _))| format!("{count} to {last}")).collect()
}

#[test]
fn requests_split_and_merge() {
    let mut fixture = Fixture::new();
    fixture.submit(&[
        "Colour = 1",
        "Colour = 2",
        "",
        "RequestMemory = Need; Need = 1",
        "RequestMemory = Need; Need = 2",
    ]);
    assert_eq!(list_request_sizes(&fixture), ["3 to 1.2", "1 to 1.3", "1 to 1.4"]);
    fixture.apply_action("1.1", HOLD);
    assert_eq!(list_request_sizes(&fixture)[..2], ["1 to 1.0", "1 to 1.2"]);
    fixture.apply_action("1.1", RELEASE);
    assert_eq!(list_request_sizes(&fixture)[0], "3 to 1.2");
    fixture.fetch_job(1, "1.0");
    fixture.send_from_startd(create_ended(
        1,
        create_run_id("1.0", 1),
        RunOutcome::Evicted { reason: String::new(), preemption_reason: None },
    ));
    assert_eq!(list_request_sizes(&fixture)[0], "3 to 1.2", "an evicted job keeps its queue position");
    fixture.set_significant_attributes(&["Colour"]);
    assert_eq!(list_request_sizes(&fixture), ["1 to 1.0", "1 to 1.1", "3 to 1.4"]);
}

#[test]
fn every_idle_job_has_a_waiting_reason() {
    let mut fixture = Fixture::new();
    fixture.submit(&["RequestMemory = 9999", ""]);
    let assert_reasons = |fixture: &Fixture, expected: [&str; 2]| {
        let reasons = fixture.query_queue("WaitingReason");
        assert_eq!(reasons.len(), expected.len(), "{reasons:?}");
        for (reason, expected) in reasons.iter().zip(expected) {
            assert!(reason.contains(expected), "expected {expected:?} in: {reason}");
        }
    };
    fixture.send_cycle_result_for(fixture.sequence_number - 1, &[]);
    assert_reasons(&fixture, ["not considered", "not considered"]);
    fixture.send_cycle_result(&[("1.0", PendingReason::NoSlotMatches)]);
    assert_reasons(&fixture, ["no machine", "matched"]);
    let progress = fixture.schedd.get_progress(1).unwrap();
    assert_eq!(
        (progress.idle, progress.unmatchable, progress.pending_reason),
        (2, 1, Some(PendingReason::NoSlotMatches))
    );
    fixture.apply_action("1.0", JobAction::SetPriority(1));
    fixture.send_cycle_result_for(fixture.sequence_number - 1, &[("1.0", PendingReason::NoCapacity)]);
    assert_reasons(&fixture, ["not considered", "matched"]);
    fixture.send_cycle_result(&[]);
    assert_reasons(&fixture, ["in use", "matched"]);
    fixture.schedd.handle(Event::Negotiator(kuntur_protocol::messages::LinkEvent::Closed), fixture.now);
    assert_reasons(&fixture, ["no negotiator"; 2]);
}

fn run_random_step(fixture: &mut Fixture, random: &mut fastrand::Rng, claim: u64) {
    let job =
        random.choice(fixture.list_jobs()).map_or(parse_job_id("1.0"), |job| JobId::from_ad(&job).unwrap()).to_string();
    let running = random.choice(fixture.schedd.runs().collect::<Vec<_>>());
    let job_templates = ["", "", "", "", "RequestMemory = 256", "JobPrio = 1", "JobStatus = 5", "Colour = 1"];
    let actions = [HOLD, RELEASE, RELEASE, REMOVE, JobAction::SetPriority(0), JobAction::ShiftPriority(1)];
    let outcomes = [RunOutcome::Exited(0), RunOutcome::Evicted { reason: String::new(), preemption_reason: None }];
    match (random.u8(..20), running) {
        (0..2, _) => {
            _ = fixture.submit(&(0..random.u8(1..9)).map(|_| job_templates[random.usize(..8)]).collect::<Vec<_>>())
        }
        (2..8, _) => _ = fixture.apply_action_as(&create_user("ana"), &job, random.choice(actions).unwrap()),
        (8..12, Some((ClaimId(claim), run))) => {
            _ = fixture.send_from_startd(create_ended(claim, run, random.choice(outcomes).unwrap()))
        }
        (12, Some((claim, _))) => fixture.send_from_negotiator(NegotiatorToSchedd::ClaimGone(claim)),
        (13, _) => fixture.restart(),
        (14, _) => fixture
            .set_significant_attributes(&["RequestMemory", random.choice(["Colour", "ProcId", "Nothing"]).unwrap()]),
        (15, _) => fixture.send_cycle_result(&[(&job, PendingReason::NoSlotMatches)]),
        _ => _ = fixture.fetch_job(claim, &job),
    }
}

#[test]
fn the_advertised_requests_are_always_the_idle_jobs() {
    const COMPARED: &str = "JobPrio RequestMemory QDate Owner";
    let mut compared_job_count = 0;
    for seed in 0..12 {
        let mut fixture = Fixture::new();
        let mut random = fastrand::Rng::with_seed(seed);
        for step in 0..150 {
            run_random_step(&mut fixture, &mut random, step);
            fixture.advance_time(1);
            let jobs = fixture.list_jobs().into_iter().map(|job| (JobId::from_ad(&job).unwrap(), job));
            let idle = jobs.filter(|(id, job)| {
                format_values(job, "JobStatus") == "1" && fixture.schedd.runs().all(|(_, run)| run.job != *id)
            });
            let advertised = fixture.requests.iter().flat_map(|(last, (count, ad))| {
                (last.proc + 1 - count..=last.proc).map(|proc| (JobId { proc, ..*last }, format_values(ad, COMPARED)))
            });
            let idle: Vec<_> = idle.map(|(id, job)| (id, format_values(&job, COMPARED))).collect();
            compared_job_count += idle.len();
            assert_eq!(advertised.collect::<Vec<_>>(), idle, "seed {seed}, step {step}");
            assert!(
                fixture.schedd.runs().map(|(claim, _)| claim).eq(fixture.claims.clone()),
                "seed {seed}, step {step}"
            );
        }
    }
    assert!(compared_job_count > 1000, "only {compared_job_count} idle jobs were compared");
}

/// Returns the group ads of all pages, and the page count.
fn list_groups(fixture: &Fixture, query: &JobGroupsQuery, page_size: usize) -> (Vec<Ad>, usize) {
    let mut groups = Vec::new();
    let mut page_count = 0;
    let mut next_id = Some(parse_job_id("0.0"));
    while let Some(start_id) = next_id {
        let page = fixture.schedd.list_job_ranges(query, start_id, page_size);
        next_id = page.next_id;
        groups.extend(page.into_group_ads(&create_user("ana")));
        page_count += 1;
    }
    (groups, page_count)
}

#[test]
fn job_groups_always_agree_with_the_job_listing() {
    const KEY: &str = "ClusterId JobBatchName JobStatus WaitingReason HoldReason";
    let query = JobGroupsQuery { selectors: vec![JobSelector::Owner("ana".into())], by_cluster: true };
    let mut merged_job_count = 0;
    for seed in 0..6 {
        let mut fixture = Fixture::new();
        let mut random = fastrand::Rng::with_seed(seed);
        for step in 0..150 {
            run_random_step(&mut fixture, &mut random, step);
            if let Some(job) = random.choice(fixture.list_jobs()).filter(|_| step % 5 == 0) {
                let name = random.choice([r#""sweep""#, "string(ProcId % 2)"]).unwrap();
                let id = JobId::from_ad(&job).unwrap().to_string();
                fixture.apply_action_as(&create_user("ana"), &id, create_edit(&format!("JobBatchName = {name}")));
            }
            // For each key: the first `ProcId`, the last `ProcId` and the job count.
            let summarize = |ads: &[Ad]| {
                let mut summary = BTreeMap::new();
                for ad in ads {
                    let first_proc = ad.int("ProcId").unwrap();
                    let entry = summary.entry(format_values(ad, KEY)).or_insert((first_proc, 0, 0));
                    entry.1 = ad.int("LastProcId").unwrap_or(first_proc).max(entry.1);
                    entry.2 += ad.int("JobCount").unwrap_or(1);
                }
                summary
            };
            let jobs = fixture.list_jobs();
            let (groups, _) = list_groups(&fixture, &query, random.usize(1..20));
            assert_eq!(summarize(&groups), summarize(&jobs), "seed {seed}, step {step}");
            merged_job_count += jobs.len() - groups.len();
        }
    }
    assert!(merged_job_count > 100, "only {merged_job_count} jobs were merged into a group");
}

#[test]
fn a_summary_reads_one_job_per_range_of_similar_jobs() {
    let mut fixture = Fixture::new();
    fixture.submit(&[""; 500]);
    fixture.submit(&["JobStatus = 5"; 500]);
    let count_ranges = |fixture: &Fixture| list_groups(fixture, &JobGroupsQuery::default(), 1).1;
    assert_eq!(count_ranges(&fixture), 2);
    fixture.apply_action("1.100", HOLD);
    assert_eq!(count_ranges(&fixture), 4);
    fixture.apply_action("1.100", RELEASE);
    fixture.apply_action("2.0", REMOVE);
    assert_eq!(count_ranges(&fixture), 2);
    let (groups, _) = list_groups(&fixture, &JobGroupsQuery::default(), 100);
    assert!(groups.iter().map(|group| format_values(group, "JobStatus JobCount")).eq(["1 500", "5 499"]));
}

#[test]
fn consecutive_new_jobs_are_summarized_with_their_own_ages() {
    let mut fixture = Fixture::new();
    fixture.submit(&["", ""]);
    fixture.apply_action("1.0", HOLD);
    fixture.apply_action("1.1", HOLD);
    fixture.apply_action("1.0", JobAction::Release { reason: None });
    fixture.advance_time(100);
    fixture.apply_action("1.1", JobAction::Release { reason: None });
    let (groups, _) = list_groups(&fixture, &JobGroupsQuery::default(), 10);
    let summaries: Vec<_> = groups.iter().map(|group| format_values(group, "ProcId EnteredCurrentStatus")).collect();
    assert_eq!(summaries, fixture.query_queue("ProcId EnteredCurrentStatus"));
}
