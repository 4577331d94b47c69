//! A host's membership of a shared pool, and the token with which it joins.

use std::fmt;
use std::net::{IpAddr, ToSocketAddrs};
use std::str::FromStr;

use anyhow::{Context, Result};
use kuntur_config::{Config, find_interface_address, list_interfaces, split_address};
use serde::{Deserialize, Serialize};

use crate::credentials::{Credential, Identity, PoolKey, Role};
use crate::{CertificatePin, DaemonAddress};

pub const SCHEDD_PORT: u16 = 9619;

/// The addresses and the certificate pin of a pool's managers. They are not secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    /// Each is `host:port`. One is the leader, and the others are standbys.
    pub managers: Vec<String>,
    pub pin: CertificatePin,
}

impl Membership {
    pub fn get_manager_addresses(&self, token: &str) -> Vec<DaemonAddress> {
        let to_daemon_address =
            |address: &String| DaemonAddress { address: address.clone(), pin: Some(self.pin), token: token.into() };
        self.managers.iter().map(to_daemon_address).collect()
    }
}

/// The secrets that a host or user receives in exchange for an invitation.
#[derive(Clone, Serialize, Deserialize)]
pub struct JoinCredentials {
    pub credential: Credential,
    pub token: String,
    /// The derived key, for a schedd.
    #[serde(with = "hex")]
    pub key: Vec<u8>,
}

impl JoinCredentials {
    /// Creates the credentials of a holder of the pool `key`.
    pub fn self_issued(identity: Identity, key: &PoolKey) -> JoinCredentials {
        JoinCredentials {
            token: key.issue_self_token(&identity),
            credential: Credential::self_issued(identity),
            key: key.secret().to_vec(),
        }
    }
}

/// An invitation with the pool's addresses and pin, encoded as `role@managers/pin/invitation`.
///
/// It is displayed as a `kuntur join` command that reads it from a pipe, because every local user can read a command
/// line.
#[derive(Clone, PartialEq)]
pub struct JoinToken {
    pub role: Role,
    pub pool: Membership,
    pub invitation: String,
}

impl fmt::Display for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let JoinToken { role, pool: Membership { managers, pin }, invitation } = self;
        write!(f, "echo \"{role}@{}/{pin}/{invitation}\" | kuntur join", managers.join(","))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("this is not a complete join token; `kuntur invite` on the manager prints one")]
pub struct ParseJoinTokenError;

impl FromStr for JoinToken {
    type Err = ParseJoinTokenError;

    /// Tolerates line wrapping and the surrounding command, as in pasted text.
    fn from_str(text: &str) -> Result<JoinToken, ParseJoinTokenError> {
        let text = text.split('"').nth(1).unwrap_or(text).trim_start_matches('\u{feff}');
        let line: String = text.split_whitespace().collect();
        let parse = || {
            let (role, rest) = line.split_once('@')?;
            let [managers, pin, invitation] = rest.split('/').collect::<Vec<_>>().try_into().ok()?;
            let pool =
                Membership { managers: managers.split(',').map(str::to_owned).collect(), pin: pin.parse().ok()? };
            Some(JoinToken { role: role.parse().ok()?, pool, invitation: invitation.to_owned() })
        };
        parse().ok_or(ParseJoinTokenError)
    }
}

/// Returns the managers in `COLLECTOR_HOST`, by default those in `CONDOR_HOST`, each as `host:port`.
pub fn get_configured_managers(config: &Config) -> Result<Vec<String>> {
    let default_port = config.get_required::<i64>("COLLECTOR_PORT")?.try_into()?;
    let format_entry = |entry: &String| {
        let (host, port) = split_address(entry);
        format_address(host, port.unwrap_or(default_port))
    };
    Ok(config.get_list("COLLECTOR_HOST").iter().map(format_entry).collect())
}

/// Returns whether `host` is a name or an address of this host. It makes no DNS lookup.
pub fn is_this_host(config: &Config, host: &str) -> bool {
    if let Ok(address) = host.parse::<IpAddr>() {
        return address.is_loopback() || list_interfaces().iter().any(|(_, own)| *own == address);
    }
    let own_names = ["FULL_HOSTNAME", "HOSTNAME"].into_iter().filter_map(|knob| config.get_text(knob));
    own_names.chain(["localhost".into()]).any(|name| name.eq_ignore_ascii_case(host))
}

pub fn format_address(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// Returns the host part of `address`, which is `host:port`.
pub fn parse_host(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']'])
}

/// Returns the host that other hosts connect to: `NETWORK_HOSTNAME` or `TCP_FORWARDING_HOST`, else the address of the
/// selected interface, else `FULL_HOSTNAME` if it resolves to a non-loopback address, else the first non-loopback address.
pub fn get_advertised_host(config: &Config) -> Result<String> {
    let is_routable = |name: &String| {
        (name.as_str(), 0)
            .to_socket_addrs()
            .is_ok_and(|mut addresses| addresses.any(|address| !address.ip().is_loopback()))
    };
    let find_first_address = || list_interfaces().into_iter().map(|(_, ip)| ip).find(|ip| !ip.is_loopback());
    let selected_address = select_interface_address(config)?;
    config
        .get_text("NETWORK_HOSTNAME")
        .or_else(|| config.get_text("TCP_FORWARDING_HOST"))
        .or_else(|| selected_address.map(|ip| ip.to_string()))
        .or_else(|| config.get_text("FULL_HOSTNAME").filter(is_routable))
        .or_else(|| find_first_address().map(|ip| ip.to_string()))
        .context("this host has no address that other hosts can connect to; set NETWORK_HOSTNAME")
}

/// Returns the only address that a shared pool's daemon listens on, or `None` for all addresses.
pub fn get_listening_address(config: &Config) -> Result<Option<IpAddr>> {
    if config.get_required("BIND_ALL_INTERFACES")? { Ok(None) } else { select_interface_address(config) }
}

/// Returns the address that `NETWORK_INTERFACE` selects, or `None` if the daemons use every interface.
fn select_interface_address(config: &Config) -> Result<Option<IpAddr>> {
    let knob = "NETWORK_INTERFACE";
    let patterns = config.get_text(knob).map_or_else(|| vec!["*".into()], |_| config.get_list(knob));
    if patterns == ["*"] && config.get_required("BIND_ALL_INTERFACES")? {
        return Ok(None);
    }
    let build_error = || {
        let interfaces: Vec<_> = list_interfaces().iter().map(|(name, ip)| format!("{name} ({ip})")).collect();
        config.error(knob, format!("`{}` matches none of {}", patterns.join(", "), interfaces.join(", ")))
    };
    Ok(Some(find_interface_address(&patterns).ok_or_else(build_error)?))
}
