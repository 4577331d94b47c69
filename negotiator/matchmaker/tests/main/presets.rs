//! The `Pack`, `Spread` and `Least_Loaded` policy templates.

use kuntur_classad::Ad;
use kuntur_fixtures::pool_builder::PoolBuilder;

const SLOT: &str = "Rank = 0; Requirements = TARGET.RequestCpus <= Cpus && TARGET.RequestMemory <= Memory;
    TotalCpus = 4; TotalLoadAvg = 0; TotalCondorLoadAvg = 0";
const PARTITIONABLE: &str = "PartitionableSlot = true; TotalSlotCpus = TotalCpus; TotalSlotMemory = 4096;
    Cpus = 4; Memory = 4096; Disk = 1048576";
const WIDE: &str = "RequestCpus = 4";

fn build_machine(name: &str, attributes: &str) -> Ad {
    format!("[{SLOT}; {PARTITIONABLE}; {attributes}]").parse::<Ad>().unwrap().with("Name", name)
}

fn build_static_slots(host: &str, attributes: &str) -> Vec<Ad> {
    let slot: Ad = format!("[{SLOT}; Cpus = 1; Memory = 1024; TotalSlots = 4; {attributes}]").parse().unwrap();
    (1..=4).map(|id| slot.clone().with("SlotID", id).with("Name", format!("slot{id}@{host}"))).collect()
}

/// Returns the host of each match, in order, and asserts that no match has a victim.
fn list_matched_hosts(template: &str, slots: &[Ad], jobs: &[&str]) -> String {
    let job = |(attributes, cluster)| {
        let defaults = "Owner = \"ana\"; ProcId = 0; RequestCpus = 1; RequestMemory = 128; Requirements = true";
        format!("[{defaults}; ClusterId = {cluster}; {attributes}]").parse().unwrap()
    };
    let config = format!("use POLICY : {template}");
    let jobs = jobs.iter().zip(1..).map(job);
    let pool = PoolBuilder { config, slots: slots.to_vec(), jobs: jobs.collect(), users: Vec::new() };
    let matches = pool.negotiate().matches;
    assert!(matches.iter().all(|new_match| new_match.victims.is_empty()), "{matches:?}");
    matches.iter().filter_map(|new_match| new_match.slot.rsplit('@').next()).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_wide_job_runs_after_packing_and_not_after_spreading() {
    let machines = ["a", "b", "c", "d"].map(|name| build_machine(name, ""));
    assert_eq!(list_matched_hosts("Spread", &machines, &["", "", "", "", WIDE]), "a b c d");
    assert_eq!(list_matched_hosts("Pack", &machines, &["", "", "", "", WIDE]), "a a a a b");
}

#[test]
fn utilisation_includes_cores_memory_and_the_new_job() {
    let large = "TotalCpus = 64; TotalSlotMemory = 65536; Memory = 65536";
    for (rule, template, [a, b], expected) in [
        ("memory counts", "Pack", ["Cpus = 2", "Cpus = 3; Memory = 1024"], "b"),
        ("memory counts", "Spread", ["Cpus = 3; Memory = 1024", "Cpus = 2"], "b"),
        (
            "an idle machine stays so, however small",
            "Pack",
            ["TotalCpus = 1; Cpus = 1", &format!("{large}; Cpus = 63")],
            "b",
        ),
        ("the smaller of two idle ones", "Pack", [&format!("{large}; Cpus = 64"), ""], "b"),
        ("the larger of two idle ones", "Spread", ["", &format!("{large}; Cpus = 64")], "b"),
    ] {
        assert_eq!(
            list_matched_hosts(template, &[build_machine("a", a), build_machine("b", b)], &[""]),
            expected,
            "{template}: {rule}"
        );
    }
}

#[test]
fn machine_rank_and_job_rank_come_before_any_preset() {
    for (template, worse) in [("Pack", ""), ("Spread", "Cpus = 1"), ("Least_Loaded", "TotalLoadAvg = 9")] {
        let machines =
            |attributes| [build_machine("a", "Cpus = 3"), build_machine("b", &format!("{attributes}; {worse}"))];
        assert_eq!(list_matched_hosts(template, &machines("Fast = 1"), &[""]), "a", "{template}");
        assert_eq!(
            list_matched_hosts(template, &machines("Fast = 1"), &["Rank = TARGET.Fast ?: 0"]),
            "b",
            "{template}"
        );
        assert_eq!(list_matched_hosts(template, &machines("Rank = 1"), &[""]), "b", "{template}");
    }
}

#[test]
fn a_new_match_counts_as_load() {
    let machines = [build_machine("h1", "SettledCpus = 0"), build_machine("h2", "SettledCpus = 0; TotalLoadAvg = 0.8")];
    assert_eq!(list_matched_hosts("Least_Loaded", &machines, &[""; 4]), "h1 h1 h2 h1");
    assert_eq!(list_matched_hosts("Least_Loaded(0)", &machines, &[""; 4]), "h1 h1 h1 h1");
}

/// The startd's tests show that `SettledCpus` is half of the claimed cores after 225 s.
#[test]
fn the_load_of_a_new_match_halves_after_225_seconds() {
    for (age, settled, added) in [
        ("0 s", "SettledCpus = 0", 1.0),
        ("225 s", "SettledCpus = 1", 0.5),
        ("450 s", "SettledCpus = 2", 0.0),
        ("HTCondor's ad, before the load shows", "", 1.0),
        ("HTCondor's ad, after", "TotalCondorLoadAvg = 2", 0.0),
    ] {
        for (margin, expected) in [(0.01, "h1"), (-0.01, "h2")] {
            let h1 = build_machine("h1", &format!("Cpus = 2; TotalLoadAvg = 2; {settled}"));
            let h2 = build_machine("h2", &format!("TotalLoadAvg = {}", 2.0 + added + margin));
            assert_eq!(list_matched_hosts("Least_Loaded", &[h1, h2], &[""]), expected, "{age}");
        }
    }
}

/// Grid Engine's issue 3148, for serial and parallel jobs. With eight cores the job also fits the loaded host, which is
/// the tightest fit.
#[test]
fn an_urgent_job_goes_to_the_idle_host_whatever_the_names_and_order() {
    for (cores, [loaded, idle]) in [4, 8].into_iter().flat_map(|cores| [(cores, ["h1", "h2"]), (cores, ["h2", "h1"])]) {
        let host = format!("TotalCpus = {cores}; Rank = TARGET.Urgent; SuspendVictims = true");
        let low =
            format!(r#"[Name = "low"; DynamicSlot = true; ParentSlot = "{loaded}"; Cpus = 4; RemoteUser = "ben"]"#);
        let mut slots = [
            build_machine(
                loaded,
                &format!("{host}; Cpus = {cores} - 4; SettledCpus = 4; TotalLoadAvg = 1.5 * {cores}"),
            ),
            build_machine(idle, &format!("{host}; Cpus = {cores}; SettledCpus = 0")),
            low.parse().unwrap(),
        ];
        for _ in 0..2 {
            assert_eq!(list_matched_hosts("Least_Loaded", &slots, &["Urgent = 1; RequestCpus = 4"]), idle);
            for rule in ["fill_up", "one_host", "4"] {
                let gang =
                    format!(r#"Urgent = 1; JobUniverse = 11; MinHosts = 4; MaxHosts = 4; AllocationRule = "{rule}""#);
                assert_eq!(list_matched_hosts("Least_Loaded", &slots, &[&gang]), [idle; 4].join(" "), "{rule}");
            }
            slots.reverse();
        }
    }
}

#[test]
fn static_slots_fill_depth_first_or_breadth_first() {
    for (template, [a, b], expected) in [
        ("Spread", ["", ""], "a b a b a"),
        ("Least_Loaded", ["", "TotalLoadAvg = 0.8"], "a a b a b"),
        ("Pack", ["TotalDisk = 5000", "TotalDisk = 5001"], "b b b b a"),
        ("Pack", ["TotalDisk = 5000; TotalCondorLoadAvg = 0.01", "TotalDisk = 900000000"], "a a a a b"),
    ] {
        assert_eq!(
            list_matched_hosts(template, &[build_static_slots("a", a), build_static_slots("b", b)].concat(), &[""; 5]),
            expected,
            "{template}"
        );
    }
}
