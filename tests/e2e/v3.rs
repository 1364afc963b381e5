//! xDS v3 bootstraps: beside reference files, and in a real Envoy. The v3 server is a fake.

use std::path::PathBuf;

use pillion_local::provision::ENVOY;
use pillion_local::{Port, Process, command};
use pillion_tests::{FakeAds, FakeAgent, World, assert_has, program, run, skipped};
use serde_json::{Value, json};

use crate::parity::configs;

const TOKEN: &str = "the-proxys-token";

/// Writes `envoy.json`, has Envoy validate it, then runs Envoy on it until its stream is open.
async fn start_envoy(world: &World, ads: &FakeAds, id: &str, flags: &str) -> Process {
    let admin = Port::reserve().unwrap();
    let mut once =
        world.hook(&format!("once --output envoy.json -admin-bind {} -proxy-id {id} {flags}", admin.address()));
    once.env("CONSUL_HTTP_TOKEN", TOKEN).env("SINK", "udp://127.0.0.1:9125");
    run(once, b"").await.exits(0);
    let envoy = |mode| {
        let mut envoy = command(program(&ENVOY));
        envoy.args(["--disable-hot-restart", "--concurrency", "1", "--mode", mode, "-c"]).arg(world.path("envoy.json"));
        envoy
    };
    run(envoy("validate"), b"").await.exits(0);
    let mut envoy = Process::start("envoy", envoy("serve"), world.directory()).unwrap();
    envoy.wait_until(async || ads.token_of_envoy(id).is_some()).await.unwrap();
    assert_eq!(ads.token_of_envoy(id).unwrap(), TOKEN);
    envoy
}

async fn register_proxy(world: &World, id: &str, config: &Value) {
    let proxy = json!({"DestinationServiceName": "web", "Config": config});
    let port = world.consul.service_ids().await.len() + 1;
    let service = json!({"Kind": "connect-proxy", "Name": id, "Port": port, "Proxy": proxy});
    world.consul.put("agent/service/register", &service).await;
}

#[tokio::test]
async fn envoy_takes_every_proxy_config_key_and_opens_its_stream_with_the_token() {
    let world = World::with_consul().await;
    let ads = FakeAds::start(&world.path("ads.sock"), None).await;
    let ports = [(); 2].map(|()| Port::reserve().unwrap());
    for (index, config) in configs().iter().enumerate() {
        let config = config
            .to_string()
            .replace(":9102", &format!(":{}", ports[0].number))
            .replace(":9103", &format!(":{}", ports[1].number));
        let (id, config) = (format!("proxy-{index:02}"), config.replace("@l", &format!("@l{}", ports[0].number)));
        register_proxy(&world, &id, &serde_json::from_str(&config).unwrap()).await;
        start_envoy(&world, &ads, &id, &format!("-grpc-addr {}", ads.address)).await;
    }
}

#[tokio::test]
async fn envoy_starts_as_each_kind_of_gateway_through_a_socket() {
    let world = World::with_consul().await;
    let ads = FakeAds::start(&world.path("ads.sock"), None).await;
    for kind in ["ingress", "mesh", "terminating"] {
        let port = Port::reserve().unwrap();
        let flags = format!(
            "-gateway {kind} -register -address {} -grpc-addr unix://{}",
            port.address(),
            world.path("ads.sock").display()
        );
        start_envoy(&world, &ads, &format!("{kind}-1"), &flags).await;
    }
}

#[tokio::test]
async fn a_port_that_requires_client_certificates_gets_envoys_or_is_named() {
    let mut world = World::with_consul().await;
    let _files = world.serve_https();
    let ads = FakeAds::start(&world.path("ads.sock"), Some(world.directory())).await;
    for (id, address) in [
        ("by-tcp", format!("https://{}", ads.address)),
        ("by-socket", format!("unix://{}", world.path("ads.sock").display())),
    ] {
        register_proxy(&world, id, &json!({})).await;
        let flags = format!("-grpc-addr {address} -grpc-ca-file ca.pem");
        assert_has(
            world.once(&format!("-proxy-id {id} -timeout 0s {flags}")).await.exits(1).err,
            "ClientCertificateRequired",
        );
        start_envoy(&world, &ads, id, &format!("{flags} -client-cert client.pem -client-key client.key")).await;
    }
}

/// The agents are fakes: only Consul 1.14 and later have these ports.
#[tokio::test]
async fn port_tls_and_ca_for_grpc_are_decided_apart_from_those_for_http() {
    let mut world = World::new().await;
    let _files = world.serve_https();
    let (plain_ads, tls_ads) = (
        FakeAds::start(&world.path("a.sock"), None).await,
        FakeAds::start(&world.path("b.sock"), Some(world.directory())).await,
    );
    for (ports, https_port, has_tls) in [
        (json!({"Plaintext": -1, "TLS": tls_ads.address.port()}), -1, true),
        (json!({"Plaintext": plain_ads.address.port(), "TLS": -1}), 8501, false),
    ] {
        let own = json!({"Config": {"Version": "1.21.4", "Datacenter": "dc1"}, "DebugConfig": {"HTTPSPort": https_port}, "xDS": {"Ports": ports}});
        let proxy =
            json!({"ID": "p", "Service": "p", "Kind": "connect-proxy", "Proxy": {"DestinationServiceName": "web"}});
        let agent = FakeAgent::start(-1, -1).await;
        agent.answers("agent/self", 200, own);
        agent.answers("agent/service/p", 200, proxy);
        let flags = format!(
            "-proxy-id p -http-addr {} -ca-file ca.pem -client-cert client.pem -client-key client.key",
            agent.http.address
        );
        let cluster = world.once(&flags).await.exits(0).json()["static_resources"]["clusters"][0].take();
        assert_eq!(cluster["transport_socket"].is_object(), has_tls);
    }
}

#[tokio::test]
async fn the_files_agree_with_those_of_consul_dataplane() {
    let folder = std::env::var_os("PILLION_ENVOY_REFERENCES").map(PathBuf::from);
    // They are not ours to keep, so even CI may lack them.
    let Some(folder) = folder else { return skipped("PILLION_ENVOY_REFERENCES") };
    // A fake, since the references were made with no datacenter, which a real catalog always names.
    let (world, agent) = (World::new().await, FakeAgent::start(-1, -1).await);
    let ads = FakeAds::start(&world.path("ads.sock"), None).await;
    let scrape = "-prometheus-scrape-path /custom/scrape/path -prometheus-backend-port 20100";
    for (name, config, flags) in [
        ("basic", json!({"envoy_stats_tags": ["ignored"]}), "-no-central-config"),
        ("central-telemetry-config", json!({"envoy_dogstatsd_url": "udp://127.0.0.1:9125"}), ""),
        ("custom-prometheus-scrape-path", json!({"envoy_prometheus_bind_addr": "0.0.0.0:20200"}), scrape),
        ("ready-listener", json!({}), "-envoy-ready-bind-port 20000"),
        ("unix-socket-xds-server", json!({}), "-grpc-addr unix:///var/run/xds.sock"),
    ] {
        let proxy = json!({"DestinationServiceName": "web", "Config": config});
        let service = json!({"ID": "web-proxy", "Service": "web-proxy", "Kind": "connect-proxy", "Proxy": proxy});
        agent.answers("catalog/node-services/agentless-node", 200, json!({"Node": {}, "Services": [service]}));
        let common = "-proxy-id web-proxy -node-name agentless-node -omit-deprecated-tags -grpc-addr 127.0.0.1:1234";
        let fakes = format!("-http-addr {} -probe-addr {}", agent.http.address, ads.address);
        let mut ours = world.once(&format!("{common} {fakes} {flags}")).await.exits(0).json();
        // consul-dataplane names the cluster after itself, and adds the token on the way.
        let theirs = std::fs::read_to_string(folder.join(format!("{name}.golden")))
            .unwrap()
            .replace("consul-dataplane", "local_agent");
        ours["dynamic_resources"]["ads_config"]["grpc_services"]
            .as_object_mut()
            .unwrap()
            .remove("initial_metadata")
            .unwrap();
        assert_eq!(ours, serde_json::from_str::<Value>(&theirs).unwrap(), "{name}");
    }
}
