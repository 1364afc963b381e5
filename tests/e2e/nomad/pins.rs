//! `pillion-nomad`, with the least permissions on NATS and Nomad.

use pillion_local::provision::CONSUL_OLD;
use pillion_stack::docker::docker;
use pillion_tests::{Fault, NomadAgent, Registry, Service, World, assert_has, program, until};
use serde_json::json;

use super::*;

const SIDECAR: &str = "connect.sidecar_image";
const GATEWAY: &str = "connect.gateway_image";

/// With a broken first version, and the pinned name of the second.
async fn world_with_a_resolver() -> (World, Registry, Service, String) {
    let mut world = World::with_consul().await;
    world.restrict().await;
    world.cli_as("admin", "setup").await.exits(0);
    let registry = Registry::start(&world).await;
    let [first, second] = newest_envoys(&world).await;
    registry.push(&format!("{ENVOY}:v{first}"), &[mislabelled()]).await;
    let good = push_good(&registry, &format!("{ENVOY}:v{second}")).await;
    let resolver = registry.resolver(&world).up().await;
    (world, registry, resolver, good)
}

fn bridge(world: &World, nomad: &NomadAgent, token: &str, arguments: &str) -> Service {
    let arguments = Vec::from_iter(["nomad"].into_iter().chain(arguments.split_whitespace()));
    world
        .service("bridge", &arguments)
        .with("NOMAD_ADDR", format!("http://{}", nomad.proxy.address))
        .with("NOMAD_TOKEN", token)
}

async fn until_count(bridge: &Service, state: &str, count: u8) {
    until(state, async || {
        bridge.metric(&format!("pillion_nomad_images{{state=\"{state}\"}}")).await == f64::from(count)
    })
    .await;
}

async fn until_meta(node: &NomadAgent, key: &str, value: &str) {
    node.until("client/metadata", |meta| meta["Meta"][key] == value).await;
}

/// Runs a job with a sidecar in a bridge network, and gives the image of that sidecar's container.
async fn sidecar_of(nomad: &NomadAgent, id: &str, own_image: Option<&str>, status: &str) -> Option<String> {
    let mut sidecar_task = json!({"ShutdownDelay": 0});
    own_image.into_iter().for_each(|image| sidecar_task["Config"] = json!({"image": image}));
    let service = json!({"Name": id, "PortLabel": "80", "Connect": {"SidecarService": {"DisableDefaultTCPCheck": true}, "SidecarTask": sidecar_task}});
    let task = json!({"Name": "app", "Driver": "docker", "Config": {"image": nomad.config["plugin"]["docker"]["config"]["infra_image"]}});
    nomad
        .submit(&NomadAgent::job(id, json!({"Networks": [{"Mode": "bridge"}], "Services": [service], "Tasks": [task]})))
        .await;
    let allocation = nomad.allocation(id, status).await;
    // Whatever becomes of it, it is for the image to decide.
    assert_has(&allocation["TaskStates"][format!("connect-proxy-{id}")], r#""Type":"Started""#);
    let container = format!("connect-proxy-{id}-{}", allocation["ID"].as_str().unwrap());
    docker(&["inspect", "--format", "{{if .State.Running}}{{.Config.Image}}{{end}}", &container])
        .await
        .ok()
        .filter(|image| !image.is_empty())
}

async fn a_connect_job_gets_the_good_image_after_a_pin_and_undo_restores_the_template(version: NomadVersion) {
    let (world, registry, _resolver, good) = world_with_a_resolver().await;
    let mut nomad = agent_with_images(version, &world, &registry, "Pc.test").await;
    nomad.allow_bridges();
    nomad.start().await;
    let before = nomad.meta().await;
    assert_eq!(sidecar_of(&nomad, "before", None, "failed").await, None);

    let reporter = bridge(&world, &nomad, &nomad.token_for(&world, "nomad").await, "").up().await;
    until_count(&reporter, "unpinned", 2).await;
    reporter.more_passes().await;
    assert_has(reporter.log(), &format!("would pin node=\"Pc.test\" role=\"sidecar\" image=\"{good}\""));
    assert_has(world.cli(&["get", "image", "pc", "-l", "nomad-cluster=main"], "").await.exits(0).out, &good);
    assert_eq!(nomad.writes(), 0);
    stop(reporter).await;

    // Killed between the plan and the write, and then with the write's reply lost.
    let token = nomad.token_for(&world, "nomad --pin").await;
    let mut pinner = bridge(&world, &nomad, &token, "--pin");
    pinner.start_doomed(1);
    until("the kill", async || pinner.has_ended()).await;
    world.bus.expire_leases().await;
    nomad.proxy.set(Fault::LoseReplyTo("POST /v1/"));
    pinner.start();
    until_count(&pinner, "pinned", 2).await;
    nomad.proxy.set(Fault::None);
    let quiet = (nomad.writes(), world.bus.write_marks().await);
    pinner.more_passes().await;
    assert_eq!((nomad.writes(), world.bus.write_marks().await), quiet);

    assert!(nomad.proxy.most_connections() < 8);

    let own = push_good(&registry, &format!("own:v{}", world.envoy_versions().await[2])).await;
    let (pinned, overridden) =
        futures::join!(sidecar_of(&nomad, "after", None, "running"), sidecar_of(&nomad, "own", Some(&own), "running"));
    assert_eq!((pinned, overridden), (Some(good.clone()), Some(own)));
    nomad
        .until(&format!("node/{}", nomad.id), |node| node["Meta"][SIDECAR] == good && node["Meta"][GATEWAY] == good)
        .await;
    nomad.delete("job/before").await;
    let reader = nomad.token_for(&world, "audit").await;
    until_clean(async || audit(&world, &nomad, &registry, &reader, "").await).await;

    let too_soon = run(bridge(&world, &nomad, &token, "undo").command(), b"").await.exits(1);
    assert_has(too_soon.err, "is running, and has pinned Pc.test again");
    until_meta(&nomad, SIDECAR, &good).await;
    until_meta(&nomad, GATEWAY, &good).await;
    stop(pinner).await;
    assert_has(
        run(bridge(&world, &nomad, &token, "undo --dry-run").command(), b"").await.exits(0).err,
        "would restore",
    );
    let undo = async || run(bridge(&world, &nomad, &token, "undo").command(), b"").await.exits(0).err;
    assert_has(undo().await, "images=2");
    let (after, writes) = (nomad.meta().await, nomad.writes());
    assert_eq!([SIDECAR, GATEWAY].map(|key| &after["Meta"][key]), [SIDECAR, GATEWAY].map(|key| &before["Meta"][key]));
    assert_has(undo().await, "images=0");
    assert_eq!((nomad.writes(), nomad.proxy.count(":null"), world.violations()), (writes, 0, vec![]));
}

async fn a_pin_outranks_an_older_answer_that_comes_back_with_nats(version: NomadVersion) {
    let (mut world, registry, mut resolver, older) = world_with_a_resolver().await;
    let mut nomad = agent_with_images(version, &world, &registry, "pc").await;
    nomad.start().await;
    let (template, token) = (nomad.meta().await["Meta"][SIDECAR].take(), nomad.token_for(&world, "nomad --pin").await);
    let mut pinner = bridge(&world, &nomad, &token, "--pin").up().await;
    until_meta(&nomad, GATEWAY, &older).await;
    until_meta(&nomad, SIDECAR, &older).await;
    let copy = world.copy_nats().await;
    let newer = push_good(&registry, &format!("{ENVOY}:v{}", newest_envoys(&world).await[0])).await;
    until_meta(&nomad, GATEWAY, &newer).await;
    until_meta(&nomad, SIDECAR, &newer).await;

    futures::join!(resolver.stop(), pinner.stop());
    let writes = nomad.writes();
    world.rewind_nats(&copy).await;
    world.bus.expire_leases().await;
    pinner.start();
    pinner.more_passes().await;
    assert_eq!(nomad.meta().await["Meta"][SIDECAR], newer);
    resolver.start();
    until_count(&pinner, "pinned", 2).await;
    assert_eq!(nomad.writes(), writes);

    // The resolver knows of a message that NATS has lost. The bridge sends it again.
    let (key, copy) = (format!("image.pc.nomad.main.{}.sidecar", nomad.id), world.copy_nats().await);
    let spec = world.bus.request(&format!("$JS.API.DIRECT.GET.PILLION_DESIRED.pillion.desired.{key}"), b"").await;
    world.bus.reaches(&key, world.bus.send(&key, &spec.unwrap()).await, "ready").await;
    let lost = world.bus.status(&key).await.unwrap()["stored_at"].as_u64();
    world.rewind_nats(&copy).await;
    world.bus.status_where(&key, |status| status["state"] == "ready" && status["stored_at"].as_u64() > lost).await;
    assert_eq!(nomad.writes(), writes);
    stop(pinner).await;
    run(bridge(&world, &nomad, &token, "undo").command(), b"").await.exits(0);
    assert_eq!(nomad.meta().await["Meta"][SIDECAR], template);
}

/// With no token but its own identity, through the client's socket, as the job file has it.
async fn undo_as_a_task(world: &World, nomad: &NomadAgent) {
    let rules = world.cli(&["permissions", "nomad", "--pin", "-o", "nomad"], "").await.exits(0).out;
    nomad
        .post(
            "acl/policy/undo",
            &json!({"Name": "undo", "Rules": rules, "JobACL": {"Namespace": "default", "JobID": "undo"}}),
        )
        .await;
    let config = json!({"command": pillion().get_program().to_str(), "args": ["serve", "nomad", "undo"]});
    let env = json!({"NOMAD_ADDR": "unix://${NOMAD_SECRETS_DIR}/api.sock"});
    let mut job = NomadAgent::job(
        "undo",
        json!({"Tasks": [{"Name": "undo", "Driver": "raw_exec", "Config": config, "Env": env, "Identity": {"Env": true}}]}),
    );
    (job["Type"], job["Constraints"]) =
        ("batch".into(), json!([{"LTarget": "${node.unique.id}", "Operand": "=", "RTarget": nomad.id}]));
    nomad.submit(&job).await;
    nomad.allocation("undo", "complete").await;
}

async fn stop(mut service: Service) {
    service.stop().await;
}

async fn pins_follow_each_nodes_own_consul_and_template_within_the_filter(version: NomadVersion) {
    let (mut world, registry, _resolver, good) = world_with_a_resolver().await;
    let mut nomad = NomadAgent::new(version, &world, "outside").await;
    nomad.start().await;
    // The canary has an older Consul of its own, a template for sidecars, and a fixed image for gateways.
    let mut consul = pillion_local::ConsulAgent::new(&program(&CONSUL_OLD), world.directory()).unwrap();
    consul.config["node_name"] = "canary".into();
    consul.start().await.unwrap();
    let template = format!("{}/own-${{attr.cpu.arch}}:${{NOMAD_envoy_version}}", registry.host());
    let [first, second] = newest_envoys(&world).await;
    let fixed = format!("{}/{ENVOY}:v{second}", registry.host());
    let mut canary = nomad.client(&world, "canary").await;
    canary.config["consul"]["address"] = json!(consul.address());
    canary.config["client"]["meta"] = json!({SIDECAR: template, GATEWAY: fixed, "consul": consul.address()});
    canary.start().await;
    let older = push_good(&registry, &format!("own-{HERE}:1.10.0")).await;
    let newer = push_good(&registry, &format!("own-{HERE}:{first}")).await;

    let arguments = "--pin --only node.unique.name=canary";
    let mut blind = bridge(&world, &nomad, &nomad.token_for(&world, "nomad").await, arguments);
    blind.start();
    let asked = world.consul.get("agent/self").await["Config"]["Version"].take();
    let unknown = match version {
        NomadVersion::Old => {
            format!("Consul `1.7.3` are not known: the agent that was asked is {}", asked.as_str().unwrap())
        }
        NomadVersion::New => "reads its Consul's version only once".into(),
    };
    until("the unknown versions", async || blind.log().contains(&unknown)).await;
    blind.stop().await;
    let mut weak = blind.with("PILLION_ENVOY_VERSIONS", "1.7.3=1.10.0");
    if version == NomadVersion::New {
        weak.set("PILLION_NODE_CONSUL_ADDR", "{meta.consul}");
    }
    weak.start();
    until("the denial", async || weak.get("/readyz").await.is_some_and(|(_, body)| body.contains("lacks node:write")))
        .await;
    weak.stop().await;
    // From here on, its own agent is no help.
    world.to_consul.set(Fault::Cut);
    nomad.set_meta(json!({"consul": world.agent.address()})).await;
    let token = nomad.token_for(&world, "nomad --pin").await;
    let pinner = weak.with("NOMAD_TOKEN", &token).with("PILLION_NODE_CONSUL_ADDR", "{meta.consul}").up().await;
    until_meta(&canary, SIDECAR, &older).await;

    consul.program.clone_from(&world.agent.program);
    consul.start().await.unwrap();
    until_meta(&canary, SIDECAR, &newer).await;
    until_count(&pinner, "fixed", 1).await;
    until_count(&pinner, "unpinned", 2).await;
    assert_eq!(
        (&canary.meta().await["Meta"][GATEWAY], &nomad.meta().await["Dynamic"]),
        (&json!(fixed), &json!({"consul": world.agent.address()}))
    );

    // A pin outlasts a loss of NATS's data.
    world.empty_nats().await;
    world.cli_as("admin", "setup").await.exits(0);
    let key =
        |node: &NomadAgent| format!("image.{}.nomad.main.{}.sidecar", node.config["name"].as_str().unwrap(), node.id);
    until("the spec", async || world.cli(&["export"], "").await.out.contains(&format!("{}.sidecar", canary.id))).await;
    pinner.more_passes().await;
    assert_eq!(canary.meta().await["Meta"][SIDECAR], newer);

    // A new template in the agent's configuration shows through the pin, even while it cannot be verified.
    let default = nomad.meta().await["Static"][SIDECAR].take();
    let unpushed = format!("{}/later:${{NOMAD_envoy_version}}", registry.host());
    canary.config["client"]["meta"][SIDECAR] = unpushed.as_str().into();
    canary.start().await;
    until_meta(&canary, SIDECAR, &unpushed).await;
    until_meta(&canary, SIDECAR, &push_good(&registry, &format!("later:{first}")).await).await;
    // So does one that is set through the API, which is then what undo gives back.
    canary.set_meta(json!({SIDECAR: default})).await;
    until_meta(&canary, SIDECAR, &good).await;
    stop(pinner).await;
    run(bridge(&world, &nomad, &token, "undo --only node.unique.name=outside").command(), b"").await.exits(0);
    assert_eq!(canary.meta().await["Meta"][SIDECAR], good);
    assert_has(
        run(bridge(&world, &nomad, &token, "undo --only node.class=canry").command(), b"").await.exits(1).err,
        "no node matches",
    );
    undo_as_a_task(&world, &nomad).await;
    assert_eq!(canary.meta().await["Meta"][SIDECAR], default);

    canary.stop();
    assert_has(
        run(bridge(&world, &nomad, &token, "undo").command(), b"").await.exits(1).err,
        "no connection to the node",
    );
    nomad.post(&format!("node/{}/purge", canary.id), &json!({})).await;
    let _reporter = bridge(&world, &nomad, &token, "").up().await;
    world.bus.status_where(&key(&canary), |status| status["state"] == "deleted").await;
    assert_eq!(world.bus.status(&key(&nomad)).await.unwrap()["state"], "ready");
}

on_both_nomads!(
    a_connect_job_gets_the_good_image_after_a_pin_and_undo_restores_the_template,
    a_pin_outranks_an_older_answer_that_comes_back_with_nats,
    pins_follow_each_nodes_own_consul_and_template_within_the_filter,
);
