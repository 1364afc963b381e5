//! `deploy/kubernetes/pod.yaml`. This is a fake kubelet, over Docker; `just test-kubernetes` has a real one.

use std::collections::BTreeMap;
use std::process::Command;

use pillion_files::File;
use pillion_local::provision::ENVOY;
use pillion_local::{Port, Process};
use pillion_stack::docker::import;
use pillion_tests::{JwtIssuer, Mesh, World, http, run, until};
use rustix::mount::{MountFlags, mount};
use serde_json::{Value, json};

use crate::repository;

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// Makes the command that runs a container of the pod. Its probes are served at `probes`.
fn container(world: &World, container: &Value, probes: &Port) -> Command {
    let mut variables = BTreeMap::<&str, String>::new();
    let expand = |text: &str, variables: &BTreeMap<&str, String>| {
        variables.iter().fold(text.to_owned(), |text, (name, value)| text.replace(&format!("$({name})"), value))
    };
    for variable in container["env"].as_array().into_iter().flatten() {
        let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
            Some("status.hostIP") => "127.0.0.1".into(),
            Some("status.podIP") => "127.0.0.77".into(),
            Some("metadata.name") => "web-0".into(),
            Some("metadata.namespace") => "shop".into(),
            _ => expand(text(&variable["value"]), &variables),
        };
        variables.insert(text(&variable["name"]), value);
    }
    let (limits, user) = (&container["resources"]["limits"], &container["securityContext"]["runAsUser"]);
    let millicores: u64 = text(&limits["cpu"]).trim_end_matches('m').parse().unwrap();
    let flags = format!(
        "run --rm --pull never --network host --read-only --cap-drop ALL --no-healthcheck --user {user}:{user} \
         --memory {} --cpu-quota {} --volume {}:{} --volume {}:/var/run/secrets/kubernetes.io/serviceaccount:ro",
        text(&limits["memory"]).trim_end_matches('i'),
        millicores * 100,
        world.path("shared").display(),
        text(&container["volumeMounts"][0]["mountPath"]),
        world.path("account").display(),
    );
    let mut arguments: Vec<_> = flags.split(' ').map(String::from).collect();
    arguments.extend(variables.iter().map(|(name, value)| format!("--env={name}={value}")));
    let mut command = container["command"].as_array().into_iter().flatten().map(|word| text(word).to_owned());
    arguments.extend(command.next().map(|program| format!("--entrypoint={program}")));
    arguments.push(text(&container["image"]).into());
    arguments.extend(command);
    arguments.extend(container["args"].as_array().into_iter().flatten().map(|word| expand(text(word), &variables)));
    let mut docker = Command::new("docker");
    docker.args(arguments.iter().map(|word| word.replace(":20300", &probes.address().to_string())));
    docker
}

#[tokio::test]
#[ignore = "it needs root, Docker and the images: just test-containers"]
async fn the_sidecar_container_joins_the_mesh_and_leaves_it() {
    let world = World::with_acls().await;
    import("pillion-test-envoy:v1.36.0", "envoy", || ENVOY.find()).await.unwrap();
    let [probes, admin] = [(); 2].map(|()| Port::reserve().unwrap());
    let mut render = Command::new("sh");
    render.args(["-c", ". ./pod.env && envsubst < pod.yaml"]).current_dir(repository("deploy/kubernetes"));
    render.env("PILLION_IMAGE", format!("pillion-bootstrap:{}", super::tag()));
    render.env("ENVOY_IMAGE", "pillion-test-envoy:v1.36.0");
    render.env("CONSUL_PORT", world.agent.address().port().to_string());
    let mesh = Mesh::on(&world).await;
    render.env("CONSUL_GRPC_PORT", mesh.grpc_address().port().to_string());
    let file = File::new("pod.yaml".as_ref(), run(render, b"").await.exits(0).out.as_bytes()).unwrap();
    let mut pod = file.items().next().unwrap().value["spec"].clone();
    // The containers are in the host's network here.
    let admin = json!({"name": "PILLION_ADMIN_BIND", "value": admin.address()});
    pod["initContainers"][1]["env"].as_array_mut().unwrap().push(admin);

    for directory in ["shared", "account"] {
        std::fs::create_dir(world.path(directory)).unwrap();
    }
    mount("tmpfs", world.path("shared"), "tmpfs", MountFlags::empty(), None).unwrap();
    let jwt = JwtIssuer::trusted_by(&world.consul).await.sign(text(&pod["serviceAccountName"]), 3600);
    std::fs::write(world.path("account/token"), jwt).unwrap();
    let logins = async || world.consul.get("acl/tokens?authmethod=pods").await.as_array().map_or(0, Vec::len);

    // A kubelet may run either of them again.
    for _ in 0..2 {
        run(container(&world, &pod["initContainers"][0], &probes), b"").await.exits(0);
        let sidecar = &pod["initContainers"][1];
        let mut running = Process::start("envoy", container(&world, sidecar, &probes), world.directory()).unwrap();
        let url = format!("http://{}{}", probes.address(), text(&sidecar["startupProbe"]["httpGet"]["path"]));
        until("the startup probe", async || {
            matches!(http(reqwest::Method::GET, &url, "", String::new()).await, Ok((200, _)))
        })
        .await;
        assert_eq!(world.consul.service_ids().await, ["shop-web-0", "shop-web-0-sidecar-proxy"]);
        assert_eq!(logins().await, 1);

        assert_eq!(running.stop().await.and_then(|status| status.code()), Some(0));
        assert_eq!((world.consul.service_ids().await.len(), logins().await), (0, 0));
    }
}
