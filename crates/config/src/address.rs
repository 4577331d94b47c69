//! Network addresses, as HTCondor's configuration writes them, and those of this host.

use std::net::IpAddr;

/// Splits `host`, `host:port`, `[host]:port` or `<host:port?sock=name>` into its host and its port. Port 0 is `None`.
pub fn split_address(address: &str) -> (&str, Option<u16>) {
    let address = address.split('?').next().unwrap_or_default().trim_matches(['<', '>']);
    let host_and_port = address.rsplit_once(':').filter(|_| address.parse::<IpAddr>().is_err());
    let (host, port) = host_and_port.and_then(|(host, port)| Some((host, port.parse().ok()?))).unwrap_or((address, 0));
    (host.trim_matches(['[', ']']), (port != 0).then_some(port))
}

/// Returns each interface's name and address, except link-local IPv6 addresses. Loopback addresses come last, and IPv4
/// before IPv6.
pub fn list_interfaces() -> Vec<(String, IpAddr)> {
    let mut interfaces = Vec::new();
    for interface in nix::ifaddrs::getifaddrs().into_iter().flatten() {
        let Some(address) = interface.address else { continue };
        let ipv4 = address.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
        let ipv6 = address.as_sockaddr_in6().map(|address| address.ip()).filter(|ip| !ip.is_unicast_link_local());
        interfaces.extend(ipv4.or(ipv6.map(IpAddr::from)).map(|ip| (interface.interface_name, ip)));
    }
    interfaces.sort_by_key(|(_, ip)| (ip.is_loopback(), ip.is_ipv6()));
    interfaces
}

/// Returns the address of the first interface whose name or address matches one of `patterns`, in which `*` matches
/// any text.
pub fn find_interface_address(patterns: &[String]) -> Option<IpAddr> {
    let matches_text = |text: &str| patterns.iter().any(|pattern| matches_wildcard(pattern, text));
    let mut interfaces = list_interfaces().into_iter();
    interfaces.find(|(name, ip)| matches_text(name) || matches_text(&ip.to_string())).map(|(_, ip)| ip)
}

/// Returns whether `text` matches `pattern`, whose first `*` matches any text. Case is ignored.
pub(crate) fn matches_wildcard(pattern: &str, text: &str) -> bool {
    let pattern = pattern.to_ascii_lowercase();
    let text = text.to_ascii_lowercase();
    pattern.split_once('*').map_or(pattern == text, |(head, tail)| text.strip_circumfix(head, tail).is_some())
}
