//! In a shared pool, `-name` selects a daemon or is rejected.

use super::fixture::SharedPoolFixture;
use crate::harness::assert_contains;

#[test]
#[ignore = "needs root"]
fn name_selects_the_daemons_to_reconfigure_and_is_refused_where_it_selects_none() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    let _workers = ["w1", "w2"].map(|name| pool.start_worker(name, ""));
    let selections = [
        ("kuntur reconfig -name W2", "startd w2\n"),
        ("kuntur reconfig -name pool", "negotiator\nschedd pool\n"),
        ("on w1 kuntur reconfig -name w1", "startd w1\n"),
    ];
    for (command, expected) in selections {
        assert_eq!(pool.run_ok(command).replace("Reconfigured ", ""), expected, "{command}");
    }
    // The value is the one in force, and not the one in the file.
    pool.run_ok("echo 'RANK = 7' | tee -a w1.conf w2.conf && kuntur reconfig -name w2");
    assert_eq!(pool.run_ok("for name in w1 w2; do kuntur config_val -name $name RANK; done"), "0\n7\n");
    assert_eq!(pool.run_ok("on w2 kuntur config_val -startd -dump STARTD_NAME"), "STARTD_NAME = w2\n");
    let rejections = [
        ("kuntur reconfig -name absent", r#"no daemon or host named "absent""#),
        ("on w1 kuntur reconfig -name w2", r#"the token of w1 cannot reconfigure "w2""#),
        ("kuntur config_val -name absent NUM_CPUS", r#"no machine or slot named "absent""#),
        ("kuntur config_val -name w1 NUM_CPU", "Not defined: NUM_CPU"),
        ("on w1 kuntur config_val -name w2 NUM_CPUS", "valid only for that machine"),
        ("kuntur status -name w1", "`status` does not support -name"),
        ("kuntur userprio -name w1", "`userprio` does not support -name"),
        ("kuntur drain -name w1 w2", "`drain` does not support -name"),
    ];
    for (command, expected) in rejections {
        assert_contains(&pool.run_expecting_failure(command), expected);
    }
}
