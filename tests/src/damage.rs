//! Spoiling what the services have stored.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::World;

#[derive(Clone, Copy, Debug)]
pub enum Damage {
    Emptied,
    CutShort,
    BitFlipped,
}

impl Damage {
    pub const ALL: [Self; 3] = [Self::BitFlipped, Self::Emptied, Self::CutShort];

    /// A flip is in the last byte of the first `text`, so that the file is still well formed.
    pub fn strike(self, path: &Path, text: impl AsRef<[u8]>) {
        let (bytes, text) = (std::fs::read(path).unwrap(), text.as_ref());
        let at = |bytes: &[u8]| bytes.windows(text.len()).position(|window| window == text).unwrap() + text.len() - 1;
        std::fs::write(path, self.done_to(bytes, at)).unwrap();
    }

    fn done_to(self, mut bytes: Vec<u8>, flipped: impl Fn(&[u8]) -> usize) -> Vec<u8> {
        match self {
            Self::Emptied => bytes.clear(),
            Self::CutShort => bytes.truncate(bytes.len() / 2),
            Self::BitFlipped => {
                let at = flipped(&bytes);
                bytes[at] ^= 1;
            }
        }
        bytes
    }
}

#[derive(Clone, Debug)]
pub enum Record {
    File(PathBuf),
    InBucket(String),
}

impl Record {
    /// In the state bucket, and in every state directory.
    pub async fn all(world: &World) -> Vec<Self> {
        let filter = json!({"subjects_filter": ">"}).to_string();
        let info = world.bus.request("$JS.API.STREAM.INFO.KV_pillion_state", filter.as_bytes()).await.unwrap();
        let mut all = Vec::new();
        for subject in info["state"]["subjects"].as_object().into_iter().flat_map(|subjects| subjects.keys()) {
            let record = Self::InBucket(subject.trim_start_matches("$KV.pillion_state.").into());
            // A removed key leaves an empty marker.
            all.extend((!record.read(world).await.is_empty()).then_some(record));
        }
        let inside = |path: PathBuf| std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
        let services = inside(world.directory().into()).flat_map(inside);
        all.extend(services.flat_map(|service| inside(service.join("records"))).map(Self::File));
        all
    }

    /// This is the key as the service knows it, without the prefix that an `entry` has in the bucket.
    pub fn key(&self) -> &str {
        match self {
            Self::File(path) => path.file_name().unwrap().to_str().unwrap(),
            Self::InBucket(key) => key.strip_prefix("record.").unwrap_or(key),
        }
    }

    pub async fn read(&self, world: &World) -> Vec<u8> {
        match self {
            Self::File(path) => std::fs::read(path).unwrap(),
            Self::InBucket(key) => {
                let subject = format!("$JS.API.DIRECT.GET.KV_pillion_state.$KV.pillion_state.{key}");
                world.bus.0.request(subject, "".into()).await.unwrap().payload.into()
            }
        }
    }

    pub async fn spoil(&self, world: &World, damage: Damage) {
        let bytes = damage.done_to(self.read(world).await, |bytes| bytes.len() / 2);
        match self {
            Self::File(path) => std::fs::write(path, bytes).unwrap(),
            Self::InBucket(key) => {
                assert!(world.bus.request(&format!("$KV.pillion_state.{key}"), &bytes).await.unwrap()["seq"].is_u64())
            }
        }
    }
}
