//! The jobs in `deploy/nomad`, run as the manual says, with the tests' one program in each image.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use pillion_local::Port;
use pillion_stack::docker::output_of;
use pillion_tests::fake_csi::{Abilities, FakeCsi};
use pillion_tests::images::Layer;
use pillion_tests::{Authority, assert_has};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_bind, mount_change, unmount};

use super::cluster::Cluster;
use super::*;
use crate::repository;

const IMAGES: [&str; 9] = ["resolver", "rollout", "ingress", "monitor", "csi", "node", "bootstrap", "nomad", "cli"];
const ROLES: [&str; 10] =
    ["resolver", "rollout", "ingress", "monitor", "csi-controller", "node", "bootstrap", "csi-node", "nomad", "audit"];

/// Removes its images when it is dropped.
struct Images {
    tag: String,
}

impl Images {
    async fn build(tag: String) -> Self {
        let (base, layer) = (
            format!("pillion-test-jobs:{tag}"),
            Layer::default().programs(&[("bin/pillion", Path::new(pillion().get_program()))]),
        );
        output_of(tokio::process::Command::new("docker").args(["import", "-", &base]), &layer.plain()).await.unwrap();
        for name in IMAGES {
            let entry_point =
                if name == "cli" { json!(["/bin/pillion"]) } else { json!(["/bin/pillion", "serve", name]) };
            let mut build = tokio::process::Command::new("docker");
            build.args(["build", "--quiet", "--tag", &format!("127.0.0.1:1/pillion-{name}:{tag}"), "-"]);
            output_of(&mut build, format!("FROM {base}\nENTRYPOINT {entry_point}").as_bytes()).await.unwrap();
        }
        Self { tag }
    }
}

impl Drop for Images {
    fn drop(&mut self) {
        let names = IMAGES.iter().map(|name| format!("127.0.0.1:1/pillion-{name}")).chain(["pillion-test-jobs".into()]);
        let _ = Command::new("docker")
            .args(["rmi", "--force"])
            .args(names.map(|name| format!("{name}:{}", self.tag)))
            .output();
    }
}

/// A directory that is a shared mount until this is dropped, as every one is on a host with systemd.
struct SharedMount(PathBuf);

impl SharedMount {
    fn new(path: PathBuf) -> Self {
        mount_bind(&path, &path).unwrap();
        mount_change(&path, MountPropagationFlags::SHARED).unwrap();
        Self(path)
    }
}

impl Drop for SharedMount {
    fn drop(&mut self) {
        let _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}

/// Gives NATS TLS and one user, and each role its credentials.
async fn secure(world: &mut World) {
    let user = nkeys::KeyPair::new_user();
    Authority::new(&world.path("nats-ca.pem")).issue(&world.path("nats"), "127.0.0.1", 2100);
    let [cert, key] = ["nats.pem", "nats.key"].map(|name| json!(world.path(name)));
    world.nats.config = format!(
        "tls {{\ncert_file: {cert}\nkey_file: {key}\ntimeout: 30\n}}\nauthorization {{ timeout: 30, users = [{{nkey: {}}}] }}",
        user.public_key()
    );
    world.nats.start().await.unwrap();
    for role in ROLES {
        let directory = world.path(&format!("etc/credentials/{role}"));
        std::fs::create_dir_all(&directory).unwrap();
        std::fs::copy(world.path("nats-ca.pem"), directory.join("ca.pem")).unwrap();
        std::fs::write(directory.join("nats.nk"), user.seed().unwrap()).unwrap();
        std::fs::write(directory.join("consul-token"), &world.consul.token).unwrap();
    }
    for directory in ["etc/secrets", "state", "metrics", "plugin"].map(|name| world.path(name)) {
        std::fs::create_dir(&directory).unwrap();
        std::os::unix::fs::chown(directory, Some(65532), Some(65532)).unwrap();
    }
}

async fn the_jobs_serve_pin_an_image_from_a_mirror_and_audit_on_a_schedule(version: NomadVersion) {
    let (mut world, number) = (World::with_acls().await, Port::reserve().unwrap());
    secure(&mut world).await;
    let images = Images::build(number.number.to_string()).await;
    let cluster = Cluster::on(world, version, |nomad| {
        nomad.config["client"]["node_pool"] = "mesh".into();
        nomad.config["client"]["meta"] = json!({});
        nomad.config["plugin"]["docker"]["config"]["volumes"] = json!({"enabled": true});
    })
    .await;
    let Cluster { world, nomad, registry, .. } = &cluster;
    let _state = SharedMount::new(world.path("state"));
    let plugin = FakeCsi::new(&world.path("data"), Abilities::default());
    let _socket = plugin.serve(&world.path("plugin/csi.sock"), "pc");
    let [first, second] = newest_envoys(world).await;
    registry.push(&format!("{ENVOY}:v{first}"), &[mislabelled()]).await;
    world.write("logins.json", r#"{"credsStore": "absent"}"#);
    std::fs::set_permissions(world.path("logins.json"), PermissionsExt::from_mode(0o644)).unwrap();

    let (plain, memory) =
        (json!([format!("--plain-http={}", registry.host())]), Value::from_iter(ROLES.map(|role| (role, 256))));
    let values = json!({
        "image_prefix": "127.0.0.1:1/", "tag": images.tag, "node_pool": "mesh", "node_name": "pc", "pin": true,
        "nats_url": world.nats.url(), "consul_address": world.agent.address(),
        "config_dir": world.path("etc"), "state_dir": world.path("state"), "metrics_dir": world.path("metrics"),
        "csi_plugin": "disk", "csi_socket": world.path("plugin/csi.sock"), "csi_user": "0:0",
        "mirrors": [format!("docker.io={}", registry.host())], "registry_logins": world.path("logins.json"),
        "resolver_arguments": plain, "schedule": "0 0 29 2 *",
    });
    let submit = async |file: &str, more: Value| {
        let hcl = std::fs::read_to_string(repository(&format!("deploy/nomad/{file}.nomad.hcl"))).unwrap();
        // The root of a machine that tests run on need not be a shared mount.
        let hcl = hcl.replace("/:/host:ro,rslave", "/:/host:ro");
        let all = values.as_object().unwrap().iter().chain(more.as_object().unwrap());
        let declared = all.filter(|(name, _)| hcl.contains(&format!("variable \"{name}\"")));
        let variables = String::from_iter(declared.map(|(name, value)| format!("{name} = {value}\n")));
        nomad.submit(&nomad.post("jobs/parse", &json!({"JobHCL": hcl, "Variables": variables})).await).await;
    };
    for (job, role) in [("pillion-nomad", "nomad --pin"), ("pillion-audit", "audit")] {
        let arguments = format!("permissions {role} -o nomad");
        let rules = world.cli(&Vec::from_iter(arguments.split(' ')), "").await.exits(0).out;
        let policy = json!({"Name": job, "Rules": rules, "JobACL": {"Namespace": "default", "JobID": job}});
        nomad.post(&format!("acl/policy/{job}"), &policy).await;
    }
    let audit_by_the_job = async |status: &str| {
        let evaluation = nomad.post("job/pillion-audit/periodic/force", &json!({})).await["EvalID"].take();
        let run = nomad.get(&format!("evaluation/{}", evaluation.as_str().unwrap())).await["JobID"].take();
        let has_ended = |all: &Value| all[0]["ClientStatus"] == "complete" || all[0]["ClientStatus"] == "failed";
        let ended = nomad.until(&format!("job/{}/allocations", run.as_str().unwrap()), has_ended).await[0].take();
        let log = world.path(&format!("pc/alloc/{}/alloc/logs/audit.stdout.0", ended["ID"].as_str().unwrap()));
        assert_eq!(ended["ClientStatus"], status, "{:?}", std::fs::read_to_string(log));
        std::fs::read_to_string(world.path("metrics/pillion-audit.prom")).unwrap()
    };
    let pause = &nomad.config["plugin"]["docker"]["config"]["infra_image"];
    let pause = if version == NomadVersion::Old { pause.as_str().unwrap() } else { "" };
    submit("audit", json!({"arguments": plain, "pause_image": pause})).await;
    assert_has(audit_by_the_job("failed").await, "pillion_audit_findings{check=\"envoy-images\"} 1\n");

    submit("cluster", json!({"memory": memory, "rollout": true})).await;
    submit("node", json!({"memory": memory})).await;
    submit("bridge", json!({"memory": 256})).await;
    let pinned = format!("{}/{ENVOY}:v{second}@", registry.host());
    nomad
        .until(&format!("node/{}", nomad.id), |node| {
            node["Meta"].to_string().matches(&format!("image\":\"{pinned}")).count() == 2
        })
        .await;
    eventually("fourteen ready services", async || {
        let checks = world.consul.get("health/checks/pillion").await;
        let passing = checks.as_array().unwrap().iter().filter(|check| check["Status"] == "passing");
        if passing.count() == 14 { Ok(()) } else { Err(nomad.get("job/pillion-node/allocations").await.to_string()) }
    })
    .await;
    let written = audit_by_the_job("complete").await;
    assert_eq!(
        written.lines().filter(|line| line.contains("{check=") && line.ends_with(" 0")).count(),
        18,
        "{written}"
    );
}

on_both_nomads!(the_jobs_serve_pin_an_image_from_a_mirror_and_audit_on_a_schedule);
