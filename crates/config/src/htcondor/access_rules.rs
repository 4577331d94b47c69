//! `ALLOW_*` and `DENY_*`. Tokens replace the rules about hosts and daemons, but a rule that restricts users would be
//! lost, and so is rejected.

use crate::address::matches_wildcard;
use crate::macros::split_list;

/// The identities that HTCondor gives to clients without a credential. Kuntur accepts no such client.
const UNAUTHENTICATED_USERS: [&str; 5] =
    ["anonymous@*", "condor_anonymous_user@*", "unauthenticated@*", "*@unmapped", "*@unmappeduser"];
const LEVELS: &str = "READ WRITE ADMINISTRATOR CONFIG OWNER DAEMON NEGOTIATOR ADVERTISE CLIENT";
const REMEDY: &str = "restrict who submits with `SUBMIT_REQUIREMENT_NAMES`, and who runs with `START`";

/// Returns the reason for rejecting the knob `name` with the expanded `text`, if it is a rule that restricts users.
pub(crate) fn find_user_restriction(name: &str, text: &str, uid_domain: &str) -> Option<String> {
    let name = name.to_ascii_uppercase();
    let (action, level) = name.trim_prefix("HOST").split_once('_')?;
    let level = LEVELS.split(' ').find(|known| level.split('_').next() == Some(known))?;
    // The other levels are for daemons and admins, and each needs a token for its role.
    let is_user_level = matches!(level, "READ" | "WRITE");
    let is_every_user = |user: &str| match user.split_once('@') {
        Some(("*", domain)) => matches_wildcard(domain, uid_domain),
        _ => user == "*",
    };
    // An entry for some hosts may not cover the submit host, so it does not make a list of users redundant.
    let is_person = |user: &str| !is_every_user(user) && !user.starts_with("condor") && !user.starts_with("*@");
    let lists_people = split_list(text).filter_map(get_user).any(is_person);
    let admits_every_user = |entry: &str| match lists_people {
        true => is_every_user(entry.trim_suffix("/*")) && !entry.trim_suffix("/*").contains('/'),
        false => get_user(entry).is_none_or(is_every_user),
    };
    match action {
        "ALLOW" if is_user_level && !split_list(text).any(admits_every_user) => {
            Some(format!("it admits only some users; {REMEDY}"))
        }
        "DENY" => {
            let denies_users = |entry: &&str| match get_user(entry) {
                None => is_user_level && *entry == "*",
                Some("*") => is_user_level && entry.ends_with("/*"),
                Some(user) => !UNAUTHENTICATED_USERS.iter().any(|pattern| matches_wildcard(pattern, user)),
            };
            split_list(text).find(denies_users).map(|entry| format!("`{entry}` denies users; {REMEDY}"))
        }
        _ => None,
    }
}

/// Returns the user of `user/host`, `user@domain` or `+netgroup`, or `None` if `entry` is only a host or a subnet.
fn get_user(entry: &str) -> Option<&str> {
    let is_address = |text: &str| text.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok();
    match entry.split_once('/') {
        Some((user, _)) => (!is_address(user)).then_some(user),
        None => (entry.contains('@') || entry.starts_with('+')).then_some(entry),
    }
}
