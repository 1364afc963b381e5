//! A group's network, found again without its record.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use nix::sched::{CloneFlags, setns};
use pillion_schemas::kinds::workload::{Mapping, Mode, WorkloadSpec};
use pillion_sys::files;
use serde_json::json;

use super::{Wanted, cni};
use crate::group::Group;
use crate::memory::Attachment;
use crate::ports::Ports;
use crate::runner::Runner;

impl Runner {
    /// `reported` is the address in a status that is `ready` for this very spec. A bridge network that still has it is
    /// kept. Of any other, this gives what it takes to tear it down.
    pub(crate) async fn find_network(
        &self,
        group: &Group,
        spec: Option<&WorkloadSpec>,
        ports: &Ports,
        reported: Option<IpAddr>,
        has_holder: bool,
    ) -> Option<Attachment> {
        let wanted = spec.and_then(|spec| Wanted::of(spec, ports));
        if wanted.is_none() && !has_holder && !group.namespace().exists() {
            return None;
        }
        let address = files::attempt("enter", &group.namespace(), address_in).await.ok().flatten();
        let is_bridged = address.is_some_and(|address| self.settings.network.bridge_subnet.contains(&address));
        let mode = wanted.as_ref().filter(|_| !is_bridged).map_or(Mode::Bridge, |wanted| wanted.mode.clone());
        let configuration = self.network_configuration(group, &mode).await.unwrap_or_else(|_| json!({"plugins": []}));
        // The firewall plugin finds its rules by the address.
        let result = address.map(|address| {
            json!({"cniVersion": configuration["cniVersion"], "ips": [{"version": "4", "address": format!("{address}/32")}]})
        });
        let (address, added) = (address.map(IpAddr::from), cni::plugins(&configuration).len());
        let found = Attachment { has_holder, configuration, result, ..Attachment::default() };
        Some(match wanted.filter(|wanted| is_bridged && wanted.mode == Mode::Bridge && address == reported) {
            Some(Wanted { signature, ports, .. }) => Attachment { signature, ports, added, address, ..found },
            // The port mapper removes all of a group's rules, but only if it is given some port.
            None => Attachment { ports: vec![Mapping { ip: Ipv4Addr::UNSPECIFIED.into(), port: 1, to: 1 }], ..found },
        })
    }
}

fn address_in(namespace: &Path) -> io::Result<Option<Ipv4Addr>> {
    let namespace = File::open(namespace)?;
    // On a thread of its own, which ends inside the namespace.
    let read = std::thread::spawn(move || {
        setns(&namespace, CloneFlags::CLONE_NEWNET)?;
        fs::read_to_string("/proc/thread-self/net/fib_trie")
    });
    let routes = read.join().unwrap_or_else(|_| Err(io::Error::other("the thread has failed")))?;
    let own = routes.lines().zip(routes.lines().skip(1)).filter(|(_, kind)| kind.trim() == "/32 host LOCAL");
    Ok(own.filter_map(|(line, _)| line.rsplit(' ').next()?.parse::<Ipv4Addr>().ok()).find(|ip| !ip.is_loopback()))
}
