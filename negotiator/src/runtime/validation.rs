//! Validates that a startd advertises only its own slots and claims.

use kuntur_classad::{Ad, Expr};
use kuntur_model::ClaimId;
use kuntur_protocol::credentials::get_host_name;
use kuntur_protocol::messages::{Claim, MachineUpdate, SlotChange, StartdToNegotiator};

/// The submitter name becomes a key in the store.
const MAX_SUBMITTER_LENGTH: usize = 8192;

/// Returns an error if `message` has a slot or claim that `startd` cannot own. `next_claim` is the lowest unused claim
/// id.
pub fn validate_startd_message(startd: &str, message: &StartdToNegotiator, next_claim: ClaimId) -> Result<(), String> {
    let claims = match message {
        StartdToNegotiator::Hello { claims, .. } | StartdToNegotiator::Update(MachineUpdate { claims, .. }) => {
            &claims[..]
        }
        StartdToNegotiator::CommandResult(..) | StartdToNegotiator::Goodbye => &[],
    };
    if let Some(Claim { id, .. }) = claims.iter().find(|claim| !is_valid_claim(claim, next_claim)) {
        return Err(format!(
            "machine {startd} reports claim {id}, which has an invalid id, submitter or amount; restart its startd"
        ));
    }
    let is_own_slot = |name: &str| name.split_once('@').is_some_and(|(_, machine)| machine == startd);
    let is_own_claim = |claim: &Claim| is_own_slot(&claim.parent_slot) && is_own_slot(&claim.slot);
    // The value must be a literal, because an expression could evaluate differently for each job.
    let has_valid_literal = |ad: &Ad, name: &str, is_full_ad: bool, is_valid: &dyn Fn(&str) -> bool| {
        ad.get(name)
            .map_or(!is_full_ad, |text: &Expr| text.as_literal().and_then(|text| text.as_str()).is_some_and(is_valid))
    };
    let is_own_ad = |ad: &Ad, is_full_ad| {
        has_valid_literal(ad, "Name", is_full_ad, &is_own_slot)
            && has_valid_literal(ad, "Machine", is_full_ad, &|host| host == get_host_name(startd))
    };
    let is_own_change = |change: &SlotChange| match change {
        SlotChange::Put(ad) => is_own_ad(ad, true),
        SlotChange::Copy { source: name, set, .. } | SlotChange::Patch { name, set, .. } => {
            is_own_slot(name) && is_own_ad(set, false)
        }
        SlotChange::Remove(name) => is_own_slot(name),
    };
    let has_own_slots = match message {
        StartdToNegotiator::Hello { slots, .. } => slots.iter().all(|ad| is_own_ad(ad, true)),
        StartdToNegotiator::Update(update) => update.slots.iter().all(is_own_change),
        StartdToNegotiator::CommandResult(..) | StartdToNegotiator::Goodbye => true,
    };
    let owns_everything = has_own_slots && claims.iter().all(is_own_claim);
    owns_everything.ok_or_else(|| {
        format!(
            "the machine {startd} may advertise only slots named SLOT@{startd} whose Machine is {:?}; leave Name, Machine \
             and FULL_HOSTNAME out of its configuration, or have it join under another name from `kuntur invite machine NAME`",
            get_host_name(startd)
        )
    })
}

/// Negative amounts are invalid, because they would reduce the usage of a limit.
fn is_valid_claim(Claim { id, submitter, info, .. }: &Claim, next_claim: ClaimId) -> bool {
    let mut amounts = info.limits.iter().map(|(_, units)| units).chain([info.weight]);
    *id < next_claim && submitter.len() <= MAX_SUBMITTER_LENGTH && amounts.all(|amount| amount >= 0.0)
}
