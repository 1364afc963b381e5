//! Reserves loopback ports that stay free until their server has bound them, and across its restarts.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

use anyhow::Context;

pub struct Port {
    pub number: u16,
    /// Other pillion processes pass over a port whose name is taken. The kernel frees it at exit.
    _reservation: UnixDatagram,
}

impl Port {
    /// These ports lie above Consul's range for sidecars, and below the one that Linux uses for outgoing connections.
    pub const RANGE: std::ops::Range<u16> = 22000..32000;

    pub fn reserve() -> anyhow::Result<Self> {
        let attempt = |number| {
            let name = net::SocketAddr::from_abstract_name(format!("pillion-port-{number}")).ok()?;
            let port = Self { number, _reservation: UnixDatagram::bind_addr(&name).ok()? };
            let is_free = TcpListener::bind(port.address()).is_ok() && UdpSocket::bind(port.address()).is_ok();
            is_free.then_some(port)
        };
        (0..1000)
            .find_map(|_| attempt(fastrand::u16(Self::RANGE)))
            .context("no loopback port from 22000 to 32000 is free")
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }
}
