//! The arm64 programs in `PILLION_ARM64_PROGRAMS`, under qemu-user.

use std::path::Path;

use pillion_local::{Process, command};
use pillion_tests::run;
use serde_json::Value;

use crate::logins::secured;
use crate::repository;

#[tokio::test]
#[ignore = "it needs arm64 builds and qemu-user: just check-arm64"]
async fn the_example_becomes_ready_over_tls() {
    let programs = std::env::var("PILLION_ARM64_PROGRAMS").expect("run this with `just check-arm64`");
    let mut world = secured("", "").await;
    let (_ca, https) = world.serve_https();
    world.agent.start().await.unwrap();
    let emulated = |line: &str| {
        let (mut words, mut qemu) = (line.split(' '), command("qemu-aarch64"));
        qemu.arg(Path::new(&programs).join(words.next().unwrap())).args(words).current_dir(world.directory());
        qemu.env("NATS_URL", world.nats.url()).env("NATS_CA", "nats-ca.pem");
        qemu.env("CONSUL_HTTP_ADDR", format!("https://{}", https.address())).env("CONSUL_CACERT", "ca.pem");
        qemu.env("PILLION_NODE", "dev").env("PILLION_STATE_DIR", world.path("state"));
        let socket = format!("unix://{}", world.path("csi.sock").display());
        qemu.env("PILLION_PLUGIN", format!("dir={socket}")).env("CSI_ENDPOINT", socket);
        qemu
    };
    // A host with no shell, or the node would rightly take this machine's for its own.
    std::fs::create_dir(world.path("host")).unwrap();
    for directory in ["proc", "sys"] {
        std::os::unix::fs::symlink(format!("/{directory}"), world.path("host").join(directory)).unwrap();
    }
    let services = [
        "pillion-csi-dir --data-dir data --node-id dev",
        "pillion-csi controller",
        "pillion-csi node",
        "pillion-resolver",
        "pillion-bootstrap",
        "pillion-ingress",
        "pillion-node --host-root host",
    ];
    let _services = services.map(|line| {
        let name = Vec::from_iter(line.split(' ').take(2)).join("-");
        Process::start(&name, emulated(line), world.directory()).unwrap()
    });
    let mut apply = emulated("pillion apply --wait -f");
    apply.arg(repository("examples/quickstart"));
    run(apply, b"").await.exits(0);

    let statuses = run(emulated("pillion get -o json"), b"").await.exits(0).json();
    let of = |kind: &str| statuses.as_array().unwrap().iter().find(|status| status["kind"] == kind).unwrap();
    for kind in ["image", "proxy", "ingress", "volume", "claim", "node"] {
        assert_eq!(of(kind)["state"], "ready");
    }
    assert_eq!(of("node")["result"]["platform"], "linux/arm64");
    let once = run(emulated("pillion-bootstrap once -sidecar-for web"), b"").await.exits(0);
    assert_eq!(once.json()["node"]["id"], Value::from("web-sidecar-proxy"));
}
