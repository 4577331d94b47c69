//! Slot layouts and slot ads. The machine has 4 cores, 4096 MiB of memory and 8192 KiB of disk.

use crate::fixture::Fixture;

#[test]
fn the_configuration_decides_the_slots() {
    let size = "SlotType Cpus Memory Disk";
    #[rustfmt::skip]
    let cases = [
        ("", size, "Partitionable 4 4096 8192"),
        ("DISK = 5", "Name State TotalDisk OpSysAndVer UidDomain", "slot1@m Unclaimed 5 Debian13 pool"),
        ("NUM_SLOTS = 2", size, "Static 2 2048 4096 | Static 2 2048 4096"),
        ("NUM_SLOTS = 1; NUM_SLOTS_TYPE_1 = 1; SLOT_TYPE_1 = 100%", size, "Static 4 4096 8192"),
        ("SLOT_TYPE_1 = CPUs = 1, mem=25%, disk=1/8; NUM_SLOTS_TYPE_1 = 1; NUM_SLOTS_TYPE_2 = 1; \
          SLOT_TYPE_2_PARTITIONABLE = true", size, "Static 1 1024 1024 | Partitionable 3 3072 7168"),
        ("SLOT_TYPE_7 = cpus=3, 1/4; NUM_SLOTS_TYPE_7 = 1", size, "Static 3 1024 2048"),
        ("SLOT_TYPE_1 = cpus=100%, swap=50%, gpus=100%; NUM_SLOTS_TYPE_1 = 1", size, "Static 4 4096 8192"),
        ("RESERVED_MEMORY = 96; RESERVED_DISK = 2", size, "Partitionable 4 4000 6144"),
        ("MODIFY_REQUEST_EXPR_REQUESTDISK = quantize(RequestDisk,1024); CONSUMPTION_CPUS = 1", "ResourceQuanta", "undefined"),
        ("MODIFY_REQUEST_EXPR_REQUESTMEMORY = RequestMemory", "ResourceQuanta", "{ 1,1,1024 }"),
        ("SLOT_TYPE_1_CONSUMPTION_POLICY = true; SLOT_TYPE_1_CONSUMPTION_MEMORY = quantize(target.RequestMemory,{2*256})",
          "ResourceQuanta", "{ 1,512,1024 }"),
        ("MAXJOBRETIREMENTTIME = 2 * 60", "MaxJobRetirementTime MachineMaxVacateTime DetectedGPUs", "120 600 0"),
        ("STARTD_ATTRS = DetectedCpus; DetectedCpus = 77; STARTD_JOB_ATTRS = ImageSize, JobUniverse, MaxJobRetirementTime",
          "DetectedCpus MaxJobRetirementTime", "77 undefined"),
        ("MACHINE_RESOURCE_Widgets = 2 + 3", "Widgets TotalSlotWidgets MachineResources", "5 5 Cpus Memory Disk Widgets"),
        ("MACHINE_RESOURCE_GPUs = a, b, c, d; NUM_SLOTS = 2", "GPUs AssignedGPUs", "2 a,b | 2 c,d"),
        ("NUM_SLOTS = 2; STARTD_ATTRS = Tier; Tier = 1; SLOT2_Tier = 2", "SlotID Tier", "1 1 | 2 2"),
        ("NUM_SLOTS_TYPE_1 = 1; NUM_SLOTS_TYPE_2 = 1; RANK = 3; SLOT_TYPE_2_START = false; \
          SLOT_TYPE_2_STARTD_ATTRS = Tier; SLOT_TYPE_2_Tier = 5", "Start Rank Tier", "true 3 undefined | false 3 5"),
    ];
    for (config, attributes, expected) in cases {
        assert_eq!(Fixture::new(config).unwrap().format_collector_ads(attributes), expected, "{config}");
    }
}

#[test]
fn an_invalid_layout_is_reported_at_its_knob() {
    #[rustfmt::skip]
    let cases = [
        ("SLOT_TYPE_1 = cpus=3; NUM_SLOTS_TYPE_1 = 2", ":5: SLOT_TYPE_1: the slots need 6 Cpus, and the machine has 4"),
        ("NUM_SLOTS = 5", ":5: NUM_SLOTS: these slots would get no Cpus"),
        ("SLOT_TYPE_1 = 100%; NUM_SLOTS_TYPE_1 = 1; NUM_SLOTS_TYPE_2 = 1", ":7: NUM_SLOTS_TYPE_2: these slots"),
        ("SLOT_TYPE_1 = cpus=1", ":5: SLOT_TYPE_1: needs NUM_SLOTS_TYPE_1"),
        ("SLOT_TYPE_1 = gpus=1; NUM_SLOTS_TYPE_1 = 1", ":5: SLOT_TYPE_1: each slot needs 1 GPUs, and the machine has none"),
        ("SLOT_TYPE_1 = mem=1/0; NUM_SLOTS_TYPE_1 = 1", ":5: SLOT_TYPE_1: `1/0` is not"),
        ("SLOT_TYPE_1 = mem=9223372036854775807; NUM_SLOTS_TYPE_1 = 4", ":5: SLOT_TYPE_1: the slots need"),
        ("NUM_SLOTS = 2; NUM_SLOTS_TYPE_1 = 1", ":5: NUM_SLOTS: the slot types define 1"),
        ("MACHINE_RESOURCE_GPUs = a, a", ":5: MACHINE_RESOURCE_GPUs: the id `a` is listed twice"),
        ("MACHINE_RESOURCE_Memory = 3", ":5: MACHINE_RESOURCE_Memory: `Memory` cannot be"),
        ("STARTD_ATTRS = cpus", ":5: STARTD_ATTRS: `cpus` is reserved for the startd"),
        ("NUM_SLOTS = 1; SUSPEND_VICTIMS = true", ":6: SUSPEND_VICTIMS: only a partitionable slot"),
        ("STARTD_JOB_ATTRS = Arch", ":5: STARTD_JOB_ATTRS: `Arch` is already a slot attribute"),
        ("STARTD_CRON_JOBLIST = a; STARTD_CRON_a_EXECUTABLE = a.sh", ":6: STARTD_CRON_a_EXECUTABLE: must be an absolute"),
        ("use FEATURE : StartdCronPeriodic(a, 0, /bin/true)", "STARTD_CRON_a_PERIOD: expected a time"),
        ("STARTD_CRON_a_SLOTS = 1", ":5: STARTD_CRON_a_SLOTS is not supported"),
        ("STARTD_CRON_JOBLIST = a", ":5: STARTD_CRON_JOBLIST: cron job a requires STARTD_CRON_a_EXECUTABLE"),
        ("STARTD_CRON_JOBLIST = a; STARTD_CRON_a_EXECUTABLE = /a", ":5: STARTD_CRON_JOBLIST: cron job a requires STARTD_CRON_a_PERIOD"),
        ("SLOT_TYPE_1 = swap=much; NUM_SLOTS_TYPE_1 = 1", ":5: SLOT_TYPE_1: `much` is not"),
        ("RESERVED_MEMORY = 4096", ":5: RESERVED_MEMORY: 4096 MiB leaves nothing of the machine's 4096 MiB"),
        ("MODIFY_REQUEST_EXPR_REQUESTMEMORY = quantize(RequestMemory, {128, 4096})", ":5: MODIFY_REQUEST_EXPR_REQUESTMEMORY: the value must be"),
        ("CONSUMPTION_POLICY = true; CONSUMPTION_CPUS = 1", ":6: CONSUMPTION_CPUS: the value must be `RequestCpus` or"),
        ("SINGULARITY_TARGET_DIR = srv", ":5: SINGULARITY_TARGET_DIR: it must be an absolute path"),
        ("STARTD_NAME = ../x", ":5: STARTD_NAME: may have"),
    ];
    for (config, expected) in cases {
        let error = Fixture::new(config).err().unwrap_or_default();
        assert!(error.contains(expected), "{config}: {error}");
    }
}

#[test]
fn slots_publish_their_claims() {
    let size = "Name Cpus Memory Disk";
    let gpus = "MACHINE_RESOURCE_GPUs = a, b, c";
    #[rustfmt::skip]
    let cases: [(&str, &str, &[&str], &str, &str); 10] = [
        ("requests are rounded up", "", &["match 1 slot1: RequestCpus = 1.5; RequestMemory = 129"],
            size, "slot1@m 2 3840 7168 | slot1_1@m 2 256 1024"),
        ("but never past what is left", "MEMORY = 1000", &["match 1 slot1: RequestMemory = 999"],
            size, "slot1@m 3 0 7168 | slot1_1@m 1 1000 1024"),
        ("resources and slot names are released", gpus,
            &["match 1 slot1: RequestGPUs = 1", "match 2 slot1: RequestGPUs = 1", "release 1", "match 3 slot1: RequestGPUs = 2"],
            "Name Cpus AssignedGPUs", "slot1@m 2  | slot1_1@m 1 a,c | slot1_2@m 1 b"),
        ("a dynamic slot knows its parent", "", &["match 1 slot1"],
            "State ParentSlot DynamicSlot PartitionableSlot TotalSlotCpus RemoteUser",
            "Unclaimed undefined undefined true 4 undefined | Claimed slot1@m true undefined 1 ana@pool"),
        ("each job sets the rank", "NUM_SLOTS = 1; RANK = TARGET.Size",
            &["match 1 slot1: Size = 1", "run 1 0: Size = 7; Owner = \"ben\"", "until 1"],
            "Activity JobId CurrentRank RemoteOwner", "Busy 1.0 7.0 ben@pool"),
        ("a static slot is left as it was", "NUM_SLOTS = 1; RANK = 5", &["match 1 slot1", "run 1 0", "exit 1", "release 1"],
            "State Activity CurrentRank RemoteUser JobId", "Unclaimed Idle 0.0 undefined undefined"),
        ("the owner's load is put down to free cores first", "", &["match 1 slot1", "run 1 0", "measured: Load = 4.5; JobLoad = 1", "until 1"],
            "LoadAvg CondorLoadAvg TotalLoadAvg", "3.0 0.0 4.5 | 1.5 1.0 4.5"),
        ("half of a claim has settled into the load after 225 s", "",
            &["match 1 slot1: RequestCpus = 3", "run 1 0", "until 225", "measured: Load = 1", "until 226"], "SettledCpus", "1.5 | undefined"),
        ("and all of it after 450 s", "",
            &["match 1 slot1: RequestCpus = 3", "run 1 0", "until 500", "measured: Load = 1", "until 501"], "SettledCpus", "3.0 | undefined"),
        ("a reconfig reaches claimed slots too", "STARTD_ATTRS = Old; Old = 1",
            &["match 1 slot1", "reloaded: STARTD_ATTRS = New; New = 2"], "Old New Cpus", "undefined 2 3 | undefined 2 1"),
    ];
    for (description, config, steps, attributes, expected) in cases {
        let mut fixture = Fixture::new(config).unwrap();
        for step in steps {
            fixture.run_step(step);
        }
        assert_eq!(fixture.format_collector_ads(attributes), expected, "{description}");
        fixture.assert_collector_converges();
    }
}

#[test]
fn a_knob_of_an_undeclared_slot_type_gets_a_warning() {
    let fixture =
        Fixture::new("SLOT_TYPE_3_START = false; SLOT_TYPE_1_RANK = 1; NUM_SLOTS_TYPE_2 = 0; SLOT_TYPE_2_RANK = 1");
    let warning = "configuration:5: SLOT_TYPE_3_START: has no effect, since there is no NUM_SLOTS_TYPE_3";
    assert_eq!(Vec::from_iter(fixture.unwrap().startd.warnings().iter().map(ToString::to_string)), [warning]);
}
