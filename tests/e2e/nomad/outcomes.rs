//! Mesh jobs that do not serve, for causes that the audit knows and for those that it does not.

use pillion_tests::assert_has;

use super::cluster::{Cluster, mesh_job, shell_task};
use super::*;

/// A mesh job with these values set in it. A path that starts with `/` is in its group.
fn job_with(id: &str, changes: &[(&str, Value)]) -> Value {
    let mut job = mesh_job(id);
    for (path, value) in changes {
        let (parent, key) = path
            .rsplit_once('/')
            .map_or((String::new(), *path), |(parent, key)| (format!("/TaskGroups/0{parent}"), key));
        job.pointer_mut(&parent).unwrap()[key] = value.clone();
    }
    job
}

async fn a_job_that_is_broken_in_a_way_that_no_rule_knows_is_found(version: NomadVersion) {
    let cluster = Cluster::start(version).await;
    let (nomad, tasks) = (&cluster.nomad, |script| json!([shell_task("app", script)]));
    let mut first = shell_task("first", "exit 4");
    first["Lifecycle"] = json!({"Hook": "prestart"});
    let template = |text: &str| json!([{"EmbeddedTmpl": text, "DestPath": "local/file"}]);
    let check = json!([{"Type": "http", "Path": "/?key=hunter2", "PortLabel": "web", "Interval": 1e9 as u64, "Timeout": 1e9 as u64}]);
    let again = json!({"Attempts": 1000, "Interval": 3.6e12 as u64, "Delay": 1e9 as u64, "Mode": "fail"});
    let cases = [
        ("exits", "Exit Code: 3", vec![("/Tasks", tasks("exit 3"))]),
        ("ends", "the task `app` failed", vec![("/Tasks", tasks("exit 0"))]),
        ("crashes", "Exit Code: 5", vec![("/Tasks", tasks("sleep 1; exit 5")), ("/RestartPolicy", again)]),
        ("no-program", "/no/such", vec![("/Tasks/0/Config", json!({"command": "/no/such"}))]),
        (
            "no-image",
            "127.0.0.1:1/none",
            vec![("/Tasks/0/Driver", json!("docker")), ("/Tasks/0/Config", json!({"image": "127.0.0.1:1/none"}))],
        ),
        ("bad-config", "argz", vec![("/Tasks/0/Config/argz", json!([]))]),
        ("bad-template", "Template failed", vec![("/Tasks/0/Templates", template("{{ nonsense }}"))]),
        (
            "waits",
            "Missing: nomad.var",
            vec![("/Tasks/0/Templates", template(r#"{{ with nomadVar "nomad/jobs/waits" }}{{ .a }}{{ end }}"#))],
        ),
        (
            "prestart",
            "the task `first` failed: Exit Code: 4",
            vec![("/Tasks", json!([first, shell_task("app", "exec sleep 3600")]))],
        ),
        ("bad-port", "port label not found", vec![("/Services/0/PortLabel", json!("nowhere"))]),
        (
            "constrained",
            "${meta.rack} = x",
            vec![("Constraints", json!([{"LTarget": "${meta.rack}", "Operand": "=", "RTarget": "x"}]))],
        ),
        ("too-big", "memory exhausted", vec![("/Tasks/0/Resources/MemoryMB", json!(1 << 24))]),
        ("nowhere", "the datacenters mars", vec![("Datacenters", json!(["mars"]))]),
        (
            "unhealthy",
            "of `unhealthy` is critical",
            vec![("/Networks/0/DynamicPorts", json!([{"Label": "web"}])), ("/Services/0/Checks", check)],
        ),
    ];
    nomad.submit(&mesh_job("healthy")).await;
    for (id, _, changes) in &cases {
        nomad.submit(&job_with(id, changes)).await;
    }
    nomad.allocation("healthy", "running").await;
    let subjects = cases.each_ref().map(|(id, ..)| format!("default/{id}"));
    let expected =
        Vec::from_iter(subjects.iter().zip(&cases).map(|(subject, (_, words, _))| (subject.as_str(), *words)));
    assert!(!cluster.until_found(&expected).await.to_string().contains("hunter2"));

    // Within the grace, a task that waits is no finding, but the audit does not pass either.
    let report = cluster.audit("--grace 1h").await.exits(1).json();
    assert_eq!(words_on(&report["findings"], "default/waits"), "");
    assert_has(words_on(&report["unchecked"], "default/waits"), "Run the audit again");
    for (id, ..) in &cases {
        nomad.delete(&format!("job/{id}")).await;
    }
    cluster.until_clean().await;

    // Consul refuses the second service, and Nomad runs the allocation all the same.
    let mut refused = mesh_job("refused");
    let service = json!({"Name": "extra", "Meta": {"consul-reserved": "x"}});
    refused["TaskGroups"][0]["Tasks"][0]["Services"] = json!([service]);
    nomad.submit(&refused).await;
    cluster.until_found(&[("default/refused", "it runs, and Consul's catalog lacks the service `extra`")]).await;
    assert_eq!(cluster.writes(), 0);
}

async fn upstreams_tokens_pools_and_failed_updates_are_found_until_they_are_mended(version: NomadVersion) {
    let cluster = Cluster::start(version).await;
    let (nomad, consul) = (&cluster.nomad, &cluster.world.consul);
    let upstreams = json!({"Upstreams": [{"DestinationName": "${NOMAD_META_store}", "LocalBindPort": 5432}]});
    let mut web =
        job_with("web", &[("/Services/0/Connect/SidecarService/Proxy", upstreams), ("/Meta", json!({"store": "db"}))]);
    nomad.submit(&web).await;
    cluster.until_found(&[("job default/web", "its upstream `db` has no healthy instance")]).await;

    nomad.post("node/pool/gpu", &json!({"Name": "gpu"})).await;
    nomad.submit(&job_with("db", &[("NodePool", json!("gpu"))])).await;
    cluster.until_found(&[("job default/db", "no node is ready and eligible in the pool `gpu`")]).await;
    nomad.submit(&mesh_job("db")).await;
    cluster.until_found(&[("job default/web", "the intentions deny `web` its upstream `db`")]).await;
    consul.allow("web", "db").await;
    cluster.until_clean().await;
    assert_eq!(
        (cluster.audit("--fix --yes").await.exits(0).json()["repairs"].take(), cluster.writes()),
        (json!([]), 0)
    );

    let subsets = json!({"v9": {"Filter": "Service.Meta.v == 9"}});
    consul
        .put("config", &json!({"Kind": "service-resolver", "Name": "db", "DefaultSubset": "v9", "Subsets": subsets}))
        .await;
    cluster.until_found(&[("job default/web", "the subset `v9` of `db`, which has no healthy instance")]).await;
    consul.delete("config/service-resolver/db").await;
    let astray = json!({"Upstreams": [{"DestinationName": "db", "Datacenter": "nowhere", "LocalBindPort": 5432}]});
    nomad.submit(&job_with("astray", &[("/Services/0/Connect/SidecarService/Proxy", astray)])).await;
    cluster.until_found(&[("job default/astray", "the datacenter `nowhere`, which Consul does not know")]).await;
    nomad.delete("job/astray").await;
    if !cluster.world.consul_is_older([1, 9, 0]) {
        consul.put("config", &json!({"Kind": "service-defaults", "Name": "db", "Protocol": "http"})).await;
        let set_rule = async |action: &str| {
            let source = json!({"Name": "web", "Permissions": [{"Action": action, "HTTP": {"PathPrefix": "/"}}]});
            consul.put("config", &json!({"Kind": "service-intentions", "Name": "db", "Sources": [source]})).await
        };
        set_rule("deny").await;
        cluster.until_found(&[("job default/web", "the intentions deny")]).await;
        set_rule("allow").await;
    }

    let tokens = consul.get("acl/tokens").await;
    let is_of_db = |token: &&Value| {
        ["connect-proxy-db", "nomad_service_db"].iter().any(|sign| token["Description"].to_string().contains(sign))
    };
    cluster.world.revoke(tokens.as_array().unwrap().iter().find(is_of_db).unwrap()).await;
    let findings = cluster.until_found(&[("default/db.main[0]", "is gone")]).await;
    assert_eq!(words_on(&findings, "default/web"), "");
    let allocation = nomad.allocation("db", "running").await;
    nomad.post(&format!("allocation/{}/stop", allocation["ID"].as_str().unwrap()), &json!({})).await;
    until_clean(async || cluster.audit("--skip registrations").await).await;

    // The old version goes on serving while the canary of the new one fails.
    web["TaskGroups"][0]["Update"] = json!({"Canary": 1, "MaxParallel": 1});
    web["TaskGroups"][0]["Tasks"] = json!([shell_task("app", "exit 7")]);
    nomad.submit(&web).await;
    cluster.until_found(&[("default/web.main[0]", "Exit Code: 7")]).await;
}

on_both_nomads!(
    a_job_that_is_broken_in_a_way_that_no_rule_knows_is_found,
    upstreams_tokens_pools_and_failed_updates_are_found_until_they_are_mended,
);

#[tokio::test]
async fn logins_that_fail_or_run_out_and_a_missing_consul_cni_are_named() {
    if NomadAgent::is_lacking() {
        return;
    }
    let cluster = Cluster::start(NomadVersion::New).await;
    let (nomad, consul) = (&cluster.nomad, &cluster.world.consul);
    let transparent = json!({"TransparentProxy": {}});
    nomad.submit(&job_with("clear", &[("/Services/0/Connect/SidecarService/Proxy", transparent)])).await;
    let mut method = consul.get("acl/auth-method/nomad-workloads").await;
    method["MaxTokenTTL"] = "30m".into();
    consul.put("acl/auth-method/nomad-workloads", &method).await;
    nomad.submit(&mesh_job("brief")).await;
    cluster
        .until_found(&[("default/clear", "needs the `consul-cni` plugin"), ("default/brief", "Remove `MaxTokenTTL`")])
        .await;

    consul.delete(&format!("acl/binding-rule/{}", cluster.binding_rule.as_ref().unwrap())).await;
    nomad.submit(&mesh_job("unbound")).await;
    cluster.until_found(&[("default/unbound", "No binding rule of the auth method nomad-workloads")]).await;
    consul.delete("acl/auth-method/nomad-workloads").await;
    nomad.submit(&mesh_job("untrusted")).await;
    let findings = cluster.until_found(&[("default/untrusted", "Consul needs an auth method nomad-workloads")]).await;
    assert!(!findings.to_string().contains("`consul.token`"), "{findings}");
}

#[tokio::test]
async fn a_node_with_only_a_named_consul_cluster_is_judged_on_a_fake_nomad() {
    let world = World::with_consul().await;
    let registry = Registry::start(&world).await;
    let (image, consul) =
        (format!("{}/absent:v${{NOMAD_envoy_version}}", registry.host()), world.consul.get("agent/self").await);
    // Named clusters are Nomad Enterprise's.
    let attributes = json!({"kernel.name": "linux", "cpu.arch": HERE, "driver.docker": "1", "nomad.version": "1.11.3", "consul.shop.grpc": "8502", "consul.shop.version": consul["Config"]["Version"]});
    let node = json!({"ID": "n", "Name": "n", "Status": "ready", "ModifyIndex": 1, "Attributes": attributes, "Meta": {"connect.sidecar_image": image, "connect.gateway_image": image}});
    let answers = json!({"regions": ["global"], "nodes": [node], "node/n": node});
    let report = audit_a_fake(&world, answers, &format!("--plain-http {}", registry.host())).await;
    assert_eq!(outline(&report["findings"]), lines("envoy-images ImageNotFound node n"));
}
