use std::collections::BTreeSet;
use std::path::PathBuf;

use pillion_local::command;
use pillion_local::provision::{CONSUL_OLD, PROMTOOL};
use pillion_tests::subjects::{Bootstrap, Csi, Form, Node};
use pillion_tests::{
    FakeHttp, Fault, Service, Subject, World, assert_has, eventually, program, run, skip_unless, until,
};
use serde_json::{Value, json};

pillion_tests::fault_suites!(Node);

const KEY: &str = Node::KEY;

#[tokio::test]
async fn facts_are_published_with_no_spec_and_a_spec_is_laid_over_the_flags() {
    let world = World::with_consul().await;
    let flags = [
        "node",
        "--meta",
        "rack=r1,zone=a",
        "--meta",
        "old=x",
        "--node-class",
        "edge",
        "--host-network",
        "local=127.0.0.0/8",
    ];
    let _node = world.service("node", &flags).up().await;
    let facts = world.bus.reaches(KEY, 0, "ready").await["result"].take();
    let agent = world.consul.get("agent/self").await;
    let consul = json!({"version": agent["Config"]["Version"], "datacenter": "dc1", "grpc_port": world.agent.grpc_address().port(),
        "envoy_versions": agent["xDS"]["SupportedProxies"]["envoy"]});
    assert_eq!(facts["consul"], consul);
    assert_eq!(
        json!([facts["class"], facts["status"], facts["eligible"], facts["networks"]["local"][0]]),
        json!(["edge", "ready", true, "127.0.0.1"])
    );
    assert_eq!(facts["platform"], if cfg!(target_arch = "aarch64") { "linux/arm64" } else { "linux/amd64" });
    let system = rustix::system::sysinfo();
    assert_eq!(facts["memory"]["total_bytes"], system.totalram * u64::from(system.mem_unit));
    assert!(facts["cpu"]["cores"].as_u64().unwrap() >= std::thread::available_parallelism().unwrap().get() as u64);

    let spec = json!({"meta": {"zone": "b", "old": ""}, "eligible": false});
    let changed = world.bus.apply_until(KEY, &spec, "ready").await["result"].take();
    assert_eq!(
        json!([changed["meta"], changed["status"], changed["eligible"]]),
        json!([{"rack": "r1", "zone": "b"}, "ready", false])
    );
    assert_has(&world.bus.apply_until("node.n1.other", &spec, "rejected").await["message"], "it must be `agent`");

    // A tombstone removes the spec. The node is still there.
    let (heard, generation) = (world.bus.listen().await, world.bus.delete(KEY).await);
    assert_eq!(world.bus.reaches(KEY, generation, "ready").await["result"], facts);
    until("`deleted`", async || heard.all().iter().any(|status| status["state"] == "deleted")).await;
}

#[tokio::test]
async fn another_consul_version_shows_in_the_status_and_in_the_nodes_images() {
    let old = CONSUL_OLD.find();
    if skip_unless(old.is_ok(), "Consul 1.7.3, which takes micromamba, or PILLION_CONSUL_OLD") {
        return;
    }
    let mut world = World::with_consul().await;
    // The resolver has no Consul of its own, and no resync, so only the node's status can move it.
    let resolver =
        world.service("resolver", &["resolver"]).with("CONSUL_HTTP_ADDR", "unix:///none").with("PILLION_RESYNC", "24h");
    let (_resolver, node) = futures::join!(resolver.up(), world.service("node", &["node"]).up());
    let image = world.bus.apply_until("image.n1.envoy", &json!({"verify": "off"}), "ready").await;
    assert_eq!(image["result"]["source"], "default");

    world.agent.program = old.unwrap();
    world.agent.start().await.unwrap();
    // One pass may have begun before the restart. The next is a whole resync.
    node.passes(2).await;
    let consul = world.bus.status(KEY).await.unwrap()["result"]["consul"].take();
    assert_eq!([&consul["version"], &consul["envoy_versions"]], [&json!("1.7.3"), &json!([])]);
    world.bus.status_where("image.n1.envoy", |status| status["result"]["source"] == "legacy-fallback").await;
}

#[tokio::test]
async fn with_consul_away_the_last_facts_stay_through_a_restart_and_a_drain_gets_out() {
    let world = World::with_consul().await;
    let mut node = world.service("node", &["node"]).up().await;
    let before = world.bus.reaches(KEY, 0, "ready").await;
    world.to_consul.set(Fault::Cut);
    let away = world.bus.status_where(KEY, |status| status["warnings"][0]["reason"] == "ConsulUnreachable").await;
    assert_eq!(away["result"], before["result"]);

    node.start();
    let drained = world.bus.apply_until(KEY, &json!({"drain": true}), "ready").await;
    assert_eq!(
        [&drained["result"]["consul"], &drained["result"]["status"]],
        [&before["result"]["consul"], &json!("draining")]
    );
    assert_has(&drained["warnings"][0]["message"], "`consul` is as last seen");
    // Nor does a tombstone, followed by a slow pass, take the facts away for a moment.
    let heard = world.bus.listen().await;
    world.to_consul.set(Fault::Hold("GET /v1/agent/self"));
    world.bus.reaches(KEY, world.bus.delete(KEY).await, "ready").await;
    world.bus.apply_until(KEY, &json!({}), "ready").await;
    assert_eq!(heard.count(|status| status["result"]["consul"] != before["result"]["consul"]), 0);
    world.to_consul.set(Fault::None);
    world.bus.status_where(KEY, |status| status["warnings"] == before["warnings"]).await;
}

/// Waits for a scrape that has the labels. Then every series in it must have them, and once.
async fn labelled(service: &Service, labels: &str) -> String {
    let scrape = eventually(labels, async || {
        let (_, text) = service.get("/metrics").await.unwrap_or_default();
        if text.contains(labels) { Ok(text) } else { Err(text) }
    })
    .await;
    let mut seen = BTreeSet::new();
    for series in scrape.lines().filter(|line| !line.starts_with('#')) {
        assert_has(series, labels);
        assert!(seen.insert(series.rsplit_once(' ').unwrap().0), "{series} is there twice");
    }
    let mut promtool = command(program(&PROMTOOL));
    promtool.args(["check", "metrics"]);
    run(promtool, scrape.as_bytes()).await.exits(0);
    scrape
}

#[tokio::test]
async fn a_drain_relabels_every_series_of_every_node_service() {
    let mut world = World::new().await;
    let (mut bootstrap, csi) = (Bootstrap::start(&mut world).await, Csi::start(&mut world).await);
    world.bus.apply_until(Bootstrap::KEY, &Bootstrap::spec(Form::First), "ready").await;
    world.bus.apply_until(Csi::KEY, &Csi::spec(Form::First), "ready").await;
    let labels = |datacenter, class, status, eligibility| {
        format!(
            r#"node="n1",datacenter="{datacenter}",node_class="{class}",node_status="{status}",node_scheduling_eligibility="{eligibility}""#
        )
    };
    labelled(&csi.services[1], &labels("unknown", "unknown", "unknown", "unknown")).await;

    let node = world.service("node", &["node", "--node-class", r#"big "gpu""#]).up().await;
    let services = [&node, &bootstrap.services()[0], &csi.services[1]];
    for (drain, status, eligibility) in
        [(false, "ready", "eligible"), (true, "draining", "ineligible"), (false, "ready", "eligible")]
    {
        world.bus.apply_until(KEY, &json!({"drain": drain}), "ready").await;
        for service in services {
            labelled(service, &labels("dc1", r#"big \"gpu\""#, status, eligibility)).await;
        }
    }
}

/// A two-core 32-bit ARM machine, as its files show it.
fn fake_host(world: &World, vendor: &str, product: &str) -> PathBuf {
    let files: [(&str, &[u8]); 8] = [
        ("bin/sh", b"\x7fELF\x01\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x28\0"),
        ("proc/stat", b"cpu  9 9 9 9\ncpu0 150 0 50 1000 0 0 0 0 0 0\ncpu1 1 2 3 4 5 6 7 8 0 0\nintr 5\n"),
        ("proc/cpuinfo", b"processor\t: 0\ncpu MHz\t\t: 1799.9\n"),
        ("proc/meminfo", b"MemTotal:  4096 kB\nMemFree:  1024 kB\nMemAvailable:  3072 kB\n"),
        ("proc/uptime", b"61.50 100.00\n"),
        ("proc/1/mounts", b"/dev/mmcblk0p2 / ext4 rw 0 0\n"),
        ("sys/class/dmi/id/sys_vendor", vendor.as_bytes()),
        ("sys/class/dmi/id/product_name", product.as_bytes()),
    ];
    for (path, contents) in files {
        let path = world.path("host").join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }
    world.path("host")
}

/// A fake of EC2's instance metadata that insists on IMDSv2, and its URL.
async fn fake_metadata(instance_type: &'static str) -> (String, FakeHttp) {
    let fake = FakeHttp::start(move |request, _| {
        let (status, body) =
            match (request.split(" HTTP/").next().unwrap(), request.contains("x-aws-ec2-metadata-token: ticket")) {
                ("PUT /latest/api/token", _) if request.contains("ttl-seconds") => (200, "ticket"),
                ("GET /latest/meta-data/instance-type", true) => (200, instance_type),
                ("GET /latest/meta-data/placement/region", true) => (200, "eu-west-1"),
                _ => (401, ""),
            };
        (status, String::new(), body.into())
    })
    .await;
    (format!("http://{}", fake.address), fake)
}

#[tokio::test]
async fn cpu_figures_come_from_the_table_and_metadata_is_asked_only_with_the_flag() {
    let world = World::new().await;
    let (url, metadata) = fake_metadata("t2.micro").await;
    let cpu = async |vendor, product, flags: &[&str]| -> Value {
        let node = world.service("node", &[&["node"], flags].concat()).with("AWS_EC2_METADATA_SERVICE_ENDPOINT", &url);
        let node = node.with("PILLION_HOST_ROOT", fake_host(&world, vendor, product).display()).up().await;
        node.passes(2).await;
        let cpu = world.bus.apply_until(KEY, &json!({}), "ready").await["result"]["cpu"].take();
        json!([cpu["cores"], cpu["mhz"], cpu["total_compute"], cpu["source"], cpu["instance_type"]])
    };
    assert_eq!(cpu("Amazon EC2\n", "m6g.medium\n", &[]).await, json!([1, 2500, 2500, "ec2-table", "m6g.medium"]));
    assert_eq!(
        cpu("Amazon EC2", "m6g.medium", &["--cpu-total-compute", "99"]).await,
        json!([1, 2500, 99, "flag", "m6g.medium"])
    );
    assert_eq!(cpu("Amazon EC2", "z99.new", &[]).await, json!([2, 1800, 3600, "detected", "z99.new"]));
    assert_eq!(cpu("Amazon EC2", "c1.medium", &[]).await, json!([2, 1800, 3600, "detected", "c1.medium"]));
    assert_eq!(cpu("Xen", "HVM domU", &[]).await, json!([2, 1800, 3600, "detected", null]));
    assert_eq!(metadata.requests(), [""; 0]);

    assert_eq!(cpu("Xen", "HVM domU", &["--ec2-metadata"]).await, json!([1, 2500, 2500, "ec2-table", "t2.micro"]));
    assert_eq!(metadata.requests().len(), 3);
}

#[tokio::test]
async fn host_metrics_and_the_platform_are_the_hosts_even_with_nats_and_metadata_away() {
    let mut world = World::new().await;
    world.nats.process = None;
    let (url, _metadata) = fake_metadata("<html>").await;
    let node = world.service("node", &["node", "--ec2-metadata", "--ec2-metadata-endpoint", &url]);
    let mut node = node.with("PILLION_HOST_ROOT", fake_host(&world, "", "").display());
    node.start();
    let labels = r#"node="n1",datacenter="unknown",node_class="none",node_status="ready",node_scheduling_eligibility="eligible""#;
    let scrape = labelled(&node, labels).await;
    assert_has(&scrape, &format!(r#"pillion_host_cpu_seconds_total{{{labels},cpu="0",mode="user"}} 1.5"#));
    assert_has(&scrape, r#"disk="/dev/mmcblk0p2",mountpoint="/"}"#);
    assert_eq!(
        [node.metric("pillion_host_memory_used_bytes").await, node.metric("pillion_host_uptime_seconds").await],
        [1_048_576.0, 61.5]
    );

    world.restart_nats().await;
    let status = world.bus.reaches(KEY, 0, "ready").await;
    assert_eq!(status["result"]["platform"], "linux/arm/v7");
    assert_has(&status["warnings"], "instance metadata cannot be read");
    node.with("PILLION_PLATFORM", "linux/arm64").up().await.passes(1).await;
    world.bus.status_where(KEY, |status| status["result"]["platform"] == "linux/arm64").await;
}
