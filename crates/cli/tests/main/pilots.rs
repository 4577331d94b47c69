//! A startd inside another batch system.

use crate::harness::TestDirectory;

#[test]
fn a_startd_takes_its_size_from_slurm() {
    let directory = TestDirectory::new();
    let get_size = |variables: &str| {
        directory.run_ok(&format!("{variables} kuntur config-val NUM_CPUS MEMORY")).replace('\n', " ")
    };
    let host_size = get_size("");
    let step = "SLURM_STEP_NUM_TASKS=4 SLURM_CPUS_ON_NODE=4";
    for (variables, expected) in [
        ("SLURM_CPUS_ON_NODE=1 SLURM_MEM_PER_NODE=300", "1 300 "),
        ("SLURM_CPUS_ON_NODE=1 SLURM_MEM_PER_CPU=200", "1 200 "),
        (&format!("{step} SLURM_CPUS_PER_TASK=1 SLURM_MEM_PER_NODE=400"), "1 100 "),
        (&format!("{step} SLURM_MEM_PER_CPU=150"), "1 150 "),
        ("SLURM_CPUS_ON_NODE=999999 SLURM_MEM_PER_NODE=0", &host_size),
    ] {
        assert_eq!(get_size(variables), expected, "{variables}");
    }
}

#[test]
fn an_unclaimed_startd_exits_after_startd_noclaim_shutdown() {
    let directory = TestDirectory::new();
    directory.configure("STARTD_NOCLAIM_SHUTDOWN = 0.1");
    assert_eq!(directory.start("kuntur startd --config pool.conf --log-level error").wait_for_exit(), Some(0));
}
