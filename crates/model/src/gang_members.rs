//! The node ads of a gang's members, and the gang's policy for a member that exits or is lost.

use std::time::Duration;

use kuntur_classad::{Ad, Name};

use crate::{AllocationRule, Gang, JobAdError, attr};

/// The placeholder that `$(Node)` leaves in a gang's string attributes.
pub const NODE_PLACEHOLDER: &str = "$$(Node)";
const DEFAULT_REPLACEMENT_TIMEOUT: Duration = Duration::from_secs(600);

/// How a gang reacts when a member exits or is lost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GangFailurePolicy {
    pub on_member_loss: MemberLossAction,
    /// Whether the other members keep running after node 0 has exited.
    pub waits_for_all: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum MemberLossAction {
    #[default]
    Restart,
    /// Waits this long for a replacement, and then restarts the gang.
    Wait(Duration),
    Fail,
}

impl GangFailurePolicy {
    /// Also validates the gang's size and allocation rule. Returns the default for a job that is not a gang.
    pub fn from_ad(job: &Ad) -> Result<GangFailurePolicy, JobAdError> {
        let Some(gang) = Gang::from_ad(job)? else { return Ok(GangFailurePolicy::default()) };
        let on_member_loss = match parse_keyword(job, &attr::ON_MEMBER_LOSS, &["restart", "wait", "fail"])? {
            "wait" if matches!(gang.allocation_rule, AllocationRule::OneHost | AllocationRule::PerHost(_)) => {
                return Err(JobAdError::ReplacementNotSupported);
            }
            "wait" => MemberLossAction::Wait(parse_replacement_timeout(job)?),
            "fail" => MemberLossAction::Fail,
            _ => MemberLossAction::Restart,
        };
        let shutdown_policy = parse_keyword(job, &attr::SHUTDOWN_POLICY, &["WAIT_FOR_NODE0", "WAIT_FOR_ALL"])?;
        Ok(GangFailurePolicy { on_member_loss, waits_for_all: shutdown_policy == "WAIT_FOR_ALL" })
    }
}

/// Returns the one of `keywords` that attribute `name` has, ignoring case. The first is the default.
fn parse_keyword(job: &Ad, name: &Name, keywords: &'static [&'static str]) -> Result<&'static str, JobAdError> {
    if !job.contains(name) {
        return Ok(keywords[0]);
    }
    let value = job.string(name).unwrap_or_default();
    let keyword = keywords.iter().copied().find(|keyword| keyword.eq_ignore_ascii_case(&value));
    keyword.ok_or_else(|| JobAdError::UnknownKeyword { attribute: name.clone(), keywords })
}

fn parse_replacement_timeout(job: &Ad) -> Result<Duration, JobAdError> {
    let name = &*attr::REPLACEMENT_TIMEOUT;
    let seconds = job.int(name).and_then(|seconds| u32::try_from(seconds).ok()).filter(|seconds| *seconds > 0);
    match seconds {
        Some(seconds) => Ok(Duration::from_secs(seconds.into())),
        None if job.contains(name) => Err(JobAdError::InvalidDuration(name.clone())),
        None => Ok(DEFAULT_REPLACEMENT_TIMEOUT),
    }
}

/// Returns the ad of member `node` of the gang `job`, with `Node` set and [`NODE_PLACEHOLDER`] substituted.
pub fn to_node_ad(job: &Ad, node: u32) -> Ad {
    let substituted = job.iter().filter_map(|(name, expr)| {
        let text = expr.as_literal()?.as_str().filter(|text| text.contains(NODE_PLACEHOLDER))?;
        Some((name, text.replace(NODE_PLACEHOLDER, &node.to_string())))
    });
    let mut ad = job.clone().with(&*attr::NODE, i64::from(node));
    ad.extend(substituted);
    ad
}

/// Returns `Node` from a gang member's ad, or `None` for any other job.
pub fn get_node_number(job: &Ad) -> Option<i64> {
    Gang::is_gang_job(job).then(|| job.int(&*attr::NODE))?
}
