//! Requests through Nomad's own sidecars: with the relay of `deploy/nomad/sidecar.nomad.hcl`, and with a pinned image.

use std::path::Path;

use pillion_local::Port;
use pillion_local::provision::{BUSYBOX, ENVOY};
use pillion_tests::images::{Image, Layer};
use pillion_tests::{
    Mesh, NomadVersion, Registry, Sidecar, Traffic, World, http, on_both_nomads, pillion, program, skipped, until,
    until_answered, until_refused,
};
use reqwest::Method;
use serde_json::{Value, json};
use tar::EntryType::Symlink;

use super::cluster::{Cluster, mesh_job, shell_task};
use super::{HERE, agent_with_images, mislabelled, newest_envoys};
use crate::repository;
use crate::workloads::site::output;

/// Makes one image that stands for Envoy's, the application's and pillion's.
async fn build_image(name: &str) {
    let script = "#!/bin/sh\nexec pillion serve bootstrap \"$@\"\n";
    let programs = [("bin/envoy", &*program(&ENVOY)), ("bin/pillion", Path::new(pillion().get_program()))]
        .map(|(at, path)| (at, path.to_owned()));
    let layer = Layer::default()
        .programs(&Vec::from_iter(programs.iter().map(|(at, path)| (*at, path.as_path()))))
        .file("bin/busybox", std::fs::read(program(&BUSYBOX)).unwrap())
        .file("bin/pillion-bootstrap", script);
    let layer = ["sh", "sleep", "httpd"]
        .into_iter()
        .fold(layer, |layer, tool| layer.link(Symlink, &format!("bin/{tool}"), "busybox"));
    let mut import = tokio::process::Command::new("docker");
    import.args(["import", "--change", "ENV PATH=/bin", "--change", r#"ENTRYPOINT ["pillion-bootstrap"]"#, "-", name]);
    pillion_stack::docker::output_of(&mut import, &layer.plain()).await.unwrap();
}

async fn nomads_sidecar_follows_a_rewritten_bootstrap_with_no_restart(version: NomadVersion) {
    let world = World::with_acls().await;
    if world.consul_is_older([1, 10, 0]) {
        return skipped("Consul 1.10, since the bootstrap that Nomad has it write must be one for a current Envoy");
    }
    let (registry, number) = (Registry::start(&world).await, Port::reserve().unwrap());
    let image = format!("127.0.0.1:1/pillion-nomad-sidecar:{}", number.number);
    build_image(&image).await;
    let mut nomad = agent_with_images(version, &world, &registry, "n1").await;
    nomad.config["client"]["meta"]["connect.sidecar_image"] = image.as_str().into();
    nomad.allow_bridges();
    nomad.start().await;
    nomad.be_trusted_by(&world).await;

    // `install` copies the one program that the tests build, which has the command under `serve bootstrap`.
    let hcl = std::fs::read_to_string(repository("deploy/nomad/sidecar.nomad.hcl")).unwrap();
    let hcl = hcl.replace(r#"/pillion-bootstrap", "run""#, r#"/pillion", "serve", "bootstrap", "run""#);
    let variables = format!("pillion_image = \"{image}\"\napp_image = \"{image}\"");
    nomad.submit(&nomad.post("jobs/parse", &json!({"JobHCL": hcl, "Variables": variables})).await).await;
    let allocation = nomad.allocation("menu", "running").await["ID"].as_str().unwrap().to_owned();

    let (mesh, upstream) = (Mesh::on(&world).await, Port::reserve().unwrap());
    let visitor = Sidecar::calling("visitor", "menu", upstream.number);
    world.service_identity("visitor").await;
    world.consul.allow("visitor", "menu").await;
    let _visitor = visitor.run(&world, &mesh).await;
    let traffic = Traffic::to(upstream.number).await;

    // These versions write the file only at the start. A later one writes it again, with a new token, as is done here.
    let file = world.path(&format!("n1/alloc/{allocation}/connect-proxy-menu/secrets/envoy_bootstrap.json"));
    let text = std::fs::read_to_string(&file).unwrap();
    let tokens = world.consul.get("acl/tokens").await;
    let is_in_it = |token: &&Value| text.contains(token["SecretID"].as_str().unwrap());
    let (old, new) = (tokens.as_array().unwrap().iter().find(is_in_it).unwrap(), world.service_identity("menu").await);
    let [old_secret, new_secret] = [old, &new].map(|token| token["SecretID"].as_str().unwrap());
    std::fs::write(&file, text.replace(old_secret, new_secret)).unwrap();
    if version == NomadVersion::New {
        // The same token has registered the sidecar, and the agent reads its intentions with that.
        let id = format!("_nomad-task-{allocation}-group-menu-menu-8080-sidecar-proxy");
        let seen = world.consul.get(&format!("agent/service/{id}")).await;
        let mut again =
            Value::from_iter(["ID", "Kind", "Address", "Port", "Meta", "Proxy"].map(|key| (key, seen[key].clone())));
        again["Name"] = seen["Service"].clone();
        let url = format!("http://{}/v1/agent/service/register", world.consul.address);
        assert_eq!(http(Method::PUT, &url, new_secret, again.to_string()).await.unwrap().0, 200);
    }
    world.revoke(old).await;
    traffic.assert_none_failed().await;

    world.consul.deny("visitor", "menu").await;
    until_refused(upstream.number, None).await;
    world.consul.allow("visitor", "menu").await;
    assert_eq!(until_answered(upstream.number, None).await, "soup\n");
    assert_eq!(nomad.get(&format!("allocation/{allocation}")).await["TaskStates"]["connect-proxy-menu"]["Restarts"], 0);

    nomad.delete("job/menu").await;
    until("its containers to go", async || output(&format!("docker ps -aq --filter ancestor={image}")).is_empty())
        .await;
    output(&format!("docker rmi {image}"));
}

async fn a_connect_job_carries_a_request_once_its_image_is_pinned(version: NomadVersion) {
    let world = World::with_acls().await;
    if world.consul_is_older([1, 10, 0]) {
        return skipped("Consul 1.10, since the bootstrap that Nomad has it write must be one for a current Envoy");
    }
    let cluster = Cluster::on(world, version, |_| {}).await;
    let Cluster { world, nomad, registry, .. } = &cluster;
    let [first, second] = newest_envoys(world).await;
    registry.push(&format!("{}:v{first}", super::ENVOY), &[mislabelled()]).await;
    let layer = Layer::default().programs(&[("usr/bin/envoy", &program(&ENVOY))]);
    let good = registry
        .push(&format!("{}:v{second}", super::ENVOY), &[Image::of(&format!("linux/{HERE}"), [layer.plain()])])
        .await;
    cluster.audit("--fix --yes").await.exits(0);

    let busybox = program(&BUSYBOX).display().to_string();
    let mut menu = mesh_job("menu");
    menu["TaskGroups"][0]["Tasks"] = json!([shell_task(
        "app",
        &format!("echo soup > local/index.html; exec {busybox} httpd -f -p 127.0.0.1:80 -h local")
    )]);
    menu["TaskGroups"][0]["Services"][0]["Connect"] = json!({"SidecarService": {}});
    nomad.submit(&menu).await;
    let allocation = nomad.allocation("menu", "running").await["ID"].as_str().unwrap().to_owned();
    assert_eq!(
        output(&format!("docker inspect --format {{{{.Config.Image}}}} connect-proxy-menu-{allocation}")).trim(),
        good
    );
    let (mesh, upstream) = (Mesh::on(world).await, Port::reserve().unwrap());
    world.service_identity("visitor").await;
    world.consul.allow("visitor", "menu").await;
    let _visitor = Sidecar::calling("visitor", "menu", upstream.number).run(world, &mesh).await;
    assert_eq!(until_answered(upstream.number, None).await, "soup\n");
    cluster.until_clean().await;
}

on_both_nomads!(
    nomads_sidecar_follows_a_rewritten_bootstrap_with_no_restart,
    a_connect_job_carries_a_request_once_its_image_is_pinned,
);
