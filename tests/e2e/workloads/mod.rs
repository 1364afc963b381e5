//! The workload runner, on real Docker, runc, CNI plugins and Consul.

mod changes;
mod checks;
mod dev;
pub(crate) mod images;
mod life;
mod logs;
mod mesh;
mod networks;
pub(crate) mod site;
pub(crate) mod volumes;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// A task that runs a script with busybox, whichever the driver.
pub(crate) fn task(name: &str, driver: &str, script: &str) -> Value {
    let config = match driver {
        "docker" => json!({"image": images::TOOLS, "command": "busybox", "args": ["sh", "-c", script]}),
        _ => json!({"command": images::busybox(), "args": ["sh", "-c", script]}),
    };
    json!({"name": name, "driver": driver, "config": config, "kill_timeout": "0s"})
}

/// It serves its own name over HTTP, on the port with this label.
pub(crate) fn server(name: &str, driver: &str, label: &str) -> Value {
    task(name, driver, &format!("echo {name} > /local/index.html; exec httpd -f -h /local -p ${{NOMAD_PORT_{label}}}"))
}

pub(crate) async fn fetch(address: &str) -> Result<String, String> {
    let exchange = async {
        let (mut socket, mut answer) = (tokio::net::TcpStream::connect(address).await?, String::new());
        socket.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
        socket.read_to_string(&mut answer).await.map(|_| answer.lines().last().unwrap_or_default().to_owned())
    };
    exchange.await.map_err(|error| format!("{address}: {error}"))
}

/// `IP:PORT` on the host, from a status.
pub(crate) fn mapped(status: &Value, label: &str) -> String {
    let port = &status["result"]["ports"][label];
    format!("{}:{}", port["ip"].as_str().unwrap(), port["port"])
}
