//! Moving jobs in a running pool.

use crate::harness::{AWAIT_GO, TestDirectory, assert_contains, wait_until};

const TWO_SLOTS: &str = "NUM_CPUS = 6
STARTD_NAME = node
SLOT_TYPE_1 = 1/2
SLOT_TYPE_1_PARTITIONABLE = true
NUM_SLOTS_TYPE_1 = 2
STARTD_ATTRS = HasSsd
HasSsd = SlotID == 1";
const LIST_JOB_SLOTS: &str = "kuntur q -af RemoteHost | cut -c1-5 | sort | xargs";

#[test]
fn replicas_move_one_at_a_time_on_command_and_then_periodically() {
    let directory = TestDirectory::new();
    directory.configure(TWO_SLOTS);
    let _pool = directory.start_pool();
    let budget = "disruption_budget = web\ndisruption_min_running = 2";
    directory.write_submit_file(AWAIT_GO, &format!("requirements = TARGET.HasSsd\n{budget}\nlog = log\nqueue 3"));
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("grep -c ^001 log", "3\n");
    assert_contains(&directory.run_expecting_failure("kuntur rebalance"), "set REBALANCE_STRATEGIES");

    directory.configure("HasSsd = SlotID == 2\nREBALANCE_STRATEGIES = requirements");
    directory.run_ok("kuntur reconfig");
    directory.wait_until("kuntur rebalance --dry-run | grep -c 'moves from slot1_.* to slot2@node'", "1\n");
    assert_eq!(directory.run_ok(LIST_JOB_SLOTS), "slot1 slot1 slot1\n");

    let plan: serde_json::Value = serde_json::from_str(&directory.run_ok("kuntur rebalance --json")).unwrap();
    assert_eq!(plan["moves"][0]["to"], "slot2@node");
    assert_eq!(["moves", "stays"].map(|list| plan[list].as_array().unwrap().len()), [1, 2]);
    directory.wait_until(LIST_JOB_SLOTS, "slot1 slot1 slot2\n");
    assert_contains(
        &directory.read("log"),
        "moved by the requirements strategy: its machine no longer meets its requirements",
    );

    directory.configure("REBALANCE_INTERVAL = 1");
    directory.run_ok("kuntur reconfig");
    directory.wait_until("grep ^00[14] log | cut -c3 | xargs", "1 1 1 4 1 4 1 4 1\n");
    assert_eq!(directory.run_ok(LIST_JOB_SLOTS), "slot2 slot2 slot2\n");
    directory.run_ok("touch go && kuntur wait -wait 60 log");
    wait_until(|| directory.count_live_jobs(), 0);
}
