//! Plugins of every shape, and every access mode. The plugin is a fake.

use std::fs;

use pillion_tests::fake_csi::{Abilities, FakeCsi};
use pillion_tests::{Storage, World, path_in};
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
