//! The images that the tests run, made here. Their registry is a port where nothing listens, so none can be pulled.

use std::path::PathBuf;

use pillion_local::provision::{BUSYBOX, CONSUL, ENVOY};
use pillion_stack::docker::{docker, import, output_of};
use pillion_tests::images::Layer;
use pillion_tests::program;
use tokio::sync::Mutex;

pub(crate) const TOOLS: &str = "127.0.0.1:1/pillion-tools:1";
/// Its entry point takes Envoy's arguments, and runs `consul connect proxy` for the proxy that the bootstrap names.
pub(super) const WRAPPER: &str = "127.0.0.1:1/pillion-wrapper:1";
pub(super) const REAL_ENVOY: &str = "127.0.0.1:1/pillion-envoy:1";

/// Given only the id, Consul 1.8's proxy would bind the advertised address, so the registration is turned into flags.
const WRAPPER_SCRIPT: &str = r#"#!/bin/sh
id=$(grep -o '_pillion-[^"]*-sidecar-proxy' "$2" | head -1)
registration=$(wget -q -O - "http://$CONSUL_HTTP_ADDR/v1/agent/service/$id" | tr -d ' \n"')
field() { echo "$registration" | grep -o "$1:[^,}]*" | head -1 | cut -d: -f2; }
port=$(field LocalServicePort) upstream=$(field DestinationName)
exec consul connect proxy -service "$(field DestinationServiceName)" -listen "$(field bind_address):$(field bind_port)" \
  -service-addr "$(field LocalServiceAddress):${port:-1}" ${upstream:+-upstream "$upstream:$(field LocalBindPort)"}
"#;

static BUILDING: Mutex<()> = Mutex::const_new(());

pub(super) fn busybox() -> PathBuf {
    program(&BUSYBOX)
}

pub(crate) async fn build(image: &str) {
    let _alone = BUILDING.lock().await;
    if image == REAL_ENVOY {
        return import(image, "envoy", || ENVOY.find()).await.unwrap();
    }
    if docker(&["image", "inspect", image]).await.is_ok() {
        return;
    }
    let mut layer = Layer::default().file("bin/busybox", std::fs::read(busybox()).unwrap()).link(
        tar::EntryType::Symlink,
        "bin/sh",
        "busybox",
    );
    let mut command = tokio::process::Command::new("docker");
    command.args(["import", "--change", "ENV PATH=/bin"]);
    if image == WRAPPER {
        layer = layer.programs(&[("bin/consul", &program(&CONSUL))]).file("bin/wrapper", WRAPPER_SCRIPT);
        command.args(["--change", r#"ENTRYPOINT ["wrapper"]"#]);
    }
    output_of(command.args(["-", image]), &layer.plain()).await.unwrap();
}
