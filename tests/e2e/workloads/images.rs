//! The images that the tests run, made here. Their registry is a port where nothing listens, so none can be pulled.

use std::path::PathBuf;

use pillion_local::provision::{BUSYBOX, CONSUL, ENVOY};
use pillion_stack::docker::{docker, import, output_of};
use pillion_tests::images::Layer;
use pillion_tests::program;
use tokio::sync::Mutex;

pub(crate) const TOOLS: &str = "127.0.0.1:1/pillion-tools:1";
/// The same tools, and the `consul` program.
pub(super) const WITH_CONSUL: &str = "127.0.0.1:1/pillion-with-consul:1";
pub(super) const REAL_ENVOY: &str = "127.0.0.1:1/pillion-envoy:1";

static BUILDING: Mutex<()> = Mutex::const_new(());

pub(crate) fn busybox() -> PathBuf {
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
    if image == WITH_CONSUL {
        layer = layer.programs(&[("bin/consul", &program(&CONSUL))]);
    }
    output_of(command.args(["-", image]), &layer.plain()).await.unwrap();
}
