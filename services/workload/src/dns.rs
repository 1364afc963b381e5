//! The resolv.conf that tasks get.

use std::convert::Infallible;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use pillion_schemas::kinds::workload::Dns;
use pillion_sys::{files, text};
use resolv_conf::ScopedIp;

use crate::settings::Settings;

/// Unlike a spec's [`Dns`], this can have a server with a scope, as in `fe80::1%eth0`.
#[derive(Default)]
pub(crate) struct ResolvConf {
    pub(crate) servers: Vec<ScopedIp>,
    pub(crate) searches: Vec<String>,
    pub(crate) options: Vec<String>,
}

impl From<&Dns> for ResolvConf {
    fn from(Dns { servers, searches, options }: &Dns) -> Self {
        let servers = servers.iter().copied().map(Into::into).collect();
        Self { servers, searches: searches.clone(), options: options.clone() }
    }
}

/// This holds the host's resolv.conf, and the one behind it if that names a stub.
#[derive(Default, PartialEq)]
pub(crate) struct HostDns {
    pub(crate) own: String,
    pub(crate) upstream: String,
}

impl HostDns {
    /// A file that is missing names no server, as for the C library.
    pub(crate) async fn read(settings: &Settings) -> Self {
        let (own, upstream) = (settings.network.resolv_conf.clone(), settings.network.upstream_resolv_conf.clone());
        files::blocking(move || Ok(Self { own: read(&own), upstream: read(&upstream) })).await.unwrap_or_default()
    }

    /// Each list comes from the first of `chosen` that has it, or else from the host.
    pub(crate) fn render(&self, chosen: &[ResolvConf], is_isolated: bool) -> String {
        let mut host = parse(&self.own);
        if is_isolated {
            if host.servers.iter().all(is_for_the_host_alone) {
                host.servers = parse(&self.upstream).servers;
            }
            host.servers.retain(|server| !is_for_the_host_alone(server));
        }
        let first_with = |has: fn(&ResolvConf) -> bool| chosen.iter().find(|dns| has(dns)).unwrap_or(&host);
        let servers = &first_with(|dns| !dns.servers.is_empty()).servers;
        let searches = &first_with(|dns| !dns.searches.is_empty()).searches;
        let options = &first_with(|dns| !dns.options.is_empty()).options;
        let mut text = String::from_iter(servers.iter().map(|server| format!("nameserver {server}\n")));
        for (keyword, words) in [("search", searches), ("options", options)] {
            if !words.is_empty() {
                text += &format!("{keyword} {}\n", words.join(" "));
            }
        }
        text
    }
}

fn read(path: &Path) -> String {
    text::decode_lossy(&std::fs::read(path).unwrap_or_default())
}

/// Another network namespace has neither the host's loopback nor the link that a scope names.
fn is_for_the_host_alone(server: &ScopedIp) -> bool {
    matches!(server, ScopedIp::V6(_, Some(_))) || IpAddr::from(server).is_loopback()
}

/// The library's own parser refuses the scope of an interface such as `br-lan` or `eth0.7`.
pub(crate) fn name_server(text: &str) -> Option<ScopedIp> {
    match text.split_once('%') {
        Some((address, scope)) if !scope.is_empty() && !scope.contains(char::is_whitespace) => {
            Some(ScopedIp::V6(address.parse().ok()?, Some(scope.into())))
        }
        _ => text.parse().ok(),
    }
}

fn parse(text: &str) -> ResolvConf {
    let (config, _bad_lines) = resolv_conf::Config::parse_with_errors(text.as_bytes());
    // The library drops such scopes, and the options that it does not know, so those lines are taken as written.
    let after =
        |keyword| text.lines().filter_map(move |line| line.split(['#', ';']).next()?.trim().strip_prefix(keyword));
    ResolvConf {
        servers: after("nameserver").filter_map(|rest| name_server(rest.split_whitespace().next()?)).collect(),
        searches: config.get_last_search_or_domain().cloned().collect(),
        options: after("options").flat_map(str::split_whitespace).map(Into::into).collect(),
    }
}

/// Calls `changed` when the host's files change. It polls, since they are often links into a directory that is replaced.
pub(crate) async fn follow(settings: &Settings, changed: impl Fn()) -> Infallible {
    let mut last = HostDns::read(settings).await;
    loop {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let now = HostDns::read(settings).await;
        if now != last {
            last = now;
            changed();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stub_serves_only_the_hosts_network_and_the_spec_wins() {
        let host = HostDns {
            own: "# stub\nnameserver 127.0.0.53\noptions edns0\nsearch corp.test\n".into(),
            upstream: "nameserver 10.0.0.2 # dhcp\n".into(),
        };
        let rest = "search corp.test\noptions edns0\n";
        assert_eq!(host.render(&[], false), format!("nameserver 127.0.0.53\n{rest}"));
        assert_eq!(host.render(&[ResolvConf::default()], true), format!("nameserver 10.0.0.2\n{rest}"));
        let (own, of_cni) = (parse("nameserver 10.0.0.9"), parse("nameserver 10.9.0.1\nsearch cni.test"));
        assert_eq!(host.render(&[own, of_cni], true), "nameserver 10.0.0.9\nsearch cni.test\noptions edns0\n");
    }

    #[test]
    fn a_server_on_one_of_the_hosts_links_serves_only_the_hosts_network() {
        let own = "nameserver fe80::1%eth0\nnameserver fe80::2%br-lan.7\n";
        let host = HostDns { own: own.into(), upstream: "nameserver 10.0.0.2\n".into() };
        assert_eq!(host.render(&[], false), own);
        assert_eq!(host.render(&[], true), "nameserver 10.0.0.2\n");
    }

    #[test]
    fn a_bad_line_costs_no_other_and_unknown_options_are_passed_on() {
        let own = "nameserver nonsense\nnameserver fe80::1%eth0\nnameserver 10.0.0.2\nsearch a.test\ndomain b.test\n\
                   options ndots:1 insecure1 # why\noptions\trotate\n";
        let rendered = HostDns { own: own.into(), upstream: String::new() }.render(&[], true);
        assert_eq!(rendered, "nameserver 10.0.0.2\nsearch b.test\noptions ndots:1 insecure1 rotate\n");
    }

    #[test]
    fn a_comment_in_another_encoding_or_a_byte_order_mark_costs_no_server() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for start in [&b"# B\xfcro\n"[..], b"\xef\xbb\xbf"] {
            std::fs::write(&file, [start, b"nameserver 10.0.0.2\r\nsearch a.test\r\n"].concat()).unwrap();
            let host = HostDns { own: read(file.path()), upstream: String::new() };
            assert_eq!(host.render(&[], true), "nameserver 10.0.0.2\nsearch a.test\n");
        }
    }
}
