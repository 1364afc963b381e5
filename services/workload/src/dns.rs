//! The resolv.conf that tasks get.

use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use pillion_schemas::kinds::workload::Dns;
use pillion_sys::files;
use resolv_conf::ScopedIp;

use crate::settings::Settings;

/// This holds the host's resolv.conf, and the one behind it if that names a stub.
#[derive(Default, PartialEq)]
pub(crate) struct HostDns {
    own: String,
    upstream: String,
}

impl HostDns {
    /// A file that is missing names no server, as for the C library.
    pub(crate) async fn read(settings: &Settings) -> Self {
        let (own, upstream) = (settings.network.resolv_conf.clone(), settings.network.upstream_resolv_conf.clone());
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        files::blocking(move || Ok(Self { own: read(own), upstream: read(upstream) })).await.unwrap_or_default()
    }

    /// Each list comes from the first of `chosen` that has it, or else from the host.
    pub(crate) fn render(&self, chosen: &[&Dns], is_isolated: bool) -> String {
        let mut host = parse(&self.own);
        if is_isolated {
            // The host's loopback cannot be reached from another network namespace.
            if host.servers.iter().all(IpAddr::is_loopback) {
                host.servers = parse(&self.upstream).servers;
            }
            host.servers.retain(|server| !server.is_loopback());
        }
        let first_with = |has: fn(&Dns) -> bool| chosen.iter().copied().find(|dns| has(dns)).unwrap_or(&host);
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

fn parse(text: &str) -> Dns {
    let (config, _bad_lines) = resolv_conf::Config::parse_with_errors(text.as_bytes());
    // A server with a scope, as in fe80::1%eth0, names one of the host's interfaces.
    let servers = config.nameservers.iter().filter(|server| !matches!(server, ScopedIp::V6(_, Some(_))));
    // The library drops the options that it does not know, so they are passed on as they were written.
    let options = text.lines().filter_map(|line| line.split(['#', ';']).next()?.trim().strip_prefix("options"));
    Dns {
        servers: servers.map(IpAddr::from).collect(),
        searches: config.get_last_search_or_domain().cloned().collect(),
        options: options.flat_map(str::split_whitespace).map(Into::into).collect(),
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
        assert_eq!(host.render(&[&Dns::default()], true), format!("nameserver 10.0.0.2\n{rest}"));
        let (own, of_cni) = (parse("nameserver 10.0.0.9"), parse("nameserver 10.9.0.1\nsearch cni.test"));
        assert_eq!(host.render(&[&own, &of_cni], true), "nameserver 10.0.0.9\nsearch cni.test\noptions edns0\n");
    }

    #[test]
    fn a_bad_line_costs_no_other_and_unknown_options_are_passed_on() {
        let own = "nameserver nonsense\nnameserver fe80::1%eth0\nnameserver 10.0.0.2\nsearch a.test\ndomain b.test\n\
                   options ndots:1 insecure1 # why\noptions\trotate\n";
        let rendered = HostDns { own: own.into(), upstream: String::new() }.render(&[], true);
        assert_eq!(rendered, "nameserver 10.0.0.2\nsearch b.test\noptions ndots:1 insecure1 rotate\n");
    }
}
