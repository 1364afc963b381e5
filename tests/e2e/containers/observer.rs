//! Looking at Consul, files and mounts for the fault suite's checker.

use std::time::Duration;

use pillion_stack::docker::docker;
use pillion_tests::http;
use serde_json::Value;

use super::judge::{Call, Sight};
use super::publisher::{Kind, Losses, NODES, PORTS, Resource, VOLUMES, serial_in};
use super::rig::Rig;

async fn consul(rig: &Rig, path: &str) -> Result<Value, String> {
    let url = format!("http://{}/v1/{path}", rig.consul.address);
    let answer = http(reqwest::Method::GET, &url, &rig.consul.token, String::new());
    match tokio::time::timeout(Duration::from_secs(1), answer).await {
        Ok(Ok((200, body))) => Ok(serde_json::from_str(&body).unwrap()),
        other => Err(format!("Consul: {other:?}")),
    }
}

fn marked(port: &Value) -> Sight {
    port.as_u64().map_or(Sight::Absent, |port| Sight::Made(port as usize - PORTS))
}

/// The nodes on which the volume is mounted for a claim.
pub(super) fn writers(rig: &Rig, volume: &str) -> Vec<&'static str> {
    let table = std::fs::read_to_string("/proc/self/mountinfo").unwrap();
    let root = |node| rig.stack.directory.join(if node == "dev" { "volumes" } else { "volumes/n2" });
    NODES
        .into_iter()
        .filter(|node| table.contains(&format!(" {}/dir/claims/dir.{volume}-", root(*node).display())))
        .collect()
}

/// Each trace that the resource leaves outside NATS. An error means only that it cannot be seen just now.
async fn look(rig: &Rig, resource: &Resource) -> Result<Vec<Sight>, String> {
    let name = resource.name;
    Ok(match resource.kind {
        Kind::Image | Kind::Node | Kind::Volume => Vec::new(),
        Kind::Proxy => {
            let services = consul(rig, "agent/services").await?;
            let file = std::fs::read(rig.stack.directory.join(format!("proxies/{name}/envoy-bootstrap.json")));
            let file: Value = file.map_or(Value::Null, |bytes| serde_json::from_slice(&bytes).expect("a torn file"));
            let sidecar = &services[format!("{name}-sidecar-proxy")]["Proxy"]["LocalServicePort"];
            [&services[name]["Port"], sidecar, &file["admin"]["address"]["socket_address"]["port_value"]]
                .map(marked)
                .into()
        }
        Kind::Ingress => {
            let entries = consul(rig, "config/ingress-gateway?consistent").await?;
            let entry = entries.as_array().into_iter().flatten().find(|entry| entry["Name"] == name);
            vec![entry.map_or(Sight::Absent, |entry| marked(&entry["Listeners"][0]["Port"]))]
        }
        Kind::Workload => {
            let services = consul(rig, "agent/services").await?;
            let service = services.as_object().into_iter().flatten().find(|(_, service)| service["Service"] == name);
            let mount = format!("volume={}/groups/workload/groups/{name}/alloc", rig.stack.directory.display());
            let commands = docker(&["ps", "--no-trunc", "--filter", &mount, "--format", "{{.Command}}"])
                .await
                .map_err(|error| error.to_string())?;
            // A task that is being replaced is away for a moment, so only one that runs is a trace.
            let tasks = commands
                .lines()
                .map(|command| marked(&command.trim_matches('"').rsplit(' ').next().unwrap().parse().unwrap()));
            std::iter::once(service.map_or(Sight::Absent, |(_, service)| marked(&service["Port"])))
                .chain(tasks)
                .collect()
        }
        Kind::Claim => {
            // The table is read in pieces, so one read can miss a line while others come and go.
            let is_mounted = (0..2).any(|_| writers(rig, name).contains(&resource.scope));
            vec![if is_mounted { Sight::Present } else { Sight::Absent }]
        }
    })
}

/// Takes a status at its word, and holds the world to it from now on.
pub(super) fn hear(resource: &Resource, status: &Value) {
    let state = status["state"].as_str().unwrap();
    assert_ne!(state, "rejected", "{status}");
    let Some(serial) = serial_in(status).filter(|_| ["ready", "deleted"].contains(&state)) else { return };
    // A `deleted` that has outlasted its tombstone names no message.
    assert!(status["generation"] == 0 || status["digest"] == resource.digest(serial), "{status}");
    let mut history = resource.history.borrow_mut();
    assert_eq!(history.is_spec[serial], state == "ready", "{status}");
    // For these, the answer is all the world there is.
    let answer = match resource.kind {
        Kind::Image if state == "ready" => {
            status["result"]["image"].as_str().and_then(|image| image.rsplit('.').next())
        }
        Kind::Node => status["result"]["meta"]["serial"].as_str(),
        _ => status["labels"]["serial"].as_str(),
    };
    assert_eq!(answer, Some(serial.to_string().as_str()), "{status}");
    history.finished = history.finished.max(Some(serial));
}

/// Fails the test if the world has gone against a status. Returns whether it could look.
pub(super) async fn hold_to_its_word(rig: &Rig, resource: &Resource) -> bool {
    let Some(finished) = resource.history.borrow().finished else { return false };
    let Ok(sights) = look(rig, resource).await else { return false };
    for (index, sight) in sights.iter().enumerate() {
        if let Err(problem) = resource.history.borrow().allows(finished, *sight) {
            panic!("{}, in trace {index} of {sights:?}: {problem}", resource.key);
        }
    }
    if resource.kind == Kind::Volume {
        assert!((0..2).any(|_| writers(rig, resource.name).len() < 2), "{} has two writers", resource.key);
    }
    true
}

/// Whether NATS, the status and the world all agree with the last message.
pub(super) async fn has_converged(rig: &Rig, resource: &Resource, losses: &Losses) -> Result<(), String> {
    let Some(receipt) = resource.receipt(losses) else {
        return Err(format!("NATS does not take the last message, and holds {:?}", resource.stored(&rig.bus).await));
    };
    let (stored, status) = (resource.stored(&rig.bus).await?, rig.bus.status(&resource.key).await?);
    if stored.as_ref() != Some(&receipt) {
        return Err(format!("NATS acknowledged {receipt:?}, and holds {stored:?}"));
    }
    hear(resource, &status);
    let (sights, is_finished) =
        (look(rig, resource).await?, status["state"] == "ready" || status["state"] == "deleted");
    let history = resource.history.borrow();
    let is_spec = history.is_spec.last() == Some(&true);
    let is_right = match resource.kind {
        // The other node's claim has it.
        Kind::Claim if status["reason"] == "VolumeInUse" => {
            is_spec && writers(rig, resource.name).iter().filter(|node| **node != resource.scope).count() == 1
        }
        Kind::Workload if sights.len() != 1 + usize::from(is_spec) => false,
        _ => is_finished && sights.iter().all(|sight| history.is_met_by(*sight)),
    };
    if is_right && receipt.is_answered_by(&status) {
        Ok(())
    } else {
        Err(format!("{receipt:?} is last, the world shows {sights:?}, and the status is {status}"))
    }
}

/// Whether each volume's staging mount is there only for a claim.
pub(super) fn has_no_leak(rig: &Rig) -> Result<(), String> {
    let mounts = std::fs::read_to_string("/proc/self/mountinfo").unwrap();
    let below = format!(" {}/volumes/", rig.stack.directory.display());
    let mounts: Vec<_> = mounts.lines().filter(|line| line.contains(&below)).collect();
    let claims: usize = VOLUMES.iter().map(|volume| writers(rig, volume).len()).sum();
    if mounts.len() == 2 * claims { Ok(()) } else { Err(format!("{claims} claims have these mounts: {mounts:#?}")) }
}

/// From the plugins' own logs.
pub(super) async fn calls(rig: &Rig) -> Vec<Call> {
    let mut calls = Vec::new();
    for (node, plugin) in NODES.into_iter().zip(["csi-plugin", "csi-plugin-2"]) {
        let log = rig.log(plugin).await;
        let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        calls.extend(lines.filter(|line| line["changed"].is_boolean()).map(|line| {
            let [at, volume, name] =
                ["timestamp", "volume", "call"].map(|field| line[field].as_str().unwrap().to_owned());
            Call { at, node, volume, name }
        }));
    }
    calls
}
