use serde_json::{Value, json};

use super::*;
use crate::{Change, Desired};

/// Reads a valid group with `patch` laid over it. A null removes a field, and a numeric key picks a list's item.
fn read(patch: Value) -> Result<WorkloadSpec, String> {
    fn merge(base: &mut Value, patch: Value) {
        match patch {
            Value::Object(fields) if base.is_object() || base.is_array() => {
                fields.into_iter().for_each(|(key, value)| match key.parse::<usize>() {
                    Ok(index) => merge(&mut base[index], value),
                    Err(_) => merge(&mut base[key], value),
                })
            }
            other => *base = other,
        }
    }
    let mut spec = json!({
        "network": {"mode": "bridge", "ports": {"web": {"to": 8080}, "admin-ui": {"static": 9000, "to": -1}}},
        "volumes": {"data": {"plugin": "disk", "volume": "shop-db"}},
        "services": [{"name": "shop", "port": "web", "address_mode": "alloc", "task": "app", "token": "shop-token",
            "checks": [{"type": "script", "command": "/bin/check", "interval": "10s", "timeout": "2s"}],
            "connect": {"sidecar_service": {"proxy": {"upstreams": [{"destination_name": "db", "local_bind_port": 5432}]}},
                "sidecar_task": {"resources": {"memory": 64}}}}],
        "tasks": [{"name": "app", "driver": "docker", "config": {"image": "hub.corp.test/shop:1.4", "args": ["--port", "${NOMAD_PORT_web}"]},
            "resources": {"cpu": 500, "memory": 256}, "volume_mounts": [{"volume": "data", "destination": "/data"}]}],
    });
    merge(&mut spec, patch);
    match Desired::from_tree::<Workload>(&"workload.pi4.shop".parse().unwrap(), &json!({"spec": spec}))
        .map_err(|invalid| invalid.to_string())?
        .change
    {
        Change::Apply(spec) => Ok(spec),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_check_inherits_its_services_task_and_a_stored_spec_reads_the_same() {
    for port in [json!("web"), json!(9000), json!("9000")] {
        let spec = read(json!({"services": {"0": {"port": port}}})).unwrap();
        assert_eq!(spec.services[0].checks[0].task(&spec.services[0], None).unwrap().as_str(), "app");
        assert_eq!(rmp_serde::from_slice::<WorkloadSpec>(&rmp_serde::to_vec_named(&spec).unwrap()).unwrap(), spec);
    }
}

#[test]
fn what_could_never_work_is_rejected_at_once() {
    let service = |patch: Value| json!({"services": {"0": patch}});
    let check = |patch: Value| service(json!({"checks": {"0": patch}}));
    let task = |patch: Value| json!({"tasks": {"0": patch}});
    let own_service = |mode: &str| task(json!({"services": [{"name": "own", "port": "web", "address_mode": mode}]}));
    for (patch, words) in [
        (service(json!({"address_mode": "driver"})), "services[0].address_mode: `driver` is for a task's own"),
        (service(json!({"port": "zz"})), "services[0].port: unknown port label `zz`; the group has admin-ui, web"),
        (
            json!({"volumes": {"again": {"plugin": "disk", "volume": "shop-db", "read_only": true}}}),
            "the volume `disk.shop-db` is used twice",
        ),
        (service(json!({"port": 0})), "a number from 1 to 65535"),
        (json!({"network": {"mode": "host"}}), "`alloc` needs `network.mode`"),
        (own_service("alloc"), "`alloc` is for the group's"),
        (own_service("driver"), "`driver` needs a Docker task on Docker's own bridge"),
        (service(json!({"task": null})), "checks[0]: a group's script check needs a `task`"),
        (check(json!({"task": "ap"})), "unknown task `ap`; the group has app, connect-proxy-shop"),
        (check(json!({"interval": "500ms"})), "at least `1s`"),
        (json!({"restart_delay": "18446744073709551615s 1000000000ns"}), "restart_delay: expected a duration"),
        (json!({"restart_delay": "18446744073709551615.5s500ms"}), "restart_delay: expected a duration"),
        (check(json!({"command": null})), "needs a `command`"),
        (check(json!({"type": "tcp", "command": null})), "cannot have a tcp check"),
        (check(json!({"type": "grpc", "command": null, "address_mode": "auto"})), "is `host`, `driver` or `alloc`"),
        (check(json!({"type": "http", "command": null, "path": "@evil.test/"})), "starts with `/`"),
        (service(json!({"connect": {"native": true}})), "choose one of"),
        (
            service(json!({"connect": {"sidecar_service": null, "gateway": {"ingress": {"listeners": []}}}})),
            "an `ingress` resource named `shop`",
        ),
        (task(json!({"config": {"port_map": {"http": 80}}})), "and here `ports: [http]`"),
        (task(json!({"config": {"ports": ["wbe"]}})), "config.ports: unknown port label `wbe`"),
        (task(json!({"config": {"args": ["${NOMAD_PORT_wbe}"]}})), "unknown port label `wbe`"),
        (task(json!({"driver": "exec"})), "takes a `command`"),
        (task(json!({"env": {"CONSUL_HTTP_TOKEN": "x"}})), "must not cross the bus"),
        (task(json!({"volume_mounts": {"0": {"destination": "/data/../etc"}}})), "an absolute path"),
        (task(json!({"volume_mounts": {"0": {"destination": "/"}}})), "an absolute path"),
        (task(json!({"name": "connect-proxy-shop"})), "is used twice"),
        (json!({"network": {"ports": {"web": {"static": 9000}}}}), "the static port `9000 on default` is used twice"),
        (json!({"network": {"ports": {"web": {"to": 70000}}}}), "from 1 to 65535"),
        (json!({"network": {"dns": {"searches": ["a\nnameserver 192.0.2.1"]}}}), "one word"),
        (json!({"network": {"mode": "cni/../x"}}), "`cni/NAME`"),
    ] {
        let refusal = read(patch.clone()).map(drop).expect_err(&patch.to_string());
        assert!(refusal.contains(words), "{patch}: {refusal}");
    }
}
