//! Access control for the pages that contain job names, item names and error messages.

use super::wire::Headers;
use std::net::IpAddr;

/// A local reverse proxy or tunnel makes every remote client appear as a loopback peer.
fn is_proxy_header(header: &str) -> bool {
    header.starts_with("x-forwarded-")
        || ["forwarded", "via", "x-real-ip", "cf-connecting-ip"].contains(&header)
}

/// Returns the reason to reject a request from `peer`, or `None` if it may see the details.
pub fn get_rejection_reason(
    peer: IpAddr,
    headers: &Headers,
    public_hosts: &[String],
) -> Option<&'static str> {
    let is_public = |host: &str| {
        public_hosts
            .iter()
            .any(|public| strip_port(public).eq_ignore_ascii_case(host))
    };
    // Prevents DNS rebinding: a web page can resolve its name to 127.0.0.1, but cannot set `Host`.
    let is_local =
        |host: &str| host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_loopback);
    let list_hosts = || headers.get_values("host").map(strip_port);
    if headers.0.iter().any(|(header, _)| is_proxy_header(header)) {
        Some("this is not served through a proxy")
    } else if !is_loopback(peer) && !list_hosts().any(is_public) {
        Some("this is served to loopback only; see --public-host")
    } else if !list_hosts().all(|host| is_public(host) || is_local(host)) {
        Some("the Host is not this poller's; see --public-host")
    } else {
        None
    }
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

/// Returns `host` without its port and IPv6 brackets.
fn strip_port(host: &str) -> &str {
    let has_port = |(name, _): &(&str, &str)| name.ends_with(']') || !name.contains(':');
    host.rsplit_once(':')
        .filter(has_port)
        .map_or(host, |(name, _)| name)
        .trim_matches(['[', ']'])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_served(peer: &str, hosts: &[&str], public: &[&str]) -> bool {
        let headers = Headers(
            hosts
                .iter()
                .map(|host| ("host".into(), host.to_string()))
                .collect(),
        );
        let public: Vec<_> = public.iter().map(|host| host.to_string()).collect();
        get_rejection_reason(peer.parse().unwrap(), &headers, &public).is_none()
    }

    #[test]
    fn loopback_is_served_under_its_own_names() {
        for peer in ["127.0.0.1", "::1", "::ffff:127.0.0.1"] {
            for hosts in [
                &["LocalHost:8080"][..],
                &["127.0.0.1"],
                &["[::1]:8080"],
                &["[::1]"],
                &[],
            ] {
                assert!(is_served(peer, hosts, &[]), "{peer} {hosts:?}");
            }
            for hosts in [
                &["localhost.example"][..],
                &["127.0.0.1.example:80"],
                &[""],
                &["localhost", "a.example"],
            ] {
                assert!(!is_served(peer, hosts, &["box"]), "{peer} {hosts:?}");
            }
        }
    }

    #[test]
    fn remote_peer_needs_a_public_host() {
        for hosts in [&["localhost"][..], &["box"], &[]] {
            assert!(!is_served("192.0.2.7", hosts, &[]), "{hosts:?}");
        }
        assert!(!is_served("192.0.2.7", &["localhost"], &["box"]));
        assert!(is_served("192.0.2.7", &["Box:8080"], &["box"]));
        assert!(is_served(
            "2001:db8::7",
            &["[2001:db8::1]:8080"],
            &["2001:db8::1"]
        ));
    }
}
