//! Each example, run by the command in its README.

use std::fs;

use crate::harness::{TestDirectory, assert_contains};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples");

fn run_example(example: &str) -> String {
    let directory = TestDirectory::new();
    directory.run_ok(&format!("cp -r '{EXAMPLES}' examples"));
    let readme = directory.read(&format!("examples/{example}/README.md"));
    let command = readme.lines().skip_while(|line| *line != "```sh").nth(1).unwrap();
    let output = directory.run_ok(&command.replace("cargo run --release --", "kuntur"));
    assert_eq!(fs::read_dir(directory.path("tmp")).unwrap().count(), 0, "a temporary pool was left behind");
    output
}

/// Returns each job's slot and the line that it printed, in order of completion.
fn parse_placements(output: &str) -> Vec<(&str, &str)> {
    let slots: Vec<_> =
        output.lines().filter_map(|line| Some(line.split_once(" succeeded on ")?.1.split_once('@')?.0)).collect();
    let printed_lines: Vec<_> = output.lines().filter_map(|line| line.strip_prefix("    ")).collect();
    assert_eq!(slots.len(), printed_lines.len(), "{output}");
    slots.into_iter().zip(printed_lines).collect()
}

fn parse_sorted_placements(output: &str) -> Vec<(&str, &str)> {
    let mut placements = parse_placements(output);
    placements.sort();
    placements
}

#[test]
fn hello_shows_what_its_jobs_printed() {
    let output = run_example("hello");
    for expected in ["Hello from job 1.0", "Hello from job 1.1", "Hello from job 1.2", "3 jobs succeeded."] {
        assert_contains(&output, expected);
    }
}

#[test]
fn the_workflow_adds_up_its_nodes_results() {
    assert_eq!(run_example("workflow"), "4 nodes succeeded.\n3245\n");
}

#[test]
fn machine_rank_comes_before_job_rank() {
    assert_eq!(
        parse_sorted_placements(&run_example("machine-rank")),
        [("slot1", "a physics job"), ("slot2", "a biology job")]
    );
}

#[test]
fn job_rank_picks_the_slot() {
    assert_eq!(
        parse_sorted_placements(&run_example("job-rank")),
        [("slot1", "I wanted just 256 MiB"), ("slot2", "I wanted the most memory")]
    );
}

#[test]
fn higher_job_priority_runs_first() {
    let output = run_example("job-priority");
    let order: Vec<_> = parse_placements(&output).into_iter().map(|(_, line)| line).collect();
    assert_eq!(order, ["priority 1000000", "priority 10", "priority 0", "priority -5"]);
}

#[test]
fn lower_user_priority_gets_more_of_the_pool() {
    let output = run_example("user-priority");
    let rows = output.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let shares: Vec<_> =
        rows.filter(|row| row.len() == 8).map(|row| format!("{} {} {}", row[0], row[4], row[5])).collect();
    assert_eq!(shares, ["USER NOW_CORES NOW_%", "ana@example 4.0 66.7", "ben@example 2.0 33.3"], "{output}");
}

#[test]
fn negotiating_the_snapshot_gives_the_documented_matches() {
    let output = run_example("snapshot");
    let plan = ["1.1 of ana@pool runs on big", "2.0 of ben@pool runs on lab", "1.0 of ana@pool runs on small"];
    assert_eq!(output.lines().take(3).collect::<Vec<_>>(), plan);
    assert_contains(&output, "1 job(s) wait; for each, the machines that match it are in use.");
}

#[test]
fn a_quota_that_a_limit_leaves_unused_becomes_surplus() {
    let output = run_example("quotas");
    assert_eq!(["physics.ana", "biology.ben"].map(|user| output.matches(user).count()), [2, 4], "{output}");
    assert_contains(&output, "1 job(s) wait; for each, the concurrency limit solver is used up.");
}

#[test]
fn fair_share_preemption_evicts_one_old_unprotected_job() {
    let plan: serde_json::Value = serde_json::from_str(&run_example("preemption")).unwrap();
    let victim = serde_json::json!({"slot": "node_2", "submitter": "ana@pool", "ground": "user priority"});
    assert_eq!(plan["matches"][0]["victims"], serde_json::json!([victim]));
    assert_eq!(plan["waiting"][0]["count"], 1);
}

#[test]
fn a_comparison_prints_what_the_manual_shows() {
    let output = run_example("what-if");
    assert_contains(&output, "2 job(s) are evicted only under the other policy:\n  1.0 of ana@pool on node_1");
    assert_contains(include_str!("../../../../docs/admins/what-if.md"), &output);
}

#[test]
fn a_replay_prints_what_the_manual_shows() {
    let output = run_example("simulate");
    assert_contains(&output, "5 jobs finished in 0+06:00:00. The pool's 8 core(s) were 47.9% used.");
    assert_contains(include_str!("../../../../docs/admins/what-if.md"), &output);
}

#[test]
fn a_burst_is_not_all_placed_on_the_least_loaded_machine() {
    let output = run_example("least-loaded");
    let machines: Vec<_> = output.lines().filter_map(|line| Some(line.split_once(" runs on ")?.1)).collect();
    assert_eq!(machines, ["quiet", "quiet", "busy", "quiet"]);
}

#[test]
fn one_replica_at_a_time_leaves_a_machine_that_no_longer_matches() {
    let output = run_example("rebalancing");
    assert_contains(&output, "1.0 of ana@pool moves from old_1 to new (requirements: ");
    assert_contains(&output, "2 job(s) stay despite the requirements strategy; for each, its disruption budget has no");
}

#[test]
fn a_job_starts_once_the_health_check_has_passed() {
    assert_eq!(parse_sorted_placements(&run_example("health-check")), [("slot1_1", "IsHealthy = true")]);
}

#[test]
fn a_suspended_job_is_continued() {
    assert_eq!(parse_sorted_placements(&run_example("suspension")), [("slot1_1", "I was continued")]);
}

#[test]
fn a_transform_gives_a_job_its_project() {
    assert_eq!(parse_sorted_placements(&run_example("admission")), [("slot1_1", "general")]);
}

#[test]
#[ignore = "needs MPICH"]
fn an_mpi_program_runs_across_two_startds() {
    let output = run_example("mpi");
    assert_contains(&output, "succeeded on slot1_1@127.0.0.1, slot1_1@127.0.0.2");
    for rank in 0..4 {
        assert_contains(&output, &format!("rank {rank} of 4 is in node {}", rank / 2));
    }
    assert_contains(&output, "pi is about 3.14159265");
}

#[test]
fn a_non_preempting_class_waits_and_an_urgent_one_evicts_within_its_quota() {
    let output = run_example("priority-classes");
    assert_contains(
        &output,
        "may have 1 core(s) of the priority class urgent in the queue, has 1, and requests 1 more",
    );
    let table = output.lines().skip_while(|line| !line.contains("NumVacates")).skip(1);
    let rows: Vec<_> = table.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(rows, ["1.0 undefined undefined 1 1", "2.0 patient 50 0 0", "3.0 urgent 100 1 0"], "{output}");
}

#[test]
fn anti_affinity_separates_replicas_and_affinity_colocates_a_cache() {
    let output = run_example("affinity");
    let expected = [("slot1", "a replica in east"), ("slot3", "a replica in west"), ("slot4", "the cache in west")];
    assert_eq!(parse_sorted_placements(&output), expected);
}

#[test]
fn only_a_job_that_ends_in_time_backfills() {
    let output = run_example("backfill");
    for expected in [
        "3.0 of ana@pool runs on node\n1 job(s) matched",
        "1.0 has reserved node, and should start by 2",
        "is reserved for",
    ] {
        assert_contains(&output, expected);
    }
}

#[test]
fn each_job_scores_the_next_few_slots() {
    assert_contains(&run_example("sampling"), "1.0 of ana@pool runs on node5\n1.1 of ana@pool runs on node6");
}

#[test]
fn why_suggests_a_fix_for_each_pending_job() {
    let output = run_example("why");
    for expected in
        ["has 64 GiB of memory", r#"TARGET.Department = "biology""#, "mean HasMatlab?", "slot1@desk is idle: "]
    {
        assert_contains(&output, expected);
    }
}

#[test]
#[ignore = "needs curl"]
fn curl_submits_follows_and_removes_jobs() {
    let output = run_example("curl");
    assert_contains(&output, r#"{"cluster":1,"jobs":2,"warnings":[]}"#);
    assert_contains(&output, r#""changed":2"#);
    assert_eq!(output.matches("no longer needed").count(), 2, "{output}");
}
