//! Each kind of finding, planted.

use pillion_tests::{Registry, World, assert_has};
use serde_json::json;

use super::*;

async fn a_healthy_cluster_has_no_finding_and_each_planted_image_and_entry_is_found(version: NomadVersion) {
    let world = World::with_acls().await;
    if lacks_gateways(version, &world) {
        return;
    }
    let registry = Registry::start(&world).await;
    let [first, second] = newest_envoys(&world).await;
    for name in
        [format!("{ENVOY}:v{first}"), format!("{ENVOY}:v{second}"), format!("own:v{second}"), "own:v1.9.0".into()]
    {
        push_good(&registry, &name).await;
    }
    let mut nomad = agent_with_images(version, &world, &registry, "pc").await;
    nomad.start().await;
    nomad.be_trusted_by(&world).await;
    let token = nomad.token_for(&world, "audit").await;
    world.token("audit", &world.cli(&["permissions", "audit", "-o", "consul"], "").await.exits(0).out).await;
    let audit = async |arguments| {
        let mut command = audit_command(&world, &nomad, &registry, &token, arguments);
        command.env("CONSUL_HTTP_TOKEN_FILE", world.path("secrets/audit"));
        run(command, b"").await
    };
    let defaults = async |name: &str, protocol: &str| {
        world.consul.put("config", &json!({"Kind": "service-defaults", "Name": name, "Protocol": protocol})).await
    };
    let write_entry = async |name: &str, port, meta: Value| {
        let entry =
            json!({"Kind": "ingress-gateway", "Name": name, "Meta": meta, "Listeners": [listener(port, "tcp", "db")]});
        world.consul.put("config", &entry).await
    };
    let own = |tag: &str| format!("{}/own:v{tag}", registry.host());

    defaults("menu", "http").await;
    nomad.post("namespace/shop", &json!({"Name": "shop"})).await;
    let mut front = gateway("front/door", "front", 0, &listener(8080, "http", "menu"), Some(&own(&second)));
    front["Namespace"] = "shop".into();
    nomad.submit(&front).await;
    nomad.submit(&gateway("edge", "edge", 1, &listener(5432, "tcp", "db"), None)).await;
    nomad.allocation("edge", "running").await;
    write_entry("ours", 5432, json!({"pillion-owner": "pillion"})).await;
    let healthy = until_clean(async || audit("").await).await;
    assert_eq!(
        (healthy.out.as_str(), healthy.err.as_str()),
        ("", "0 findings, 0 unchecked; saw 1 node, 2 jobs and 1 allocation\n")
    );

    // The first node's images break. The second has Nomad's defaults, and a Docker Hub that is as broken.
    registry.push(&format!("{ENVOY}:v{first}"), &[mislabelled()]).await;
    let pause = match version {
        NomadVersion::Old => format!("google_containers/pause-{HERE}:3.1"),
        NomadVersion::New => format!("pause-{HERE}:3.3"),
    };
    registry.push(&pause, &[mislabelled()]).await;
    let unlisted = format!("{}.0", first.rsplit_once('.').unwrap().0);
    registry.push(&format!("own:v{unlisted}"), &[mislabelled()]).await;
    let mut plain = nomad.client(&world, "plain").await;
    plain.config["plugin"]["docker"]["config"].as_object_mut().unwrap().remove("infra_image");
    // The third names good images of its own, which win over the defaults.
    let mut spared = nomad.client(&world, "spared").await;
    spared.config["plugin"] = nomad.config["plugin"].clone();
    spared.config["client"]["meta"] =
        json!({"connect.sidecar_image": own(&second), "connect.gateway_image": own(&second)});
    futures::join!(plain.start(), spared.start());

    let tcp = listener(5432, "tcp", "db");
    nomad.submit(&gateway("old", "old", 0, &tcp, Some(&own("1.9.0")))).await;
    nomad.submit(&gateway("foreign", "foreign", 0, &tcp, Some(&own(&unlisted)))).await;
    let mut elsewhere = gateway("elsewhere", "elsewhere", 0, &tcp, Some(&own(&unlisted)));
    elsewhere["Constraints"] = json!([{"LTarget": "${attr.cpu.arch}", "Operand": "=", "RTarget": ELSEWHERE}]);
    nomad.submit(&elsewhere).await;
    for (id, name) in
        [("twin-a", "twin"), ("twin-b", "twin"), ("stopped", "stopped"), ("purged", "purged"), ("rival", "rival")]
    {
        nomad.submit(&gateway(id, name, 0, &tcp, None)).await;
    }
    nomad.delete("job/stopped").await;
    nomad.delete("job/purged?purge=true").await;
    write_entry("rival", 5432, json!({"pillion-owner": "pillion"})).await;
    write_entry("edge", 5433, json!({})).await;
    world.consul.delete("config/ingress-gateway/front").await;
    defaults("menu", "grpc").await;

    let report = audit("-o json").await.exits(1).json();
    assert_eq!(report["unchecked"], json!([]));
    let expected = "
        envoy-images WrongArchitecture node pc
        envoy-images WrongArchitecture node plain
        envoy-images WrongArchitecture job default/foreign
        envoy-images EnvoyUnsupported job default/old
        pause-images WrongArchitecture node plain
        ingress Conflict entry twin
        ingress Conflict entry rival
        ingress EntryUndeclared entry stopped
        ingress EntryUndeclared entry purged
        ingress EntryDiffers entry edge
        ingress EntryDiffers entry front
        ingress ProtocolMismatch entry front";
    assert_eq!(outline(&report["findings"]), lines(expected));
    for (subject, words) in [
        ("node pc", format!("v{first}: /usr/bin/envoy is built for {ELSEWHERE}")),
        ("node pc", format!("| {}/{ENVOY}:v{second} runs there", registry.host())),
        ("node plain", "Set `infra_image`".into()),
        ("job default/old", format!("is Envoy 1.9.0, and Consul supports {first}, {second}")),
        ("entry twin", "job default/twin-a and job default/twin-b declare it".into()),
        ("entry stopped", "job default/stopped did, and is stopped".into()),
        ("entry purged", "consul config delete -kind ingress-gateway -name purged".into()),
        ("entry edge", "Listeners[0].Port is 5433, not 5432".into()),
        ("entry front", "job shop/front/door declares it, and Consul does not have it".into()),
        ("entry front", "a listener for `menu` speaks http, and that service grpc".into()),
    ] {
        assert_has(words_on(&report["findings"], subject), &words);
    }
    let table = audit("--skip ingress").await.exits(1);
    assert_has(&table.out, "FOUND   envoy-images  node pc, node plain\n");
    assert!(!table.out.contains("entry") && table.err.contains("ingress skipped"), "{table:?}");

    // It asked the other nodes' own agents too, and changed nothing anywhere.
    assert!(plain.proxy.count("GET /v1/agent/self") > 0);
    assert_eq!([&nomad, &plain, &spared].map(NomadAgent::writes), [0; 3]);
    assert_eq!(world.to_consul.count(" /v1/"), world.to_consul.count("GET /v1/"));
    assert_eq!(registry.proxy.count(" /v2/"), registry.proxy.count("GET /v2/") + registry.proxy.count("HEAD /v2/"));
}

async fn exit_status_1_is_traced_to_an_expired_certificate(version: NomadVersion) {
    let mut world = World::new().await;
    if lacks_gateways(version, &world) {
        return;
    }
    let (ca, https) = world.serve_https();
    world.agent.start().await.unwrap();
    let registry = Registry::start(&world).await;
    let [first, _] = newest_envoys(&world).await;
    let image = push_good(&registry, &format!("{ENVOY}:v{first}")).await;
    let mut nomad = agent_with_images(version, &world, &registry, "pc").await;
    let consul = &mut nomad.config["consul"];
    (consul["address"], consul["ssl"], consul["ca_file"]) =
        (json!(https.address()), json!(true), json!(world.path("ca.pem")));
    nomad.start().await;

    // The job is taken while the certificate is good, and placed once it is not.
    nomad.set_eligibility("ineligible").await;
    nomad.submit(&gateway("edge", "edge", 1, &listener(5432, "tcp", "db"), Some(&image))).await;
    ca.issue(&world.path("agent"), "127.0.0.1", 2020);
    world.consul.put("agent/reload", &json!({})).await;
    nomad.set_eligibility("eligible").await;
    let failed = nomad.allocation("edge", "failed").await;
    assert_has(&failed, "exit status 1");
    assert!(!failed.to_string().contains("certificate"));

    let token = nomad.token_for(&world, "audit").await;
    let report = audit(&world, &nomad, &registry, &token, "-o json").await.exits(1).json();
    let subject = format!("allocation {} of default/edge.main[0] on pc", &failed["ID"].as_str().unwrap()[..8]);
    assert_eq!(outline(&report["findings"]), lines(&format!("bootstraps CertificateExpired {subject}")));
    assert_has(words_on(&report["findings"], &subject), "is after 2020-01-01T00:00:00Z | Renew Consul's certificate");

    let without_files =
        nomad.token(r#"node { policy = "read" } agent { policy = "read" } namespace "*" { policy = "read" }"#).await;
    let report = audit(&world, &nomad, &registry, &without_files, "-o json").await.exits(1).json();
    assert_eq!(outline(&report["findings"]), lines(&format!("bootstraps BootstrapFailed {subject}")));
    assert_has(words_on(&report["unchecked"], &subject), "lacks read-fs in the namespace `default`");

    nomad.delete("job/edge").await;
    audit(&world, &nomad, &registry, &token, "--skip ingress").await.exits(0);
    assert_eq!(nomad.writes(), 0);
}

on_both_nomads!(
    a_healthy_cluster_has_no_finding_and_each_planted_image_and_entry_is_found,
    exit_status_1_is_traced_to_an_expired_certificate,
);

#[tokio::test]
async fn a_header_is_not_shown_and_a_gateway_that_still_runs_keeps_its_entry_on_a_fake_nomad() {
    let world = World::with_consul().await;
    for name in ["edge", "former"] {
        let entry = json!({"Kind": "ingress-gateway", "Name": name, "Listeners": [listener(80, "tcp", "db")]});
        world.consul.put("config", &entry).await;
    }
    let id = "_nomad-task-00000000-0000-4000-8000-000000000000-group-main-former-80";
    let service = json!({"ID": id, "Service": "former", "Kind": "ingress-gateway"});
    world
        .consul
        .put("catalog/register", &json!({"Node": "elsewhere", "Address": "127.0.0.1", "Service": service}))
        .await;
    let mut declared = listener(80, "tcp", "db");
    declared["Services"][0]["RequestHeaders"] = json!({"Set": {"Authorization": "hunter2"}});
    let mut job = gateway("edge", "edge", 0, &declared, None);
    job["Namespace"] = "default".into();
    let node = json!({"ID": "n", "Name": "n", "Status": "ready", "ModifyIndex": 1, "Attributes": {"consul.datacenter": "dc1", "unique.consul.name": "dev"}});
    let answers = json!({"regions": ["global"], "namespaces": [{"Name": "default"}], "nodes": [node], "node/n": node, "jobs": [job], "job/edge": job});
    let report = audit_a_fake(&world, answers, "--skip envoy-images").await;
    assert_eq!(outline(&report["findings"]), lines("ingress EntryDiffers entry edge"));
    assert!(!report.to_string().contains("hunter2"), "{report}");
}
