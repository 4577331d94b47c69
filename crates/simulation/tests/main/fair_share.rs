//! Fair share with the real state machines, where claims are reused and a gang's members end one at a time.

use kuntur_model::AccountEdit;
use kuntur_simulation::RUN_SECONDS;

use crate::fixture::*;

const MACHINES: [u32; 10] = [16; 10];
const MEAN_RUN_SECONDS: u64 = 30 * MINUTE;
/// The number of mean run times for which the pool converges, and for which it is then audited.
const GENERATION_COUNT: u64 = 20;

/// Each of `users` is an account, the cores per job and the job attributes. The first user fills the pool.
fn assert_fair_shares(mut pool: Fixture, users: &[(&str, u32, &str)]) -> Fixture {
    let run_time = format!("{RUN_SECONDS} = {MEAN_RUN_SECONDS} / 2 + (ProcId * ProcId * 7919) % {MEAN_RUN_SECONDS}");
    for (account, job_cores, attributes) in users {
        let job_count = 2 * GENERATION_COUNT as u32 * MACHINES.iter().sum::<u32>() / job_cores;
        let attributes = format!(r#"AccountingGroup = "{account}"; {run_time}; {attributes}"#);
        pool.submit("owner", job_count, 0, &attributes);
        pool.advance(MINUTE);
    }
    let period = GENERATION_COUNT * MEAN_RUN_SECONDS;
    pool.advance(period);
    println!("{:.1?}", pool.0.run_with_fair_share_audit(seconds(period)).unwrap());
    pool
}

const NARROW: (&str, u32, &str) = ("ana", 4, "RequestCpus = 4");

#[test]
fn wide_jobs_get_their_share_while_claims_are_reused() {
    for wide in [("ben", 8, "RequestCpus = 8"), ("ben", 16, "RequestCpus = 16")] {
        let pool = assert_fair_shares(Fixture::new("", &MACHINES), &[NARROW, wide]);
        assert!(pool.0.match_count() < pool.0.runs().len(), "{} matches", pool.0.match_count());
    }
}

#[test]
fn gangs_get_their_share() {
    let gang = "JobUniverse = 11; MinHosts = 4; MaxHosts = 4; RequestCpus = 4";
    assert_fair_shares(Fixture::new("", &MACHINES), &[NARROW, ("ben", 16, gang)]);
}

#[test]
fn wide_jobs_get_their_share_of_a_quota() {
    let pool = Fixture::new("GROUP_NAMES = lab; GROUP_QUOTA_lab = 96", &MACHINES);
    assert_fair_shares(pool, &[("lab.ana", 3, "RequestCpus = 3"), ("lab.ben", 8, "RequestCpus = 8")]);
}

#[test]
fn wide_jobs_get_the_share_of_their_priority_factor() {
    let mut pool = Fixture::new("", &MACHINES);
    pool.0.edit_account("ben@pool", AccountEdit::Factor(250.0)).unwrap();
    assert_fair_shares(pool, &[("ana", 2, "RequestCpus = 2"), ("ben", 8, "RequestCpus = 8")]);
}
