//! Checking images: one beside `skopeo`, `tar` and `file`, and a fleet's worth.

use std::process::Command;
use std::time::Instant;

use futures::StreamExt;
use pillion_local::provision::{ENVOY, SKOPEO};
use pillion_tests::images::{Image, Layer, elf};
use pillion_tests::registry::digest;
use pillion_tests::{Registry, World, program, run};
use serde_json::json;

use crate::usage::proc_figure;
use crate::{Report, serving};

const ROUNDS: usize = 5;
const NAME: &str = "envoyproxy/envoy";

/// Laid out like the standard image, around a real Envoy that is made up to 100 MB with more of itself.
fn large(platform: &str, architecture: &str, version: &str) -> Image {
    let real = std::fs::read(program(&ENVOY)).unwrap();
    let head = [elf(architecture), version.into()].concat();
    let envoy: Vec<u8> = head.iter().chain(real.iter().cycle()).take(100_000_000).copied().collect();
    let mut image = Image::standard(platform, architecture, version);
    image.layers[1] =
        Layer::default().file("usr/local/bin/envoy", envoy).file("usr/local/bin/su-exec", elf(architecture)).gzip();
    image
}

pub(crate) async fn run_all(report: &mut Report) {
    let world = World::new().await;
    let registry = Registry::start(&world).await;
    let (amd64, older) = (large("linux/amd64", "amd64", "1.23.0"), large("linux/arm64", "arm64", "1.22.2"));
    let mut mislabelled = Image::standard("linux/arm64", "amd64", "1.23.0");
    mislabelled.layers[1] = amd64.layers[1].clone();
    registry.push(&format!("{NAME}:v1.23.0"), &[amd64.clone(), mislabelled.clone()]).await;
    registry.push(&format!("{NAME}:v1.22.2"), std::slice::from_ref(&older)).await;
    one_image(report, &world, &registry, &amd64).await;

    let mirror = format!("docker.io={}", registry.host());
    let _resolver = serving(&world, "pillion-resolver", &["--plain-http", registry.host(), "--mirror", &mirror]).await;
    let (began, heard) = (Instant::now(), world.bus.listen().await);
    let send = async |index: usize| {
        let spec = json!({"platform": (["linux/amd64", "linux/arm64"][index % 2]), "versions": ["1.23.0", "1.22.2"]});
        world.bus.apply(&format!("image.node-{}.envoy-{}", index % 1000, index / 1000), &spec).await
    };
    futures::stream::iter(0..10_000).map(send).buffer_unordered(64).count().await;
    pillion_tests::until("every answer", async || heard.count(|status| status["result"]["verified"] == true) == 10_000)
        .await;
    report.figure(
        "10,000 images on 1,000 nodes and two platforms: all verified",
        began.elapsed().as_secs_f64(),
        "s",
        None,
    );
    let layers = [&amd64, &mislabelled, &older].into_iter().flat_map(|image| &image.layers);
    let most = layers.map(|layer| registry.downloads(layer)).max().unwrap();
    report.figure("10,000 images: most downloads of any one layer", most as f64, "", Some(1.0));
    report.figure("10,000 images: requests to the registry", registry.proxy.count("/v2/") as f64, "", None);
}

async fn one_image(report: &mut Report, world: &World, registry: &Registry, image: &Image) {
    let (host, layer) = (registry.direct(), digest(&image.layers[1]));
    let name = format!("{host}/{NAME}:v1.23.0");
    let (mut ours, mut theirs, mut peak, mut written) = (Vec::new(), Vec::new(), 0.0_f64, 0.0);
    for _ in 0..ROUNDS {
        // A new process, and no verdict on the bus.
        let fresh = World::new().await;
        let resolver = serving(&fresh, "pillion-resolver", &["--plain-http", &host]).await;
        let (before, logged) = (proc_figure(&resolver, "io", "wchar"), resolver.log().len());
        let began = Instant::now();
        let spec = json!({"platform": "linux/amd64", "versions": ["1.23.0"], "image": name, "verify": "require"});
        fresh.bus.apply_until("image.n.e", &spec, "ready").await;
        ours.push(began.elapsed().as_secs_f64());
        peak = peak.max(proc_figure(&resolver, "status", "VmHWM") / 1024.0);
        written += proc_figure(&resolver, "io", "wchar") - before - (resolver.log().len() - logged) as f64;

        // The peer is told which layer and which file, which spares it the search.
        let script = r#""$0" --insecure-policy copy -q --src-tls-verify=false --override-arch amd64 "docker://$1" dir:copy &&
            tar -xzf "copy/$2" -C copy usr/local/bin && file copy/usr/local/bin/*"#;
        let mut peer = Command::new("sh");
        peer.args(["-c", script])
            .arg(program(&SKOPEO))
            .args([&name, &layer["sha256:".len()..]])
            .current_dir(world.directory());
        let began = Instant::now();
        assert!(run(peer, b"").await.exits(0).out.contains("x86-64"));
        theirs.push(began.elapsed().as_secs_f64());
        std::fs::remove_dir_all(world.path("copy")).unwrap();
    }
    let [ours, theirs] = [ours, theirs].map(crate::median);
    report.figure(
        &format!("a 100 MB Envoy: {ours:.2} s, skopeo + tar + file {theirs:.2} s"),
        ours / theirs,
        "x",
        Some(0.5),
    );
    report.figure("a 100 MB Envoy: the resolver's peak memory", peak, "MiB", Some(32.0));
    report.figure(
        "a 100 MB Envoy: written to files and sockets together, its log aside",
        written / ROUNDS as f64 / 1024.0,
        "KiB",
        Some(16.0),
    );
}
