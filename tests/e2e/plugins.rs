//! Plugins of every shape, every access mode, and a real plugin's binary.

use std::fs;
use std::path::Path;

use pillion_csi_spec::controller_client::ControllerClient;
use pillion_csi_spec::volume_capability::AccessType;
use pillion_csi_spec::{Access, Capacity, Mode, Mount, NewVolume, VolumeCapability};
use pillion_local::Process;
use pillion_tests::fake_csi::{Abilities, FakeCsi};
use pillion_tests::{Storage, World, path_in, pillion};
use serde_json::json;

use crate::volumes::{ON_A, ON_B, VOLUME};

#[tokio::test]
async fn only_the_calls_that_a_plugin_has_are_made() {
    for (has_controller, attaches, stages, expected) in [
        (false, false, false, "publish@a unpublish@a"),
        (true, false, true, "stage@a publish@a unpublish@a unstage@a"),
        (true, true, false, "attach@a publish@a unpublish@a detach@a"),
    ] {
        let abilities = Abilities { has_controller, attaches, stages, ..Abilities::default() };
        let Some(s) = Storage::with(abilities, &["a", "b"], "200ms").await else { return };
        s.declare("v", "single-node-writer").await;
        s.publish(ON_A, "v").await;
        s.world.bus.apply_until(ON_B, &json!({"volume": "v"}), "VolumeInUse").await;
        s.world.bus.delete_and_wait(ON_B).await;
        s.world.bus.delete_and_wait(ON_A).await;
        assert_eq!(s.plugin.take_calls(), expected);
        s.assert_clean();
    }
}

#[tokio::test]
async fn each_access_mode_admits_what_it_should() {
    let Some(s) = Storage::start().await else { return };
    let claims = [(ON_A, false), ("claim.a.disk.two", false), ("claim.b.disk.reader", true), (ON_B, false)];
    for (mode, admitted) in [
        ("single-node-writer", 1),
        ("single-node-single-writer", 1),
        ("single-node-reader-only", 1),
        ("single-node-multi-writer", 2),
        ("multi-node-single-writer", 3),
        ("multi-node-reader-only", 4),
        ("multi-node-multi-writer", 4),
    ] {
        s.declare("v", mode).await;
        for (index, (key, read_only)) in claims.into_iter().enumerate() {
            let spec = json!({"volume": "v", "read_only": read_only});
            let status =
                s.world.bus.apply_until(key, &spec, if index < admitted { "ready" } else { "VolumeInUse" }).await;
            if index < admitted {
                let may_write = !read_only && !mode.ends_with("reader-only");
                assert_eq!(fs::write(path_in(&status).join("file"), "").is_ok(), may_write, "{mode} {key}");
            }
        }
        let attach = s.plugin.state().calls[0].clone();
        let sent =
            attach.capability.unwrap().access_mode.unwrap().mode().as_str_name().to_lowercase().replace('_', "-");
        assert_eq!((sent.as_str(), attach.read_only), (mode, mode.ends_with("reader-only")));
        for (key, _) in claims.into_iter().rev() {
            s.world.bus.delete_and_wait(key).await;
        }
        assert_eq!([s.plugin.count("stage"), s.plugin.count("detach")], [admitted.div_ceil(2); 2]);
        s.plugin.take_calls();
        s.assert_clean();
    }
}

#[tokio::test]
async fn a_block_device_with_a_slash_in_its_id_gets_the_attachments_context() {
    let Some(s) = Storage::start().await else { return };
    let spec = json!({"external_id": "pool/../disk 1", "access_mode": "single-node-writer", "attachment_mode": "block-device"});
    s.world.bus.apply_until(VOLUME, &spec, "ready").await;
    fs::write(s.publish(ON_A, "v").await, "blocks").unwrap();
    s.more_sweeps("a").await;
    let contexts: Vec<_> =
        s.plugin.state().calls.iter().map(|call| call.publish_context.get("device").cloned()).collect();
    assert_eq!(json!(contexts), json!([null, "/dev/pool/../disk 1", "/dev/pool/../disk 1"]));
    s.world.bus.delete_and_wait(ON_A).await;
    assert_eq!(fs::read(s.world.path("data/pool_.._disk 1/device")).unwrap(), b"blocks");
    s.assert_clean();
}

#[tokio::test]
async fn one_process_serves_several_plugins_and_one_that_is_down_delays_no_other() {
    let world = World::new().await;
    let fake = FakeCsi::new(&world.path("data"), Abilities { mounts: false, ..Abilities::default() });
    let _up = fake.serve(&world.path("up.sock"), "n1");
    let plugins =
        ["up", "down"].map(|id| format!("{id}=unix://{}", world.path(&format!("{id}.sock")).display())).join(",");
    let start = |role| world.service(role, &["csi", role]).with("PILLION_PLUGIN", &plugins).up();
    let _services = futures::join!(start("node"), start("controller"));
    for (id, word) in [("down", "PluginUnreachable"), ("up", "ready")] {
        world
            .bus
            .apply(&format!("volume.{id}.v"), &json!({"external_id": "same", "access_mode": "single-node-writer"}))
            .await;
        world.bus.apply_until(&format!("claim.n1.{id}.app"), &json!({"volume": "v"}), word).await;
    }
    let other = FakeCsi::new(&world.path("more"), Abilities { mounts: false, ..Abilities::default() });
    let _down = other.serve(&world.path("down.sock"), "n1");
    world.bus.status_where("claim.n1.down.app", |status| status["state"] == "ready").await;
    assert_eq!([fake.take_calls(), other.take_calls()], ["attach@n1 stage@n1 publish@n1"; 2]);
}

/// A volume that the plugin makes, or if it makes none, one that it is taken to have.
async fn new_volume(socket: &Path) -> (String, std::collections::BTreeMap<String, String>) {
    let channel =
        tonic::transport::Endpoint::from_shared(format!("unix://{}", socket.display())).unwrap().connect_lazy();
    let access_mode = Some(Access { mode: Mode::SingleNodeWriter.into() });
    let volume_capabilities =
        vec![VolumeCapability { access_type: Some(AccessType::Mount(Mount::default())), access_mode }];
    let request = NewVolume {
        name: "pillion-test".into(),
        capacity_range: Some(Capacity { required_bytes: 1 << 24 }),
        volume_capabilities,
    };
    match ControllerClient::new(channel).create_volume(request).await {
        Err(status) if status.code() == tonic::Code::Unimplemented => ("pillion-test".into(), Default::default()),
        made => made.unwrap().into_inner().volume.map(|volume| (volume.volume_id, volume.volume_context)).unwrap(),
    }
}

/// `PILLION_TEST_CSI_PLUGIN` is its command line, in which `{endpoint}` and `{dir}` are filled in.
#[tokio::test]
async fn a_plugins_own_binary_keeps_data_from_one_claim_to_the_next() {
    let world = World::new().await;
    let (socket, directory) = (world.path("csi.sock"), world.path("plugin"));
    let endpoint = format!("unix://{}", socket.display());
    fs::create_dir(&directory).unwrap();
    let (mut command, line) = match std::env::var("PILLION_TEST_CSI_PLUGIN") {
        Ok(line) => (pillion_local::command("env"), line),
        Err(_) => (pillion(), "serve csi-dir --data-dir {dir}".into()),
    };
    let fill = |word: &str| word.replace("{endpoint}", &endpoint).replace("{dir}", directory.to_str().unwrap());
    command.args(line.split_whitespace().map(fill)).env("CSI_ENDPOINT", &endpoint);
    let mut plugin = Process::start("plugin", command, world.directory()).unwrap();
    plugin.wait_until(async || tokio::net::UnixStream::connect(&socket).await.is_ok()).await.unwrap();

    let start = |role| world.service(role, &["csi", role]).with("PILLION_PLUGIN", format!("real={endpoint}")).up();
    let _services = futures::join!(start("node"), start("controller"));
    let (id, context) = new_volume(&socket).await;
    world
        .bus
        .apply("volume.real.v", &json!({"external_id": id, "context": context, "access_mode": "single-node-writer"}))
        .await;
    for (key, expected) in [("claim.n1.real.first", None), ("claim.n1.real.second", Some("rows".into()))] {
        let file = path_in(&world.bus.apply_until(key, &json!({"volume": "v"}), "ready").await).join("table");
        assert_eq!(fs::read_to_string(&file).ok(), expected);
        fs::write(&file, "rows").unwrap();
        world.bus.delete_and_wait(key).await;
        assert!(!file.exists() && pillion_sys::mounts::under(&world.path("state")).unwrap().is_empty());
    }
}
