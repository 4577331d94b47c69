//! The macros that HTCondor predefines for use in other definitions. A definition overrides them.

use crate::detect;

const CONSTANT_MACROS: &[(&str, &str)] = &[
    ("MINUTE", "60"),
    ("HOUR", "3600"),
    ("CONDOR_VERSION", "25.7.2"),
    ("IsLinux", "true"),
    ("IsWindows", "false"),
    ("IsMaster", "false"),
    ("OPSYSLEGACY", "$(OPSYS)"),
    ("OPSYSSHORTNAME", "$(OPSYSNAME)"),
    ("OPSYSANDVER", "$(OPSYSNAME)$(OPSYSMAJORVER)"),
    ("UNAME_ARCH", "$(UTSNAME_MACHINE)"),
    ("UNAME_OPSYS", "$(UTSNAME_SYSNAME)"),
    ("LOCALNAME", "$(SUBSYSTEM)"),
    ("COLLECTOR_HOST_STRING", "\"$(COLLECTOR_HOST)\""),
    ("UPDATE_INTERVAL", "300"),
    ("POLLING_INTERVAL", "5"),
    // A daemon resolves a relative path against `KUNTUR_DIR`.
    ("LOCAL_DIR", "."),
    ("LOG", "$(LOCAL_DIR)/log"),
    ("SPOOL", "$(LOCAL_DIR)/spool"),
    ("ETC", "$(LOCAL_DIR)"),
    ("LOCK", "$(LOG)"),
    ("RUN", "$(LOCK)"),
    ("RELEASE_DIR", "/usr"),
    ("BIN", "$(RELEASE_DIR)/bin"),
    ("SBIN", "$(RELEASE_DIR)/sbin"),
    ("LIB", "$(RELEASE_DIR)/lib"),
    ("LIBEXEC", "$(RELEASE_DIR)/libexec"),
    ("INCLUDE", "$(RELEASE_DIR)/include"),
    ("STANDARD", "1"),
    ("VANILLA", "5"),
    ("MPI", "8"),
    ("VM", "13"),
    ("IsStandard", "(TARGET.JobUniverse == $(STANDARD))"),
    ("IsVanilla", "(TARGET.JobUniverse == $(VANILLA))"),
    ("IsMPI", "(TARGET.JobUniverse == $(MPI))"),
    ("IsVM", "(TARGET.JobUniverse == $(VM))"),
    ("SmallJob", "(TARGET.ImageSize < 15360)"),
    ("MediumJob", "(!$(SmallJob) && !$(BigJob))"),
    ("BigJob", "(TARGET.ImageSize >= 51200)"),
    ("StateTimer", "(time() - MY.EnteredCurrentState)"),
    ("ActivityTimer", "(time() - MY.EnteredCurrentActivity)"),
    ("ActivationTimer", "(time() - (MY.JobStart ?: time()))"),
    ("StartIdleTime", "900"),
    ("ContinueIdleTime", "300"),
    ("MaxSuspendTime", "600"),
    ("BackgroundLoad", "0.3"),
    ("HighLoad", "0.5"),
    ("NonCondorLoadAvg", "(MY.TotalLoadAvg - MY.TotalCondorLoadAvg)"),
    ("CpuIdle", "($(NonCondorLoadAvg) <= $(BackgroundLoad))"),
    ("CpuBusy", "($(NonCondorLoadAvg) >= $(HighLoad))"),
    ("KeyboardBusy", "(MY.KeyboardIdle < 60)"),
    ("KeyboardNotBusy", "(!$(KeyboardBusy))"),
    ("ConsoleBusy", "(MY.ConsoleIdle < 60)"),
    ("JustCPU", "($(CpuBusy) && !$(KeyboardBusy))"),
    ("MachineBusy", "($(CpuBusy) || $(KeyboardBusy))"),
];

/// The subsystem of a view that is no daemon's.
const TOOL: &str = "TOOL";
/// The macros that are true in one subsystem. Kuntur's daemons do the work of the collector, shadow and starter.
const SUBSYSTEM_FLAGS: [(&str, &str); 8] = [
    ("IsNegotiator", "NEGOTIATOR"),
    ("IsCollector", "NEGOTIATOR"),
    ("IsSchedd", "SCHEDD"),
    ("IsShadow", "SCHEDD"),
    ("IsStartd", "STARTD"),
    ("IsStarter", "STARTD"),
    ("IsSubmit", "SUBMIT"),
    ("IsTool", TOOL),
];

/// Returns the unexpanded text of the predefined macro `name`, as `daemon` sees it.
pub(crate) fn get_text<'a>(daemon: Option<&'a str>, name: &str) -> Option<&'a str> {
    let find_constant = || CONSTANT_MACROS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
    get_subsystem_text(daemon, name)
        .or_else(|| find_constant().map(|(_, text)| *text))
        .or_else(|| detect::detect_on_demand(name))
}

/// Returns the text of `name` if it is a macro that differs between daemons.
pub(crate) fn get_subsystem_text<'a>(daemon: Option<&'a str>, name: &str) -> Option<&'a str> {
    let subsystem = daemon.unwrap_or(TOOL);
    if name.eq_ignore_ascii_case("SUBSYSTEM") {
        return Some(subsystem);
    }
    let (_, owner) = SUBSYSTEM_FLAGS.iter().find(|(flag, _)| flag.eq_ignore_ascii_case(name))?;
    Some(if *owner == subsystem { "true" } else { "false" })
}
