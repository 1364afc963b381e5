//! What the earlier release is given: every kind, and every state that a resource can rest in.

use serde_json::{Value, json};

use super::installation::Installation;

/// The resources that an earlier release accepted and this one does not: the reason, and words of the status.
const NOW_STALLED: [(&str, &str, &str); 3] = [
    ("proxy.n1.bare-ttl", "SpecOutdated", "a duration needs a unit"),
    ("proxy.n1.stray-proxy", "SpecOutdated", "put it in `connect.sidecar_service`"),
    ("proxy.n1.tokenless", "TokenMissing", "--share-token"),
];

pub(super) fn proxy(name: &str, port: u16) -> Value {
    let upstreams = json!([{"destination_name": "api", "local_bind_port": port + 1000}]);
    let service = json!({
        "name": name, "port": port, "tags": ["v1"], "meta": {"team": "shop"}, "checks": [{"ttl": "10m"}],
        "connect": {"sidecar_service": {"proxy": {"upstreams": upstreams}}},
    });
    json!({"services": [service], "token": "web-token", "admin_bind": format!("127.0.0.1:{}", port + 10_000)})
}

pub(super) fn ingress(port: u16, protocol: &str, service: &str) -> Value {
    let listener = json!({"port": port, "protocol": protocol, "services": [{"name": service}]});
    json!({"entry": {"listeners": [listener]}, "manage_protocols": true})
}

pub(super) fn volume(name: &str, access_mode: &str) -> Value {
    json!({"external_id": name, "access_mode": access_mode})
}

fn workload() -> Value {
    let task = json!({
        "name": "app", "driver": "exec", "config": {"command": "/bin/sleep", "args": ["1000000"]}, "kill_timeout": "0s",
        "env": {"PORT": "${NOMAD_PORT_web}"}, "volume_mounts": [{"volume": "media", "destination": "/media"}],
    });
    let service =
        json!({"name": "till", "port": "web", "checks": [{"type": "tcp", "interval": "1m", "timeout": "1s"}]});
    json!({
        "network": {"ports": {"web": {}}}, "volumes": {"media": {"plugin": "dir", "volume": "media"}},
        "services": [service], "tasks": [task],
    })
}

/// One at a time, and returns once all is at rest.
pub(super) async fn set_up(installation: &Installation) {
    let bus = &installation.world.bus;
    let gateway =
        json!({"services": [{"name": "edge", "kind": "ingress-gateway", "port": 8443}], "token": "web-token"});
    let specs = [
        ("node.n1.agent", json!({"meta": {"rack": "r7"}}), "ready"),
        ("image.n1.envoy", json!({"verify": "require"}), "ready"),
        ("proxy.n1.web", proxy("web", 8080), "ready"),
        ("proxy.n1.edge", gateway, "ready"),
        ("proxy.n1.plain", json!({"services": [{"name": "plain", "port": 8081}]}), "ready"),
        ("proxy.n1.gone", json!({"services": [{"name": "gone"}]}), "ready"),
        ("ingress.dc1.edge", ingress(8000, "http", "api"), "ready"),
        ("ingress.dc1.inner", ingress(8001, "tcp", "plain"), "ready"),
        ("volume.dir.db", volume("db", "single-node-writer"), "ready"),
        ("volume.dir.media", volume("media", "multi-node-multi-writer"), "ready"),
        ("claim.n2.dir.done", json!({"volume": "db"}), "ready"),
        ("claim.n2.dir.done", json!({"volume": "db", "want": "released"}), "ready"),
        ("claim.n1.dir.db", json!({"volume": "db"}), "ready"),
        ("claim.n2.dir.db", json!({"volume": "db"}), "stalled"),
        ("claim.n2.dir.media", json!({"volume": "media", "read_only": true}), "ready"),
        ("workload.n1.shop", workload(), "ready"),
        // The spec before it stays in force.
        ("ingress.dc1.inner", json!({"entyr": {}}), "rejected"),
    ];
    for (key, spec, end) in specs {
        bus.reaches(key, bus.send(key, &json!({"spec": spec, "labels": {"team": "shop"}})).await, end).await;
    }
    bus.delete_and_wait("proxy.n1.gone").await;

    let outdated = [
        json!({"name": "bare-ttl", "checks": [{"ttl": 30}]}),
        json!({"name": "stray-proxy", "proxy": {"destination_service_name": "web"}}),
        json!({"name": "tokenless", "port": 8082, "connect": {"sidecar_service": {}}}),
    ];
    for ((key, ..), service) in NOW_STALLED.into_iter().zip(outdated) {
        // A later release refuses it from the start.
        let generation = bus.apply(key, &json!({"services": [service]})).await;
        bus.status_where(key, |status| status["generation"] == generation && status["state"] != "reconciling").await;
    }
    installation.until_pinned().await;
}

/// What an upgrade must keep of a status.
fn essence(status: &Value) -> Value {
    let mut result = status["result"].clone();
    if status["kind"] == "node" {
        // The rest describes the machine.
        result = json!([result["meta"], result["eligible"]]);
    }
    let [generation, state, reason, labels] = ["generation", "state", "reason", "labels"].map(|field| &status[field]);
    json!({"generation": generation, "state": state, "reason": reason, "labels": labels, "enforced": status["enforced"], "result": result})
}

/// Whether `now` has all that `before` had. A later release may add fields.
fn keeps(now: &Value, before: &Value) -> bool {
    match before {
        Value::Object(fields) => fields.iter().all(|(name, value)| keeps(&now[name], value)),
        Value::Array(items) => now
            .as_array()
            .is_some_and(|now| now.len() == items.len() && now.iter().zip(items).all(|(a, b)| keeps(a, b))),
        _ => now == before,
    }
}

/// Whether this release's status for a resource is what the earlier one's should have become.
pub(super) fn check_upgraded(key: &str, before: &Value, now: &Value) -> Result<(), String> {
    let (mut wanted, mut words) = (essence(before), "");
    if let Some((_, reason, step)) = NOW_STALLED.iter().find(|(its, ..)| *its == key && before["state"] == "ready") {
        (wanted["state"], wanted["reason"], words) = ("stalled".into(), (*reason).into(), step);
    }
    if keeps(&essence(now), &wanted) && now.to_string().contains(words) {
        Ok(())
    } else {
        Err(format!("{key} should have {wanted} and say {words:?}, but has {now}"))
    }
}
