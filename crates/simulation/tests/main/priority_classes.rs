//! Priority classes, from the schedd's configuration to preemption on the startd.

use crate::fixture::*;

const CLASSES: &str = "use POLICY : Priority_Classes; PRIORITY_CLASS_NAMES = urgent, patient, spare; \
    PRIORITY_CLASS_urgent_VALUE = 100; PRIORITY_CLASS_spare_VALUE = -10; \
    PRIORITY_CLASS_patient_VALUE = 50; PRIORITY_CLASS_patient_NEVER_PREEMPTS = true";

#[test]
fn a_higher_class_evicts_the_lowest_class_regardless_of_age() {
    let mut pool = Fixture::new(CLASSES, &[2]);
    for (user, class) in [("ana", r#""spare""#), ("ben", "undefined"), ("cho", r#""urgent""#)] {
        pool.submit(user, 1, HOUR, &format!("PriorityClass = {class}; PriorityClassValue = 999"));
        pool.advance(10);
    }
    assert_eq!(["ana", "ben", "cho"].map(|user| pool.count_running(user)), [0, 1, 1]);
    pool.run_until_idle();
    assert_eq!(pool.count_evictions(), 1);
}

#[test]
fn a_class_adds_to_the_owners_rank() {
    let mut pool = Fixture::new(&format!(r#"RANK = 1000 * (TARGET.Owner == "ana"); {CLASSES}"#), &[1]);
    pool.submit("ana", 1, HOUR, r#"PriorityClass = "spare""#);
    pool.advance(10);
    pool.submit("ben", 1, HOUR, r#"PriorityClass = "urgent""#);
    pool.run_until_idle();
    assert_eq!(pool.count_evictions(), 0);
}

#[test]
fn a_non_preempting_class_waits_and_is_matched_first() {
    let mut pool = Fixture::new(CLASSES, &[2]);
    pool.submit("ana", 2, HOUR, "");
    pool.advance(10);
    pool.submit("abe", 2, HOUR, "");
    pool.submit("ben", 2, HOUR, r#"PriorityClass = "patient"; NeverPreempts = false"#);
    pool.advance(HOUR + 10);
    assert_eq!((pool.count_finished("ana"), pool.count_running("ben"), pool.count_evictions()), (2, 2, 0));
}
