use kuntur_classad::Ad;
use kuntur_submit::MatchPrecheck;

use crate::Fixture;

const COMMON_ATTRIBUTES: &str = "Arch = \"Z80\"\nOpSys = \"CPM\"\nFileSystemDomain = \"lab\"\nDisk = 9999999\n";
const BUSY_PARTITIONABLE_SLOT: &str =
    "PartitionableSlot = true\nMachineResources = \"Cpus Memory GPUs\"\nCpus = 0\nTotalSlotCpus = 8
    Memory = 0\nTotalSlotMemory = 4096\nAvailableGPUs = {}\nMachineGPUs = {[Capability = 8.0]}";
const STATIC_SLOT: &str = "Cpus = 2\nMemory = 8192\nSite = \"home\"";

fn run_precheck(lines: &str, slots: &[&str]) -> String {
    let fixture = Fixture::new();
    let mut precheck = MatchPrecheck::new(&fixture.submit(lines).unwrap(), &fixture.create_options());
    let projection = precheck.get_projection();
    for slot in slots {
        precheck.add_slot(projection.project(&format!("{COMMON_ATTRIBUTES}{slot}").parse::<Ad>().unwrap()))
    }
    precheck.format_warnings().join("\n").replace("no machine currently in the pool can run ", "")
}

#[test]
fn a_job_that_matches_no_slot_gets_its_unmet_clauses() {
    let cases = [
        ("request_cpus = 8", ""),
        ("anti_affinity = web:site", ""),
        (
            "affinity = db:Stie\nanti_affinity = web:stie",
            "no machine currently in the pool has the attribute Stie, which job 7.0 names in its affinity, anti_affinity or spread",
        ),
        ("request_gpus = 1\ngpus_minimum_capability = 8", ""),
        ("requirements = NumJobStarts == 0 && Owner == \"ana\" && Site == \"home\"", ""),
        ("universe = local\nrequirements = TotalLocalJobsRunning < 2", ""),
        (
            "request_cpus = 9",
            "job 7.0: none meets TARGET.Cpus >= RequestCpus (the job requests 9, and the largest slot has 8)",
        ),
        (
            "request_cpus = 8\nrequest_memory = 8G",
            "job 7.0: each clause of its requirements is met by some machine, but no machine meets them all",
        ),
        (
            "requirements = Site == Want\n+Want = \"$(s)\"\nqueue s in (home a home b)",
            "job 7.1 or 1 more like it: none meets Site == Want",
        ),
        ("queue\nexecutable = other.sh\ndocker_image = a\nqueue", "job 8.0: none meets TARGET.HasDocker"),
    ];
    for (lines, expected) in cases {
        assert_eq!(run_precheck(lines, &[BUSY_PARTITIONABLE_SLOT, STATIC_SLOT]), expected, "{lines}");
    }
    assert_eq!(run_precheck("request_cpus = 9", &[]), "");
}
