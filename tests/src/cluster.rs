//! Three NATS servers in one cluster.

use std::path::Path;
use std::time::Duration;

use pillion_local::{NatsServer, Port};
use reqwest::Method;
use serde_json::Value;

use crate::{http, program, until, usual_nats};

/// An election takes well under a second, and a repeated one up to nine.
const FORMING: Duration = Duration::from_secs(12);

pub struct Cluster {
    /// Named `s0`, `s1` and `s2`.
    pub servers: Vec<NatsServer>,
    _routes: [Port; 3],
}

impl Cluster {
    pub async fn start(directory: &Path) -> Self {
        Self::start_with(directory, "").await
    }

    /// Each server also gets this configuration.
    pub async fn start_with(directory: &Path, config: &str) -> Self {
        let ports = [(); 3].map(|()| Port::reserve().unwrap());
        let routes = ports.each_ref().map(|port| format!("nats://{}", port.address()));
        let server = |(index, route): (usize, &String)| {
            let mut server = NatsServer::new(&program(&usual_nats()), directory).unwrap();
            let (name, routes) = (format!("s{index}"), routes.join(","));
            server.arguments = ["--name", &name, "--cluster_name", "c", "--cluster", route, "--routes", &routes]
                .map(Into::into)
                .into();
            server.config = config.into();
            server
        };
        let mut cluster = Self { servers: routes.iter().enumerate().map(server).collect(), _routes: ports };
        // In 2.10, a server that misses the leader's first entries can never catch up from its empty snapshot,
        // in whatever order the servers start. Nothing short of a new cluster mends that.
        for _ in 0..8 {
            cluster.servers.iter_mut().for_each(|server| server.process = None);
            for server in &mut cluster.servers {
                let _ = std::fs::remove_dir_all(server.store());
                server.launch().unwrap();
            }
            if tokio::time::timeout(FORMING, until("three peers", async || cluster.is_whole().await)).await.is_ok() {
                return cluster;
            }
        }
        panic!("the cluster never counted three peers");
    }

    pub fn urls(&self) -> String {
        self.servers.iter().map(NatsServer::url).collect::<Vec<_>>().join(",")
    }

    /// Whether a leader counts both of the others as current.
    async fn is_whole(&self) -> bool {
        for server in &self.servers {
            let answer =
                http(Method::GET, &format!("http://{}/jsz", server.monitor_address()), "", String::new()).await;
            let group =
                serde_json::from_str::<Value>(&answer.unwrap_or_default().1).unwrap_or_default()["meta_cluster"].take();
            let current = group["replicas"].as_array().into_iter().flatten().filter(|peer| peer["current"] == true);
            if current.count() == 2 && group["cluster_size"] == 3 {
                return true;
            }
        }
        false
    }
}
