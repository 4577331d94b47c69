//! A configuration that was written for HTCondor.

use kuntur_config::htcondor::describe_missing_attribute;

use crate::harness::{AWAIT_GO, TestDirectory, assert_contains};

#[test]
fn a_personal_pool_accepts_only_its_own_host_as_the_manager() {
    let directory = TestDirectory::new();
    directory.configure("use ROLE : Personal\nCONDOR_HOST = localhost.invalid");
    assert_contains(&directory.run_expecting_failure("kuntur pool --config pool.conf"), "CONDOR_HOST: a personal pool");
    directory.configure("CONDOR_HOST = $(FULL_HOSTNAME)\nALLOW_WRITE = *\nif $(IsStartd)\nMEMORY = 768\nendif");
    let _pool = directory.start("kuntur pool --config pool.conf 2> pool.log");
    directory.wait_until("kuntur status -af Memory", "768\n");
    assert_contains(&directory.read("pool.log"), "`kuntur config check` says why: ALLOW_WRITE, ROLE:Personal\n");
}

#[test]
fn no_ad_has_an_attribute_that_is_reported_as_missing() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file(AWAIT_GO, "queue");
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("kuntur status -af Activity | grep -c Busy", "1\n");
    let mut ads = directory.run_ok("kuntur status -long; kuntur q -long; touch go");
    directory.wait_until("kuntur history -af JobStatus", "4\n");
    ads += &directory.run_ok("kuntur history -long");
    let names = ads.lines().filter_map(|line| Some(line.split_once(" = ")?.0));
    assert_eq!(names.filter_map(|name| describe_missing_attribute(&name.into())).collect::<Vec<_>>(), [""; 0]);
}
