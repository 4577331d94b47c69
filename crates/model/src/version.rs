//! The version that commands print and daemons advertise.

use std::env::consts::{ARCH, OS};

use kuntur_classad::Ad;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The release whose languages Kuntur follows. Clients choose their flags by this number.
const HTCONDOR_VERSION: &str = "25.7.2";

pub fn format_condor_version() -> String {
    format!("$CondorVersion: {HTCONDOR_VERSION} Kuntur {VERSION} $")
}

pub fn format_condor_platform() -> String {
    format!("$CondorPlatform: {ARCH}_{OS} $")
}

/// Returns the version attributes of a daemon's ad.
pub fn get_attributes() -> Ad {
    Ad::new()
        .with("KunturVersion", VERSION)
        .with("CondorVersion", format_condor_version())
        .with("CondorPlatform", format_condor_platform())
}
