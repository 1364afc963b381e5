//! Finds another resource that names the same volume, and so keeps it from being destroyed.
//!
//! The runtime knows only which resource holds an id. One that waits for the id counts too, and so does one whose
//! message has not had its pass.

use std::collections::{BTreeSet, HashMap};

use parking_lot::Mutex;
use pillion_runtime::Want;
use pillion_schemas::kinds::volume::VolumeSpec;
use pillion_schemas::{Fault, Key, Reason};

use super::Controller;

/// Each id has the resources that may name it. The index is made for the first destroy, so most controllers have none.
#[derive(Default)]
pub(super) struct Namesakes(Mutex<Option<HashMap<String, BTreeSet<Key>>>>);

impl Namesakes {
    /// Call this whenever the records have been loaded.
    pub(super) fn reset(&self) {
        *self.0.lock() = None;
    }
}

impl Controller {
    pub(super) fn id_in(&self, key: &Key, spec: &VolumeSpec) -> Option<String> {
        let made = || Some(self.store.get(key.name.as_str()).ok()??.made()?.id.clone());
        spec.external_id.clone().or_else(made)
    }

    fn ids_named_by(&self, key: &Key) -> Vec<String> {
        let waiting = match self.volumes.intent(key) {
            Some(Want::Present(spec)) => Some(spec),
            // A resource that is left alone after a rewind has no intent, and may be wanted all the same.
            None if self.volumes.check_current(key).is_err() => None,
            _ => return Vec::new(),
        };
        // The waiting spec may be rejected, and then the accepted one stays.
        let accepted = self.volumes.newest(key).ok().flatten().map(|(_, spec)| spec);
        waiting.iter().chain(&accepted).filter_map(|spec| self.id_in(key, spec)).collect()
    }

    fn add_names(&self, index: &mut HashMap<String, BTreeSet<Key>>, key: &Key) {
        for id in self.ids_named_by(key) {
            index.entry(id).or_default().insert(key.clone());
        }
    }

    /// Call this when the resource may have come to name another volume.
    pub(super) fn note_names(&self, key: &Key) {
        if let Some(index) = self.namesakes.0.lock().as_mut() {
            self.add_names(index, key);
        }
    }

    /// Returns a resource other than `key` that holds the id or wants it.
    pub(super) fn namesake(&self, key: &Key, id: &str) -> Result<Option<Key>, Fault> {
        if !self.volumes.is_caught_up() {
            return Err(Fault::passing(Reason::StateUnavailable, "the controller is still reading the volumes"));
        }
        if let Some(owner) = self.volumes.owner_of(id).filter(|owner| owner != key) {
            return Ok(Some(owner));
        }
        let mut index = self.namesakes.0.lock();
        let index = index.get_or_insert_with(|| {
            let mut index = HashMap::new();
            // A message moves from waiting to on record, so in this order none is missed.
            for key in self.volumes.waiting_keys().iter().chain(&self.volumes.keys()) {
                self.add_names(&mut index, key);
            }
            index
        });
        let mut others = index.remove(id).unwrap_or_default();
        others.retain(|other| self.ids_named_by(other).iter().any(|named| named == id));
        let found = others.iter().find(|other| *other != key).cloned();
        index.extend((!others.is_empty()).then(|| (id.into(), others)));
        Ok(found)
    }
}
