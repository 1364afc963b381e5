//! Volumes that Nomad does not get back. The plugin is a fake, so that it can fail.

use pillion_tests::assert_has;
use pillion_tests::fake_csi::{Abilities, FakeCsi, Twist};

use super::cluster::{Cluster, repairs, shell_task};
use super::*;

/// Nomad's task for the plugin only links to its socket.
fn plugin_job(cluster: &Cluster, id: &str, role: &str) -> Value {
    let world = &cluster.world;
    let script =
        format!("ln -s {} \"$(echo $CSI_ENDPOINT | cut -c8-)\"; exec sleep 3600", world.path("csi.sock").display());
    let mut task = shell_task("plugin", &script);
    task["CSIPluginConfig"] =
        json!({"ID": "disk", "Type": role, "MountDir": world.path("csi"), "StagePublishBaseDir": world.path("mounts")});
    NomadAgent::job(id, json!({"Tasks": [task]}))
}

/// Runs the plugin in these roles, and the job `app` on its volume `db`.
async fn run_app(cluster: &Cluster, roles: &[&str]) {
    let nomad = &cluster.nomad;
    // The volume is registered before the plugin runs, which spares the fake a call to validate it.
    nomad.set_eligibility("ineligible").await;
    for role in roles {
        nomad.submit(&plugin_job(cluster, role, role)).await;
    }
    let mode = json!({"AccessMode": "single-node-writer", "AttachmentMode": "file-system"});
    let volume =
        json!({"ID": "db", "Name": "db", "ExternalID": "db", "PluginID": "disk", "RequestedCapabilities": [mode]});
    nomad.call(reqwest::Method::PUT, "volume/csi/db", &json!({"Volumes": [volume]})).await.unwrap();
    nomad.set_eligibility("eligible").await;
    nomad.until("plugin/csi/disk", |plugin| plugin["NodesHealthy"] == 1 && plugin["ControllersHealthy"] == 1).await;
    let image = &nomad.config["plugin"]["docker"]["config"]["infra_image"];
    let task = json!({"Name": "app", "Driver": "docker", "Config": {"image": image, "network_mode": "none"}});
    let wanted = json!({"Name": "data", "Type": "csi", "Source": "db", "AccessMode": "single-node-writer", "AttachmentMode": "file-system"});
    nomad.submit(&NomadAgent::job("app", json!({"Volumes": {"data": wanted}, "Tasks": [task]}))).await;
    nomad.allocation("app", "running").await;
    nomad.until(&format!("node/{}", nomad.id), |node| node["Events"].to_string().contains("Mount volume")).await;
    cluster.audit("--grace 0s").await.exits(0);
}

async fn stop(cluster: &Cluster, job: &str) {
    cluster.nomad.delete(&format!("job/{job}")).await;
    cluster
        .nomad
        .until(&format!("job/{job}/allocations"), |all| {
            all.as_array().unwrap().iter().all(|one| one["ClientStatus"] == "complete")
        })
        .await;
}

fn fake(cluster: &Cluster) -> FakeCsi {
    FakeCsi::new(&cluster.world.path("data"), Abilities { mounts: false, ..Abilities::default() })
}

async fn a_claim_that_its_plugin_keeps_is_found_until_that_is_mended(version: NomadVersion) {
    let cluster = Cluster::start(version).await;
    let plugin = fake(&cluster);
    let _socket = plugin.serve(&cluster.world.path("csi.sock"), "pc");
    run_app(&cluster, &["monolith"]).await;
    plugin.set_fate(|call| (call.name == "detach").then_some(Twist::Answer(tonic::Code::Internal)));
    stop(&cluster, "app").await;
    cluster.audit("--grace 1h").await.exits(0);
    let findings = cluster
        .until_found(&[("volume default/db", "which is complete, on pc | It is unmounted, so start or mend")])
        .await;
    assert_eq!(outline(&findings), lines("volumes ClaimStuck volume default/db"));
    assert_eq!(
        (repairs(&cluster.audit("--grace 0s --fix --yes").await.exits(1).json()), cluster.writes()),
        (String::new(), 0)
    );

    plugin.set_fate(|_| None);
    until_clean(async || cluster.audit("--grace 0s").await).await;
    assert!(plugin.state().attached.is_empty());
}

async fn a_volume_that_a_stopped_plugin_left_mounted_is_freed_by_starting_that(version: NomadVersion) {
    let cluster = Cluster::start(version).await;
    let (plugin, nomad) = (fake(&cluster), &cluster.nomad);
    let _socket = plugin.serve(&cluster.world.path("csi.sock"), "pc");
    run_app(&cluster, &["node", "controller"]).await;
    for job in ["controller", "node"] {
        stop(&cluster, job).await;
    }
    nomad.delete("job/app").await;
    let findings = cluster.until_found(&[("volume default/db", "pc has not unmounted it")]).await;
    assert_has(&findings, "`grep -F /db/ /proc/mounts`");
    assert!(!findings.to_string().contains("system gc") && !findings.to_string().contains("volume detach"));

    // Another job takes the stopped one's place between the plan and the repair.
    let mut successor = plugin_job(&cluster, "successor", "node");
    successor["Datacenters"] = json!(["elsewhere"]);
    let outcomes = repairs(&cluster.fix_after("--grace 0s", async || nomad.submit(&successor).await).await);
    assert_has(outcomes, "spared volume default/db: job default/successor runs the plugin");
    assert_eq!(cluster.writes(), 0);
    nomad.delete("job/successor?purge=true").await;

    let outcomes = repairs(&cluster.audit("--grace 0s --fix --yes").await.exits(0).json());
    assert_eq!(
        outcomes,
        "done volume default/db: start version 1 of the stopped job default/node, which runs the plugin `disk`\n"
    );
    assert_eq!(plugin.count("detach"), 0);
    let state = plugin.state();
    assert!(state.violations.is_empty() && state.mounted.is_empty(), "{:?}", state.violations);
}

on_both_nomads!(
    a_claim_that_its_plugin_keeps_is_found_until_that_is_mended,
    a_volume_that_a_stopped_plugin_left_mounted_is_freed_by_starting_that,
);

/// A real Nomad holds a claim whose plugin is stopped only until its next try.
#[tokio::test]
async fn a_plugin_that_could_detach_what_is_mounted_is_not_started_on_a_fake_nomad() {
    let world = World::with_consul().await;
    for (last_event, outcome) in [
        ("Mount volume", "spared volume default/db: `db` may still be mounted. On pc, unmount"),
        ("Unmount volume", "planned"),
    ] {
        let node = json!({"ID": "n", "Name": "pc", "Status": "ready", "ModifyIndex": 1, "Events": [{"Message": last_event, "Details": {"volume_id": "db", "success": "true"}}]});
        let job = json!({"ID": "disk", "Namespace": "default", "Stop": true, "TaskGroups": [{"Tasks": [{"CSIPluginConfig": {"ID": "disk", "Type": "monolith"}}]}]});
        let holder = json!({"ID": "a", "NodeID": "n", "NodeName": "pc", "ClientStatus": "complete"});
        let volume = json!({"ID": "db", "Namespace": "default", "PluginID": "disk", "WriteAllocs": {"a": null}, "Allocations": [holder]});
        let answers = json!({
            "regions": ["global"], "namespaces": [{"Name": "default"}], "nodes": [node], "node/n": node,
            "jobs": [job], "job/disk": job, "volumes": [volume], "volume/csi/db": volume,
        });
        let report = audit_a_fake(&world, answers, "--fix --dry-run").await;
        assert_has(repairs(&report), outcome);
    }
}
