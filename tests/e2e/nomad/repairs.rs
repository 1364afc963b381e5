//! `pillion audit --fix`, for images, entries and registrations.

use std::os::unix::fs::PermissionsExt;

use pillion_local::Port;
use pillion_tests::{assert_has, until};

use super::cluster::{Cluster, mesh_job, repairs};
use super::*;

const SIDECAR: &str = "connect.sidecar_image";
const GATEWAY: &str = "connect.gateway_image";

fn allocation_id(digit: char) -> String {
    "00000000-0000-4000-8000-000000000000".replacen('0', &digit.to_string(), 8)
}

impl Cluster {
    /// Nomad's client would remove what is planted, so its token may not write the services whose names start with `left`.
    async fn for_repairs(version: NomadVersion) -> Self {
        let world = World::with_acls().await;
        let rules = r#"acl = "write" operator = "write" agent_prefix "" { policy = "read" } node_prefix "" { policy = "write" }
            service_prefix "" { policy = "write" } service_prefix "left" { policy = "read" }"#;
        let token = world.token("nomad", rules).await["SecretID"].take();
        Self::on(world, version, |nomad| nomad.config["consul"]["token"] = token).await
    }

    async fn plant_entry(&self, name: &str, meta: Value) {
        let entry =
            json!({"Kind": "ingress-gateway", "Name": name, "Meta": meta, "Listeners": [listener(5432, "tcp", "db")]});
        self.world.consul.put("config", &entry).await;
    }

    async fn plant_service(&self, allocation: &str, name: &str, port: u16) {
        let id = format!("_nomad-task-{allocation}-group-main-{name}-80");
        self.world
            .consul
            .put("agent/service/register", &json!({"ID": id, "Name": name, "Port": port, "Tags": ["v1"]}))
            .await;
        let is_listed =
            async || self.world.consul.get(&format!("catalog/service/{name}")).await[0]["ServicePort"] == port;
        until("the catalog", is_listed).await;
    }

    /// Breaks the image that the node's template gives, and returns the name of the one to pin.
    async fn break_image(&self) -> String {
        let [first, second] = newest_envoys(&self.world).await;
        self.registry.push(&format!("{ENVOY}:v{first}"), &[mislabelled()]).await;
        push_good(&self.registry, &format!("{ENVOY}:v{second}")).await
    }

    async fn has_service(&self, name: &str) -> bool {
        self.world.consul.get("catalog/services").await.get(name).is_some()
    }

    async fn set_meta_and_wait(&self, key: &str, value: &str) {
        self.nomad.set_meta(json!({key: value})).await;
        self.nomad.until(&format!("node/{}", self.nomad.id), |node| node["Meta"][key] == value).await;
    }
}

async fn what_is_left_over_is_repaired_on_request_and_can_be_put_back(version: NomadVersion) {
    let cluster = Cluster::for_repairs(version).await;
    let (nomad, consul) = (&cluster.nomad, &cluster.world.consul);
    let (good, template) = (cluster.break_image().await, nomad.meta().await["Meta"][SIDECAR].take());
    cluster.plant_entry("purged", json!({})).await;
    cluster.plant_service(&allocation_id('a'), "left", 80).await;
    let entry = consul.get("config/ingress-gateway/purged").await;

    let plan = cluster.audit("--fix --dry-run --yes").await.exits(1).json();
    let found = "envoy-images WrongArchitecture node pc
        ingress EntryUndeclared entry purged
        registrations RegistrationLeftOver allocation aaaaaaaa on pc";
    assert_eq!(outline(&plan["findings"]), lines(found));
    assert_has(repairs(&plan), &format!("planned node pc: pin {good} as `{SIDECAR}`"));
    assert_has(
        cluster.audit("--fix").await.exits(2).err,
        "This makes 4 repairs. There is no terminal to confirm on, so add --yes",
    );
    cluster.world.write("a-file", "");
    let unsaved = repairs(&cluster.audit("--fix --yes --backup-dir a-file").await.exits(1).json());
    assert_eq!((unsaved.matches("so nothing was changed").count(), cluster.writes()), (4, 0));

    // Either might belong to a job in the namespace that this token does not see.
    let rules = cluster.world.cli(&["permissions", "audit", "--fix", "-o", "nomad"], "").await.exits(0).out;
    let mut blinkered = cluster.command("--fix --yes --skip envoy-images");
    blinkered.env("NOMAD_TOKEN", nomad.token(&format!("{rules}\nnamespace \"shop\" {{ policy = \"deny\" }}")).await);
    let report = run(blinkered, b"").await.exits(1).json();
    assert_eq!((&report["findings"], cluster.writes()), (&json!([]), 0));
    assert_has(words_on(&report["unchecked"], "entry purged"), "denies a namespace");

    let report = cluster.audit("--fix --yes").await.exits(0).json();
    assert_eq!(repairs(&report).matches("done ").count(), 4, "{report}");
    assert_eq!((nomad.meta().await["Meta"][GATEWAY].take(), cluster.has_service("left").await), (json!(good), false));
    assert!(consul.gateway_names().await.is_empty() && consul.service_ids().await.is_empty());
    nomad.submit(&mesh_job("after")).await;
    nomad.allocation("after", "running").await;
    cluster.until_clean().await;

    let programs = [cluster.world.agent.program.clone(), pillion_tests::program(version.program())];
    let aliases =
        format!("consul() {{ {} \"$@\"; }}; nomad() {{ {} \"$@\"; }}", programs[0].display(), programs[1].display());
    for undo in report["repairs"].as_array().unwrap().iter().map(|repair| repair["undo"][0].as_str().unwrap()) {
        let saved = cluster.world.path(undo.rsplit(' ').next().unwrap());
        assert_eq!(saved.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        let mut shell = pillion_local::command("bash");
        shell.envs(cluster.command("--fix").get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell.env_remove("CONSUL_HTTP_TOKEN_FILE").env("CONSUL_HTTP_TOKEN", &consul.token);
        shell.args(["-c", &format!("{aliases}; {undo}")]).current_dir(cluster.world.directory());
        run(shell, b"").await.exits(0);
    }
    assert_eq!(consul.get("config/ingress-gateway/purged").await["Listeners"], entry["Listeners"]);
    assert_eq!(nomad.meta().await["Meta"][SIDECAR], template);
    until("the service", async || consul.get("catalog/service/left").await[0]["ServiceTags"] == json!(["v1"])).await;
}

async fn a_look_alike_is_spared_also_when_it_comes_into_use_after_the_plan(version: NomadVersion) {
    let cluster = Cluster::for_repairs(version).await;
    if lacks_gateways(version, &cluster.world) {
        return;
    }
    let (nomad, consul, tcp) = (&cluster.nomad, &cluster.world.consul, listener(5432, "tcp", "db"));
    let register_gateway = async |name: &str| {
        let service = json!({"Node": "elsewhere", "Address": "127.0.0.1", "Service": {"Service": name, "Kind": "ingress-gateway"}});
        consul.put("catalog/register", &service).await
    };
    nomad.submit(&mesh_job("live")).await;
    let live = nomad.allocation("live", "running").await["ID"].as_str().unwrap().to_owned();
    cluster.plant_service(&live, "left-of-live", 80).await;
    cluster.plant_service(&allocation_id('b'), "left-returns", 80).await;
    let foreign =
        json!({"ID": format!("_nomad-task-{}-group-main-foreign-80", allocation_id('c')), "Service": "foreign"});
    consul
        .put("catalog/register", &json!({"Node": "of-another-nomad", "Address": "127.0.0.1", "Service": foreign}))
        .await;
    for name in ["served", "later-served", "later-declared", "later-marked", "unused"] {
        cluster.plant_entry(name, json!({})).await;
    }
    cluster.plant_entry("marked", json!({"team": "edge"})).await;
    register_gateway("served").await;
    nomad.submit(&gateway("stopped", "stopped", 0, &tcp, None)).await;
    nomad.delete("job/stopped").await;
    cluster.break_image().await;
    let [by_hand, outright] =
        ["mine:v${NOMAD_envoy_version}", "absent:latest"].map(|name| format!("{}/{name}", cluster.registry.host()));
    push_good(&cluster.registry, &format!("mine:v{}", newest_envoys(&cluster.world).await[0])).await;
    cluster.set_meta_and_wait(GATEWAY, &outright).await;

    let meanwhile = async || {
        register_gateway("later-served").await;
        nomad.submit(&gateway("later", "later-declared", 0, &tcp, None)).await;
        cluster.plant_entry("later-marked", json!({"team": "edge"})).await;
        cluster.plant_service(&allocation_id('b'), "left-returns", 81).await;
        nomad.set_meta(json!({SIDECAR: by_hand})).await;
    };
    let outcomes = repairs(&cluster.fix_after("", meanwhile).await);
    let expected = [
        "spared entry served: its gateway is registered in dc1",
        "spared entry later-served: its gateway is registered in dc1",
        "spared entry stopped: job default/stopped declares it, and may be started again",
        "spared entry later-declared: job default/later declares it",
        "spared allocation bbbbbbbb on pc: it has been registered again",
        "spared node pc: it has changed since the plan was made",
        "spared node pc: there is no image to pin as `connect.gateway_image`",
        "done entry unused",
    ];
    expected.iter().for_each(|words| assert_has(&outcomes, words));
    assert_eq!(
        (outcomes.matches("someone has marked it").count(), outcomes.matches("done ").count()),
        (2, 1),
        "{outcomes}"
    );
    assert_eq!(
        consul.gateway_names().await,
        ["later-declared", "later-marked", "later-served", "marked", "served", "stopped"]
    );
    for name in ["left-of-live", "left-returns", "foreign"] {
        assert!(cluster.has_service(name).await, "{name}");
    }
    assert_eq!(nomad.meta().await["Dynamic"], json!({SIDECAR: by_hand, GATEWAY: outright}));

    // A job is submitted while the deletion is on its way.
    cluster.plant_entry("overtaken", json!({})).await;
    cluster.world.to_consul.set(pillion_tests::Fault::Hold("DELETE /v1/config"));
    let overtake = async {
        until("the deletion", async || cluster.world.to_consul.strikes() > 0).await;
        nomad.submit(&gateway("overtaken", "overtaken", 0, &tcp, None)).await;
        cluster.world.to_consul.set(pillion_tests::Fault::None);
    };
    let (ended, ()) = futures::join!(cluster.audit("--fix --yes --skip envoy-images,registrations"), overtake);
    assert_has(repairs(&ended.json()), "spared entry overtaken");
    assert_eq!(consul.get("config/ingress-gateway/overtaken").await["Listeners"][0]["Port"], 5432);
}

async fn a_kill_at_any_step_leaves_nothing_worse_and_a_second_run_finishes(version: NomadVersion) {
    let cluster = Cluster::for_repairs(version).await;
    let (good, template) = (cluster.break_image().await, cluster.nomad.meta().await["Meta"][SIDECAR].take());
    let fix = async |arguments: &str, kill_at: u32| {
        let mut command = cluster.command(&format!("--fix --yes {arguments}"));
        command.env("PILLION_TEST_KILL_AT", kill_at.to_string());
        run(command, b"").await
    };
    // The steps of the entry's and the service's repairs, each from the start.
    for kill_at in 1.. {
        cluster.plant_entry("unused", json!({})).await;
        cluster.plant_service(&allocation_id('a'), "left", 80).await;
        let backups = format!("--skip envoy-images --backup-dir backups-{kill_at}");
        if fix(&backups, kill_at).await.code == Some(0) {
            assert_eq!(kill_at, 7);
            break;
        }
        let files = std::fs::read_dir(cluster.world.path(&format!("backups-{kill_at}"))).unwrap();
        let saved = String::from_iter(files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()));
        assert!(saved.contains("unused") || cluster.world.consul.gateway_names().await == ["unused"]);
        assert!(saved.contains("left") || cluster.has_service("left").await);
        cluster.audit(&format!("--fix --yes {backups}")).await.exits(0);
        assert!(cluster.world.consul.gateway_names().await.is_empty() && !cluster.has_service("left").await);
    }
    for kill_at in [1, 2] {
        assert_eq!(fix("", kill_at).await.code, None);
        let meta = cluster.nomad.meta().await;
        assert!(
            [SIDECAR, GATEWAY].iter().all(|key| meta["Meta"][key] == good || meta["Meta"][key] == template),
            "{meta}"
        );
    }
    cluster.audit("--fix --yes").await.exits(0);
}

async fn a_pin_is_found_before_and_after_consul_drops_its_envoy(version: NomadVersion) {
    let cluster = Cluster::start(version).await;
    let (good, template) = (cluster.break_image().await, cluster.nomad.meta().await["Meta"][SIDECAR].take());
    cluster.audit("--fix --yes").await.exits(0);
    let before = cluster.audit("--fix --yes --envoy-versions 9.0.0=9.1.0").await.exits(1).json();
    assert_eq!(outline(&before["findings"]), lines("envoy-images EnvoyOutdated node pc"));
    assert_has(words_on(&before["findings"], "pc"), "which Consul 9.0.0 does not support");
    assert_eq!(cluster.nomad.meta().await["Meta"][SIDECAR], good);

    let consul = cluster.world.consul.get("agent/self").await["Config"]["Version"].take();
    let dropped = format!("--fix --yes --envoy-versions {}=9.1.0", consul.as_str().unwrap());
    let after = cluster.audit(&dropped).await.exits(1).json();
    assert_has(repairs(&after), "done node pc: lift the pin");
    assert_eq!(cluster.nomad.meta().await["Meta"][SIDECAR], template);
}

on_both_nomads!(
    what_is_left_over_is_repaired_on_request_and_can_be_put_back,
    a_look_alike_is_spared_also_when_it_comes_into_use_after_the_plan,
    a_kill_at_any_step_leaves_nothing_worse_and_a_second_run_finishes,
    a_pin_is_found_before_and_after_consul_drops_its_envoy,
);

#[tokio::test]
async fn an_entry_whose_gateway_runs_in_another_datacenter_is_spared() {
    if NomadAgent::is_lacking() {
        return;
    }
    let (mut primary, mut secondary) = futures::join!(World::new(), World::new());
    let wan = [(); 2].map(|()| Port::reserve().unwrap());
    for (world, name, port) in [(&mut primary, "dc1", &wan[0]), (&mut secondary, "dc2", &wan[1])] {
        (world.agent.config["datacenter"], world.agent.config["primary_datacenter"]) = (name.into(), "dc1".into());
        world.agent.config["ports"]["serf_wan"] = port.number.into();
        world.agent.start().await.unwrap();
    }
    secondary.consul.put(&format!("agent/join/{}?wan=1", wan[0].address()), &Value::Null).await;
    until("the federation", async || primary.consul.get("catalog/datacenters").await.as_array().unwrap().len() == 2)
        .await;
    let cluster = Cluster::on(primary, NomadVersion::New, |_| {}).await;
    cluster.plant_entry("far", json!({})).await;
    let service =
        json!({"Node": "far", "Address": "127.0.0.1", "Service": {"Service": "far", "Kind": "ingress-gateway"}});
    secondary.consul.put("catalog/register", &service).await;
    assert_has(
        repairs(&cluster.audit("--fix --yes").await.exits(1).json()),
        "spared entry far: its gateway is registered in dc2",
    );
    secondary.agent.process = None;
    assert_has(repairs(&cluster.audit("--fix --yes").await.exits(1).json()), "failed entry far");
    assert_eq!(cluster.writes(), 0);
}
