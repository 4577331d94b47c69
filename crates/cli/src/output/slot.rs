//! Formatting of the slot attributes that several listings show.

use kuntur_classad::Ad;

pub fn get_text(slot: &Ad, name: &str) -> String {
    slot.string(name).unwrap_or_else(|| "_".into())
}

pub fn format_platform(slot: &Ad) -> String {
    format!("{}/{}", get_text(slot, "Arch").replace("X86_64", "x64"), get_text(slot, "OpSysAndVer"))
}

/// Returns the initials of the state and the activity: `Ui` for unclaimed and idle.
pub fn format_state_code(slot: &Ad) -> String {
    get_text(slot, "State").chars().take(1).chain(get_text(slot, "Activity").to_lowercase().chars().take(1)).collect()
}
