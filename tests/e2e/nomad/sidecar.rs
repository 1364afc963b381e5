//! `deploy/nomad/sidecar.nomad.hcl`, which gives an unmodified Nomad's sidecar the relay.

use std::path::Path;

use pillion_local::Port;
use pillion_local::provision::{BUSYBOX, CNI_PLUGINS, ENVOY};
use pillion_tests::images::Layer;
use pillion_tests::{
    Mesh, NomadAgent, Registry, Sidecar, Traffic, World, pillion, program, skipped, until, until_answered,
    until_refused,
};
use serde_json::json;
use tar::EntryType::Symlink;

use super::agent_with_images;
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

#[tokio::test]
async fn nomads_sidecar_follows_a_rewritten_bootstrap_with_no_restart() {
    if NomadAgent::is_lacking() {
        return;
    }
    let world = World::with_acls().await;
    if world.consul_is_older([1, 10, 0]) {
        return skipped("Consul 1.10, since the bootstrap that Nomad has it write must be one for a current Envoy");
    }
    let (registry, number) = (Registry::start(&world).await, Port::reserve().unwrap());
    let image = format!("127.0.0.1:1/pillion-nomad-sidecar:{}", number.number);
    build_image(&image).await;
    let mut nomad = agent_with_images(&world, &registry, "n1").await;
    let [high, low] = number.number.to_be_bytes();
    let client = &mut nomad.config["client"];
    client["meta"]["connect.sidecar_image"] = image.as_str().into();
    client["cni_path"] = program(&CNI_PLUGINS).to_str().into();
    client["bridge_network_name"] = format!("pn{}", number.number).into();
    client["bridge_network_subnet"] = format!("10.{}.{low}.0/24", high + 120).into();
    nomad.start().await;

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

    // This Nomad writes the file only at the start. A later one writes it again, with a new token, as is done here.
    let file = world.path(&format!("n1/alloc/{allocation}/connect-proxy-menu/secrets/envoy_bootstrap.json"));
    let text = std::fs::read_to_string(&file).unwrap();
    let tokens = world.consul.get("acl/tokens").await;
    let is_in_it = |token: &&serde_json::Value| text.contains(token["SecretID"].as_str().unwrap());
    let (old, new) = (tokens.as_array().unwrap().iter().find(is_in_it).unwrap(), world.service_identity("menu").await);
    let [old_secret, new_secret] = [old, &new].map(|token| token["SecretID"].as_str().unwrap());
    std::fs::write(&file, text.replace(old_secret, new_secret)).unwrap();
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
