//! User priorities and the persistence of accounts.

use kuntur_model::AccountEdit;
use kuntur_simulation::{Host, ShutdownMode};

use crate::fixture::*;

fn assert_near(value: f64, expected: f64, tolerance: f64) {
    assert!((value - expected).abs() < tolerance, "{value} is not {expected}");
}

#[test]
fn priorities_do_not_depend_on_the_cycle_interval() {
    for interval in [5, 600, DAY] {
        let mut pool = Fixture::new(&format!("PRIORITY_HALFLIFE = 1800; NEGOTIATOR_INTERVAL = {interval}"), &[4]);
        pool.submit("ana", 4, 1800, "");
        pool.advance(3600);
        // One half-life with four cores, and one with none.
        assert_near(pool.get_account_value("ana", "RealPriority"), 0.5 + 4.0 * 0.5 * 0.5, 1e-4);
    }
}

#[test]
fn accounts_survive_a_restart() {
    // A crash loses the usage since the last cycle that was stored.
    for (shutdown, tolerance) in [(ShutdownMode::Graceful, 1e-3), (ShutdownMode::Crash, 0.05)] {
        let mut pool = Fixture::new("PRIORITY_HALFLIFE = 3600; NEGOTIATOR_INTERVAL = 60", &[4]);
        pool.submit("ana", 4, DAY, "");
        pool.0.edit_account("ben@pool", AccountEdit::Factor(7.0)).unwrap();
        pool.0.edit_account("ben@pool", AccountEdit::Ceiling(Some(3.0))).unwrap();
        pool.advance(HOUR + 30);
        let before = pool.get_account_value("ana", "RealPriority");
        pool.0.restart(Host::Negotiator, shutdown, seconds(0)).unwrap();
        pool.advance(1);
        assert_near(pool.get_account_value("ana", "RealPriority"), before, tolerance);
        assert_eq!(pool.get_account_value("ana", "WeightedResourcesUsed"), 4.0);
        assert_eq!(
            (pool.get_account_value("ben", "PriorityFactor"), pool.get_account_value("ben", "Ceiling")),
            (7.0, 3.0)
        );
    }
}

#[test]
fn only_inactive_accounts_expire() {
    let mut pool = Fixture::new("", &[3]);
    pool.0.edit_account("ben@pool", AccountEdit::Factor(7.0)).unwrap();
    pool.submit("ana", 1, 95 * DAY, "");
    for user in 0..300 {
        pool.submit(&format!("visitor{user}"), 1, 10, "");
        pool.advance(20);
    }
    pool.advance(2 * DAY);
    assert_near(pool.get_account_value("ana", "WeightedResourcesUsed"), 1.0, 1e-9);
    for user in ["visitor0", "visitor299"] {
        assert_near(pool.get_account_value(user, "WeightedAccumulatedUsage"), 10.0, 1.0);
    }
    pool.advance(90 * DAY);
    pool.0.restart(Host::Negotiator, ShutdownMode::Graceful, seconds(0)).unwrap();
    pool.advance(1);
    let names: Vec<_> = pool.0.list_accounts().unwrap().iter().filter_map(|account| account.string("Name")).collect();
    assert_eq!(names, ["ben@pool", "ana@pool"]);
    pool.run_until_idle();
}
