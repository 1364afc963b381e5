//! Exits with 0 if the service in this container is ready, and otherwise says what it waits for.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(4);

fn main() -> ExitCode {
    let checked = match (std::env::var("CSI_ENDPOINT"), std::env::var("PILLION_HTTP")) {
        (Ok(endpoint), _) => UnixStream::connect(endpoint.trim_start_matches("unix://")).map(drop),
        (_, Ok(listener)) => readiness(&listener),
        _ => Err(io::Error::other("PILLION_HTTP is not set")),
    };
    let Err(problem) = checked else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stdout(), "{problem}");
    ExitCode::FAILURE
}

fn readiness(listener: &str) -> io::Result<()> {
    let on_loopback = || Some((Ipv4Addr::LOCALHOST, listener.rsplit(':').next()?.parse::<u16>().ok()?).into());
    let address = listener.parse::<SocketAddr>().ok().or_else(on_loopback);
    let address = address.ok_or_else(|| io::Error::other("PILLION_HTTP is not an address"))?;
    let mut socket = TcpStream::connect_timeout(&address, TIMEOUT)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.write_all(b"GET /readyz HTTP/1.0\r\n\r\n")?;
    let mut response = String::new();
    socket.read_to_string(&mut response)?;
    match response.split(' ').nth(1) {
        Some("200") => Ok(()),
        _ => Err(io::Error::other(response.lines().last().unwrap_or("no answer").to_owned())),
    }
}
