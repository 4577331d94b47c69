//! The `State` attribute of a slot ad.

use kuntur_classad::Ad;

use crate::attr;

pub const SLOT_STATES: [&str; 7] = ["Absent", "Claimed", "Drained", "Matched", "Owner", "Preempting", "Unclaimed"];

/// Returns the `State` of `slot`, or `Other` if it is not in `SLOT_STATES`. A startd can advertise any string.
pub fn get_slot_state(slot: &Ad) -> &'static str {
    let advertised_state = slot.value(&*attr::STATE);
    SLOT_STATES.into_iter().find(|state| advertised_state.as_str() == Some(state)).unwrap_or("Other")
}
