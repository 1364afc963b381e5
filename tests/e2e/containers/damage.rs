//! Faults that damage a service's records.

use std::path::PathBuf;

use fastrand::Rng;
use pillion_tests::{eventually, until};
use serde_json::json;

use super::faults::{LEADER, Striker};
use super::publisher::last_message;

const BUCKET: &str = "KV_pillion_state";

/// Each cluster service, its replicas, and how the keys of its records begin.
pub(super) const IN_THE_BUCKET: [(&str, [&str; 2], &[&str]); 3] = [
    ("resolver", ["resolver-1", "resolver-2"], &["image."]),
    ("ingress", ["ingress-1", "ingress-2"], &["ingress.", "entry."]),
    ("csi-controller", ["csi-controller-1", "csi-controller-2"], &["volume.", "claim.", "holds.", "memory."]),
];

/// Empties it, cuts it short, or flips one bit.
fn spoil(mut bytes: Vec<u8>, rng: &mut Rng) -> Vec<u8> {
    let at = rng.usize(..bytes.len());
    match rng.u8(..3) {
        0 => bytes.clear(),
        1 => bytes.truncate(at),
        _ => bytes[at] ^= 1 << rng.u8(..8),
    }
    bytes
}

fn half_of<T>(mut all: Vec<T>, rng: &mut Rng) -> Vec<T> {
    rng.shuffle(&mut all);
    all.truncate(all.len().div_ceil(2));
    all
}

impl Striker<'_> {
    /// Spoils half of a service's records, and has it start on them.
    pub(super) async fn damage(&self, service: &'static str, mut rng: Rng) {
        let _no_rewind = self.only_copy.read().await;
        match IN_THE_BUCKET.iter().find(|(name, ..)| *name == service) {
            Some((_, replicas, prefixes)) => {
                let _alone = self.alone(&[LEADER, replicas[0], replicas[1]]).await;
                // Just after a loss of data there are none.
                until("records to damage", async || !self.rows(prefixes).await.is_empty()).await;
                self.between(["stop", "start"], replicas, self.damage_rows(prefixes, &mut rng)).await;
            }
            None => {
                let _alone = self.alone(&[service]).await;
                self.between(["kill", "start"], &[service], async { self.damage_files(service, &mut rng) }).await;
            }
        }
    }

    fn damage_files(&self, service: &str, rng: &mut Rng) {
        let state =
            if service == "workload" { self.rig.stack.directory.join("groups") } else { self.rig.disk(service) };
        let files = std::fs::read_dir(state.join(service).join("records")).unwrap().map(|entry| entry.unwrap().path());
        let files: Vec<PathBuf> = files.filter(|path| path.metadata().unwrap().len() > 0).collect();
        for path in half_of(files, rng) {
            println!("  damaging {service}'s {}", path.file_name().unwrap().display());
            std::fs::write(&path, spoil(std::fs::read(&path).unwrap(), rng)).unwrap();
        }
    }

    async fn rows(&self, prefixes: &[&str]) -> Vec<(String, Vec<u8>)> {
        let bus = &self.rig.bus;
        eventually("the records", async || {
            let question = json!({"subjects_filter": ">"}).to_string();
            let info = bus.request(&format!("$JS.API.STREAM.INFO.{BUCKET}"), question.as_bytes()).await?;
            let mut rows = Vec::new();
            let subjects = info["state"].as_object().ok_or(info.to_string())?.get("subjects");
            for subject in subjects.and_then(|all| all.as_object()).into_iter().flat_map(|all| all.keys()) {
                if prefixes.iter().any(|prefix| subject.starts_with(&format!("$KV.pillion_state.{prefix}"))) {
                    let body = last_message(bus, BUCKET, subject).await?.map(|(_, body)| body);
                    rows.extend(body.filter(|body| !body.is_empty()).map(|body| (subject.clone(), body)));
                }
            }
            Ok::<_, String>(rows)
        })
        .await
    }

    async fn damage_rows(&self, prefixes: &[&str], rng: &mut Rng) {
        for (subject, body) in half_of(self.rows(prefixes).await, rng) {
            println!("  damaging {subject}");
            let body = spoil(body, rng);
            eventually("the damage", async || {
                let ack = self.rig.bus.request(&subject, &body).await?;
                if ack["error"].is_null() { Ok(()) } else { Err(ack.to_string()) }
            })
            .await;
        }
    }
}
