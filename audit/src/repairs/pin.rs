//! Pins a verified image on a node, or lifts a pin that no longer serves, as `pillion-nomad --pin` would.

use pillion_nomad::meta::{ImageMeta, MetaWrite};
use pillion_nomad::plan::{PinState, Resolution, image_spec, plan};
use pillion_nomad_api::{Nomad, image_key};
use pillion_schemas::Fault;
use pillion_schemas::kinds::image::{ImageResult, ImageSpec, Role};
use serde_json::json;

use super::{Backup, Plan, Prepared, Refusal, spare};
use crate::words::shell_word;

/// The answers are kept, since an image is pinned by its digest and many nodes ask the same.
pub(super) type Verified = futures::lock::Mutex<Vec<(ImageSpec, Result<ImageResult, Fault>)>>;

pub(super) struct Change<'a> {
    nomad: &'a Nomad,
    node_id: String,
    role: Role,
    write: MetaWrite,
}

pub(super) async fn prepare<'a>(
    of: &Plan<'_>,
    nomad: &'a Nomad,
    node_id: &str,
    role: Role,
) -> Result<Prepared<'a>, Refusal> {
    let Some(node) = nomad.node(node_id).await? else { return spare("Nomad has forgotten the node") };
    let (stored, key) = (nomad.node_meta(node_id).await?, image_key(role));
    let (meta, supported) = (ImageMeta::read(&stored, role)?, of.audit.versions.of(&node).await);
    let answer = verify(of, image_spec(&node, role, &meta, &supported)?).await;
    let resolution = answer.map_or_else(Resolution::Failed, |result| Resolution::Resolved(result, 0));
    let (write, action) = match plan(&meta, &supported, resolution) {
        (Some(write), PinState::Unpinned(image)) => {
            (write, format!("pin {image} as `{key}`, in place of {}", meta.effective))
        }
        (Some(write), _) => {
            (write, format!("lift the pin of `{key}`, so that {} replaces {}", meta.own, meta.effective))
        }
        (None, PinState::Failed(fault)) => {
            return spare(format!("there is no image to pin as `{key}`: {}", fault.message()));
        }
        (None, PinState::Fixed(image)) => {
            return spare(format!("`{key}` names {image} outright, which is yours to change"));
        }
        (None, _) => return spare(format!("`{key}` is the best image that the node's Consul allows")),
    };
    let earlier = write.keys().filter_map(|key| Some((key, stored.effective(key)?)));
    let backup = Backup {
        name: format!("meta-{}", node.name),
        body: json!({"NodeID": node_id, "Meta": std::collections::BTreeMap::from_iter(earlier)}),
        command: format!("nomad operator api -region {} -X POST /v1/client/metadata <", shell_word(nomad.region())),
    };
    let change = super::Change::Pin(Change { nomad, node_id: node_id.into(), role, write });
    Ok(Prepared { action, backups: vec![backup], change })
}

async fn verify(of: &Plan<'_>, spec: ImageSpec) -> Result<ImageResult, Fault> {
    let mut known = of.verified.lock().await;
    if let Some((_, answer)) = known.iter().find(|(asked, _)| *asked == spec) {
        return answer.clone();
    }
    let answer = pillion_resolver::check(of.audit.registries.clone(), std::slice::from_ref(&spec)).await.remove(0);
    known.push((spec, answer.clone()));
    answer
}

impl Change<'_> {
    pub(super) async fn make(&self) -> Result<(), Fault> {
        self.nomad.set_node_meta(&self.node_id, &self.write).await.map(drop)
    }

    pub(super) async fn until_shown(&self) {
        pillion_nomad::until_shown(self.nomad, &self.node_id, self.role, &self.write[image_key(self.role)]).await
    }
}
