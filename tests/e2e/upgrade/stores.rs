//! Saving all that a release has stored into a fixture, and putting it back.

use std::fs;
use std::path::{Path, PathBuf};

use pillion_sys::mounts;
use rustix::mount::{MountFlags, mount_bind, mount_remount};
use serde_json::{Value, json};

use super::archive::{pack, unpack};
use super::installation::{Installation, surroundings};

const TOKEN: &str = "<consul-token>";

pub(super) struct Fixture(pub(super) PathBuf);

impl Fixture {
    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.join(name)).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.join(name), text).unwrap();
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    pub(super) fn surroundings(&self) -> String {
        self.read("made-with.txt").trim().into()
    }

    /// By key, as the release left them.
    pub(super) fn statuses(&self) -> serde_json::Map<String, Value> {
        serde_json::from_value(self.json("statuses.json")).unwrap()
    }

    /// The services must have stopped.
    pub(super) async fn save(&self, installation: &mut Installation) {
        fs::create_dir_all(&self.0).unwrap();
        let write_json = |name, value: Value| self.write(name, &format!("{value:#}\n"));
        self.write("made-with.txt", &format!("{}\n", surroundings()));
        write_json("statuses.json", json!(installation.statuses().await));
        write_json("consul.json", consul(installation).await);
        write_json("nomad.json", installation.nomad.meta().await["Dynamic"].take());

        let (root, token) = (&installation.root, &installation.world.consul.token);
        let table = mounts::table().unwrap();
        let table = Vec::from_iter(table.iter().filter(|mount| mount.point.starts_with(root)).skip(1));
        let describe = |mount: &&mounts::Mount| {
            let is_read_only = rustix::fs::access(&mount.point, rustix::fs::Access::WRITE_OK).is_err();
            let source = root.join(mount.source.1.strip_prefix("/").unwrap());
            json!({"source": source, "point": mount.point, "read_only": is_read_only})
        };
        write_json("mounts.json", table.iter().map(describe).collect());
        // Of a task's bundle the runner reads only the lock. The rest is runc's, and tells of the machine.
        let is_ours = |path: &Path| {
            let parent = path.parent().unwrap();
            let is_runcs = parent.ends_with("runc") || (parent.ends_with("bundle") && !path.ends_with("lock"));
            !is_runcs && table.iter().all(|mount| mount.point != parent)
        };
        self.write("files.txt", &pack(root, is_ours).replace(token, TOKEN));

        let copy = installation.world.copy_nats().await;
        self.write("nats.txt", &pack(&copy, |path| !path.ends_with("obs")));
    }

    pub(super) async fn load(&self, installation: &mut Installation) {
        let world = &mut installation.world;
        let copy = world.path("stored");
        unpack(&self.read("nats.txt"), &copy);
        world.rewind_nats(&copy).await;

        unpack(&self.read("files.txt").replace(TOKEN, &world.consul.token), &installation.root);
        for mount in self.json("mounts.json").as_array().unwrap() {
            let [source, point] = ["source", "point"].map(|field| mount[field].as_str().unwrap());
            mount_bind(source, point).unwrap();
            if mount["read_only"] == true {
                mount_remount(point, MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
            }
        }

        let (stored, mut index) = (self.json("consul.json"), 0);
        for entry in stored["entries"].as_array().unwrap() {
            // Records and statuses name an entry's index, so other writes take up those before it.
            while index + 1 < entry["CreateIndex"].as_u64().unwrap() {
                world.consul.put("kv/filler", &index.into()).await;
                index = world.consul.get("kv/filler").await[0]["ModifyIndex"].as_u64().unwrap();
            }
            index += 1;
            world.consul.put("config", entry).await;
        }
        for request in stored["agent"].as_array().unwrap() {
            world.consul.put(request["put"].as_str().unwrap(), &request["body"]).await;
        }
        installation.nomad.set_meta(self.json("nomad.json")).await;
    }
}

/// The entries as Consul holds them. An agent shows a service in another shape, so for those it is the requests.
async fn consul(installation: &Installation) -> Value {
    let mut entries = Vec::new();
    for kind in ["service-defaults", "ingress-gateway"] {
        entries.extend_from_slice(installation.world.consul.get(&format!("config/{kind}")).await.as_array().unwrap());
    }
    entries.sort_by_key(|entry| entry["CreateIndex"].as_u64());
    let to_the_agent = installation.consul_writes().into_iter().filter_map(|(line, body)| {
        Some(json!({"put": line.strip_prefix("PUT /v1/").filter(|path| path.starts_with("agent/"))?, "body": body}))
    });
    json!({"entries": entries, "agent": Vec::from_iter(to_the_agent)})
}
