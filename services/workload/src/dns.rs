//! The resolv.conf that tasks get.

use std::convert::Infallible;
use std::fmt::Write;
use std::net::IpAddr;
use std::time::Duration;

use pillion_schemas::kinds::workload::Dns;
use pillion_sys::files;

use crate::settings::Settings;

/// The host's resolv.conf, and the one behind it if that names a stub.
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

    /// Each list comes from the first of `chosen` that has it, or else from the host. No I/O.
    pub(crate) fn render(&self, chosen: &[&Dns], is_isolated: bool) -> String {
        let mut host = parse(&self.own);
        if is_isolated {
            // The host's loopback cannot be reached from another network namespace.
            let reachable =
                |dns: &Dns| Vec::from_iter(dns.servers.iter().copied().filter(|server| !server.is_loopback()));
            host.servers = Some(reachable(&host))
                .filter(|servers| !servers.is_empty())
                .unwrap_or_else(|| reachable(&parse(&self.upstream)));
        }
        let sources = || chosen.iter().copied().chain([&host]);
        let mut text = String::new();
        for server in sources().map(|dns| &dns.servers).find(|all| !all.is_empty()).into_iter().flatten() {
            let _ = writeln!(text, "nameserver {server}");
        }
        let searches = sources().map(|dns| &dns.searches).find(|all| !all.is_empty());
        for (word, list) in
            [("search", searches), ("options", sources().map(|dns| &dns.options).find(|all| !all.is_empty()))]
        {
            text.extend(list.map(|list| format!("{word} {}\n", list.join(" "))));
        }
        text
    }
}

fn parse(text: &str) -> Dns {
    let mut dns = Dns::default();
    for line in text.lines() {
        let mut words = line.split(['#', ';']).next().unwrap_or_default().split_whitespace();
        match words.next() {
            Some("nameserver") => dns.servers.extend(words.next().and_then(|server| server.parse::<IpAddr>().ok())),
            Some("search" | "domain") => dns.searches = words.map(Into::into).collect(),
            Some("options") => dns.options.extend(words.map(Into::into)),
            _ => {}
        }
    }
    dns
}

/// Polls, since the file is often a link into a directory that is itself replaced.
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
}
