//! The work of a cycle follows the change since the last one, not the number of idle jobs.

use std::sync::Arc;

use kuntur_classad::Ad;
use kuntur_fixtures::pool_state::PoolState;
use kuntur_matchmaker::{Match, Matchmaker};
use kuntur_model::{JobId, PendingReason};

/// A pool of one static slot, which its first job occupies.
struct Backlog {
    pool: PoolState,
    matchmaker: Matchmaker,
    cluster_count: u32,
}

struct CycleResult {
    matches: Vec<Match>,
    attempt_count: u64,
    reasons: Vec<Option<PendingReason>>,
}

fn build_slot(attributes: &str) -> Ad {
    format!("[Cpus = 1; Memory = 10000; Disk = 1; Requirements = true; {attributes}]").parse().unwrap()
}

impl Backlog {
    fn new(config: &str) -> Backlog {
        let slots = [("slot1".into(), build_slot(""))].into();
        let pool = PoolState { config: config.into(), slots, ..PoolState::default() };
        Backlog { matchmaker: pool.build_matchmaker(0), pool, cluster_count: 0 }
    }

    /// Submits `job_count` single-job clusters that cycle through `size_count` values of `RequestMemory`.
    fn submit_jobs(&mut self, job_count: u32, size_count: u32, attributes: &str) {
        let defaults = r#"Owner = "ana"; Requirements = TARGET.Memory >= RequestMemory"#;
        let ad: Ad = format!("[{defaults}; {attributes}]").parse().unwrap();
        for _ in 0..job_count {
            self.cluster_count += 1;
            let cluster = self.cluster_count;
            let job = ad.clone().with("RequestMemory", 1 + cluster % size_count).with("QDate", cluster);
            self.matchmaker.put_request("", JobId { cluster, proc: 0 }, 1, Arc::new(job)).unwrap();
        }
    }

    fn run_cycle(&mut self) -> CycleResult {
        let previous_count = self.matchmaker.attempt_count();
        let matches = self.pool.run_cycle(&mut self.matchmaker);
        let updates = self.matchmaker.take_reason_updates(self.pool.now, 7);
        let reasons = updates.into_iter().map(|update| update.pending_reason).collect();
        CycleResult { matches, attempt_count: self.matchmaker.attempt_count() - previous_count, reasons }
    }

    /// Runs cycles until all autoclusters are parked. Returns the matches.
    fn park_autoclusters(&mut self) -> Vec<Match> {
        let matches = self.run_cycle().matches;
        self.run_cycle();
        assert_eq!(self.run_cycle().attempt_count, 0);
        matches
    }
}

#[test]
fn interleaved_jobs_cost_one_attempt_per_autocluster() {
    let mut backlog = Backlog::new("");
    backlog.submit_jobs(2000, 7, "");
    let mut result = backlog.run_cycle();
    for expected_cluster in 2..20 {
        backlog.matchmaker.remove_claim(result.matches[0].claim);
        backlog.matchmaker.resize_request("", result.matches[0].job, 0);
        result = backlog.run_cycle();
        assert_eq!(result.matches[0].job.cluster, expected_cluster);
        assert_eq!((result.attempt_count, &result.reasons[..]), (1 + 7, &[None][..]));
    }
}

#[test]
fn a_submission_costs_one_attempt_and_one_reason_update() {
    for size_count in [1, 500] {
        let mut backlog = Backlog::new("");
        backlog.submit_jobs(1000, size_count, "");
        backlog.park_autoclusters();
        for _ in 0..3 {
            backlog.submit_jobs(1, size_count, "");
            let result = backlog.run_cycle();
            assert_eq!((result.attempt_count, result.reasons), (1, vec![Some(PendingReason::NoCapacity)]));
        }
    }
}

#[test]
fn a_new_slot_wakes_only_the_autoclusters_that_match_it() {
    let mut backlog = Backlog::new("");
    backlog.submit_jobs(500, 500, "");
    backlog.park_autoclusters();
    backlog.matchmaker.put_slot("slot2", Arc::new(build_slot("Memory = 1")));
    let result = backlog.run_cycle();
    assert_eq!((result.attempt_count, result.matches[0].job.cluster), (1, 500));
}

#[test]
fn a_clock_tick_wakes_only_the_autoclusters_that_read_the_clock() {
    let mut backlog = Backlog::new("");
    backlog.submit_jobs(1, 1, &format!("Requirements = time() > {}", backlog.pool.now));
    backlog.submit_jobs(500, 500, "Requirements = TARGET.Memory < RequestMemory");
    assert_eq!(backlog.park_autoclusters(), []);
    backlog.pool.now += 1;
    let result = backlog.run_cycle();
    assert_eq!((result.attempt_count, result.matches[0].job.cluster), (1, 1));
}

#[test]
fn a_clock_tick_wakes_nothing_until_a_slot_changes_its_answer() {
    for slot_type in ["", "PartitionableSlot = true"] {
        let mut backlog = Backlog::new("");
        let opening_time = backlog.pool.now + 3;
        for (name, requirements) in [("slot1", "time() < Deadline"), ("slot2", "CurrentTime >= Deadline")] {
            let slot = build_slot(&format!("Requirements = {requirements}; Deadline = {opening_time}; {slot_type}"));
            backlog.matchmaker.put_slot(name, Arc::new(slot));
        }
        backlog.submit_jobs(100, 100, "");
        assert_eq!(&*backlog.park_autoclusters()[0].slot, "slot1");
        for _ in 0..2 {
            backlog.pool.now += 1;
            assert_eq!(backlog.run_cycle().attempt_count, 0, "{slot_type}");
        }
        backlog.pool.now += 1;
        let matches = backlog.run_cycle().matches;
        assert_eq!((matches.len(), &*matches[0].slot), (1, "slot2"));
    }
}

#[test]
fn pending_reasons_follow_the_clock_with_any_number_of_clock_clauses() {
    let mut backlog = Backlog::new("");
    let requirements = format!("Requirements = time() + TARGET.RequestMemory <= {}", backlog.pool.now + 200);
    backlog.matchmaker.put_slot("slot1", Arc::new(build_slot(&format!("{requirements} + Extension; Extension = 0"))));
    backlog.submit_jobs(200, 200, "");
    backlog.park_autoclusters();
    // In each second, the job with the largest remaining request becomes too late for the slot.
    for _ in 0..190 {
        backlog.pool.now += 1;
        assert_eq!(backlog.run_cycle().reasons, [Some(PendingReason::NotAdmitted)]);
    }
}

#[test]
fn a_limit_that_eases_wakes_its_autoclusters() {
    let mut backlog = Backlog::new("DB_LIMIT = 1");
    backlog.matchmaker.put_slot("slot2", Arc::new(build_slot("")));
    backlog.submit_jobs(10, 10, r#"ConcurrencyLimits = "db""#);
    let matches = backlog.park_autoclusters();
    backlog.matchmaker.remove_claim(matches[0].claim);
    assert_eq!(backlog.run_cycle().matches[0].job.cluster, 2);
}

#[test]
fn removing_the_last_matching_slot_updates_the_reasons_of_parked_jobs() {
    let mut backlog = Backlog::new("");
    backlog.submit_jobs(10, 5, "");
    backlog.park_autoclusters();
    backlog.matchmaker.remove_slot("slot1");
    assert_eq!(backlog.run_cycle().reasons, vec![Some(PendingReason::NoMachines); 9]);
}

#[test]
fn a_job_in_overlapping_requests_is_matched_once() {
    let mut backlog = Backlog::new("");
    for index in 2..10 {
        backlog.matchmaker.put_slot(&format!("slot{index}"), Arc::new(build_slot("")));
    }
    for (proc, priority) in [(1, 0), (3, 1)] {
        let job: Ad = format!(r#"[Owner = "ana"; Requirements = true; JobPrio = {priority}]"#).parse().unwrap();
        backlog.matchmaker.put_request("", JobId { cluster: 1, proc }, proc + 1, Arc::new(job)).unwrap();
    }
    let procs: Vec<_> = backlog.run_cycle().matches.iter().map(|new_match| new_match.job.proc).collect();
    assert_eq!(procs, [0, 1, 2, 3]);
}

#[test]
fn a_schedd_at_its_limit_costs_one_attempt_and_does_not_block_another_schedd() {
    let mut backlog = Backlog::new("");
    backlog.matchmaker.set_start_allowance("", Some(0));
    backlog.submit_jobs(100, 1, "");
    let result = backlog.run_cycle();
    assert_eq!((result.matches.len(), result.attempt_count), (0, 1));
    assert_eq!(result.reasons, vec![Some(PendingReason::ScheddLimit); 100]);
    let job = backlog.matchmaker.get_waiting_job_ad("", JobId { cluster: 1, proc: 0 }).unwrap();
    let job = Ad::clone(&job).with("Owner", "ana").with("QDate", 1000);
    backlog.matchmaker.put_request("other", JobId { cluster: 1, proc: 0 }, 1, Arc::new(job)).unwrap();
    assert_eq!(&*backlog.run_cycle().matches[0].schedd, "other");
}
