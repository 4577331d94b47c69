//! The attributes that HTCondor publishes and Kuntur does not. A policy that reads one would silently never apply.

use kuntur_classad::Name;

use super::{NameGroup, name_group};
use crate::knobs::matches_pattern;

/// The missing attributes of jobs, slots and submitters, each group with its nearest equivalent.
#[rustfmt::skip]
pub const MISSING_ATTRIBUTES: &[NameGroup] = &[
    name_group("Kuntur runs no benchmarks; use `Microarch`, or publish a score with `STARTD_ATTRS`",
        "Mips KFlops LastBenchmark"),
    name_group("write the policy as a macro, as in `$(SUSPEND)`",
        "SUSPEND WANT_SUSPEND CONTINUE PREEMPT WANT_VACATE KILL WANT_HOLD IsOwner CpuBusy CpuIsBusy"),
    name_group("use `TotalLoadAvg`, `TotalCondorLoadAvg` and `EnteredCurrentActivity`", "CpuBusyTime CpuBusyValue"),
    name_group("parallel jobs need no dedicated scheduler; test `JobUniverse == 11`", "Scheduler"),
    name_group("use `RemoteGroup` and `SubmitterGroup`",
        "RemoteNegotiatingGroup SubmitterNegotiatingGroup RemoteAutoregroup SubmitterAutoregroup"),
    name_group("each dynamic slot has its own ad",
        "ChildAccountingGroup ChildActivity ChildCpus ChildCurrentRank ChildDisk ChildEnteredCurrentState ChildGPUs
        ChildMemory ChildName ChildRemoteOwner ChildRemoteUser ChildRetirementTimeRemaining ChildState Slot<n>_<x>"),
    name_group("use `TotalJobRunTime`, `EnteredCurrentState` or the metrics",
        "TotalClaimRunTime TotalClaimSuspendTime TotalTime<x> ExpectedMachine<x> JobStarts JobPreemptions
        JobRankPreemptions JobUserPrioPreemptions RecentJob<x> DaemonCoreDutyCycle RecentDaemonCoreDutyCycle
        MonitorSelfCPUUsage MonitorSelfImageSize MonitorSelfResidentSetSize"),
    name_group("use `Machine`, `RemoteHost` or `RemoteScheddName`",
        "MyAddress StartdIpAddr ClientMachine AuthenticatedIdentity StartdPrincipal"),
    name_group("use `MyCurrentTime`", "LastHeardFrom"),
    name_group("use `Memory`, `Disk`, `MemoryUsage` or `DiskUsage`",
        "VirtualMemory NumPids ScratchDirFileCount ProportionalSetSizeKb BlockRead<x> BlockWrite<x> NetworkIn NetworkOut"),
    name_group("use `NumJobStarts` and `JobCurrentStartDate`",
        "NumShadowExceptions NumJobReconnects ShadowBday"),
    name_group("Kuntur has no checkpoints", "NumCkpts LastCkptTime LastPeriodicCheckpoint LastCheckpointPlatform"),
    name_group("Kuntur manages no credentials for jobs", "x509UserProxy<x> AuthToken<x>"),
];

/// Returns a warning if `name` is one of [`MISSING_ATTRIBUTES`].
pub fn describe_missing_attribute(name: &Name) -> Option<String> {
    let has_name = |group: &&NameGroup| group.iter().any(|(pattern, _)| matches_pattern(pattern, name.as_str()));
    let group = MISSING_ATTRIBUTES.iter().find(has_name)?;
    Some(format!("HTCondor publishes {name} and Kuntur does not, so it is undefined: {}", group.reason))
}
