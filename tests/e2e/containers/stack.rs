//! The images, and the compose file as `just up` starts it.

use std::sync::Arc;

use futures::StreamExt;
use parking_lot::Mutex;
use pillion_stack::docker::docker;
use pillion_tests::{assert_has, eventually, until};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::rig::Rig;
use crate::repository;

#[tokio::test]
#[ignore = "it needs Docker and the images: just test-containers"]
async fn each_image_has_labels_a_health_check_and_no_more_rights_than_it_needs() {
    for name in
        ["resolver", "bootstrap", "ingress", "csi", "node", "nomad", "monitor", "rollout", "workload", "cli", "csi-dir"]
    {
        let image = format!("pillion-{name}:{}", super::tag());
        let config = docker(&["image", "inspect", "--format", "{{json .Config}}", &image]).await.unwrap();
        let config: Value = serde_json::from_str(&config).unwrap();
        assert_eq!(config["User"], if ["csi-dir", "workload"].contains(&name) { "0:0" } else { "65532:65532" });
        assert_eq!(config["Healthcheck"]["Test"], json!(["CMD", "pillion-health"]));
        assert_eq!(config["Labels"]["org.opencontainers.image.version"], env!("CARGO_PKG_VERSION"));
        let version = docker(&["run", "--rm", "--network", "none", &image, "--version"]).await.unwrap();
        assert_has(version, env!("CARGO_PKG_VERSION"));
    }
}

#[tokio::test]
#[ignore = "it needs root, Docker and the images: just test-containers"]
async fn the_example_becomes_ready_on_least_permissions_and_no_secret_shows() {
    let rig = Rig::start(false).await;
    let (mut everything, traffic) = (rig.bus.0.subscribe(">").await.unwrap(), Arc::<Mutex<String>>::default());
    let heard = traffic.clone();
    let _listener = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Some(message) = everything.next().await {
            *heard.lock() += &format!("{} {:?} {}\n", message.subject, message.headers, message.payload.escape_ascii());
        }
    }));

    let example = repository("examples/quickstart");
    rig.cli("publisher", &["apply", "--wait", "-f", example.to_str().unwrap()]).await.exits(0);
    rig.cli("subscriber", &["get", "--stuck", "0s"]).await.exits(0);
    let mounted = pillion_tests::path_in(&rig.bus.status("claim.dev.dir.shop-db").await.unwrap());
    assert!(pillion_sys::mounts::under(&mounted).unwrap().contains(&mounted), "the host does not see the mount");
    assert_eq!(rig.consul.gateway_names().await, ["edge"]);

    // Secrets that specs name: one that works, one that fails, and a plugin's.
    let token = rig.consul.put("acl/token", &json!({"ServiceIdentities": [{"ServiceName": "api"}]})).await;
    let mut secrets = vec![token["SecretID"].as_str().unwrap().to_owned()];
    secrets.extend(["0a0b0c0d-dead-4bee-8f00-0123456789ab", "the-storage-password"].map(String::from));
    let storage = json!({"password": secrets[2]}).to_string();
    for (name, secret) in [("api", &secrets[0]), ("unknown", &secrets[1]), ("storage", &storage)] {
        std::fs::write(rig.stack.directory.join("secrets").join(name), secret).unwrap();
    }
    let proxy =
        |token| json!({"services": [{"name": "api", "port": 80, "connect": {"sidecar_service": {}}}], "token": token});
    rig.bus.apply_until("proxy.dev.api", &proxy("unknown"), "TokenNotFound").await;
    let status = rig.bus.apply_until("proxy.dev.api", &proxy("api"), "ready").await;
    assert_has(std::fs::read_to_string(pillion_tests::path_in(&status)).unwrap(), &secrets[0]);
    let volume = json!({"external_id": "locked", "access_mode": "single-node-writer", "secret": "storage"});
    rig.bus.apply_until("volume.dir.locked", &volume, "ready").await;
    rig.bus.apply_until("claim.dev.dir.locked", &json!({"volume": "locked"}), "ready").await;
    rig.cli("publisher", &["delete", "--wait", "-f", example.to_str().unwrap()]).await.exits(0);
    until("the traffic", async || traffic.lock().contains("pillion.status.volume.dir.shop-db")).await;
    assert_has(&*traffic.lock(), "pillion.rpc.");

    for user in std::fs::read_dir(rig.stack.directory.join("credentials")).unwrap() {
        let files = ["nats.nk", "consul-token", "server.key"].map(|name| user.as_ref().unwrap().path().join(name));
        let texts = files.into_iter().filter_map(|file| std::fs::read_to_string(file).ok());
        secrets.extend(texts.map(|text| text.lines().find(|line| !line.starts_with('-')).unwrap().to_owned()));
    }
    assert!(secrets.len() > 15);
    let mut places = vec![("the bus".to_owned(), traffic.lock().clone())];
    for (service, id) in &rig.containers {
        let (log, inspected) = (rig.log(service).await, rig.inspect(service).await);
        assert!(!log.contains(" Violation") && inspected["RestartCount"] == 0, "{service}:\n{log}");
        places.push((format!("the log of {service}"), log));
        places.push((format!("the inspection of {service}"), inspected.to_string()));
        places.push((
            format!("the arguments of {service}"),
            docker(&["top", id, "-eww", "-o", "pid,args"]).await.unwrap(),
        ));
    }
    for (place, text) in places {
        assert!(secrets.iter().all(|secret| !text.contains(secret)), "a secret is in {place}");
    }

    // A second `up` locks nobody out, and the health check tells when NATS is away.
    rig.stack.up(|_| ()).await.unwrap();
    rig.bus.delete_and_wait("proxy.dev.api").await;
    for server in ["nats-1", "nats-2", "nats-3"] {
        docker(&["kill", &rig.containers[server]]).await.unwrap();
    }
    eventually("a failed health check", async || {
        let health = rig.inspect("resolver-1").await["State"]["Health"]["Log"].take();
        health.to_string().contains("NATS").then_some(()).ok_or(health)
    })
    .await;
}
