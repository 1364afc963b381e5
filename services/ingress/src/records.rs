//! The runtime's records of both kinds, behind one face.

use std::collections::BTreeSet;
use std::sync::Arc;

use pillion_consul_config::ImpliedTenancy;
use pillion_runtime::{Live, Resources, Want};
use pillion_schemas::kinds::entry::Entry;
use pillion_schemas::kinds::ingress::Ingress;
use pillion_schemas::{Fault, Key, Kind, Stamp};

use crate::declaration::{Declaration, Declaring};

pub(crate) struct Records {
    pub(crate) ingresses: Arc<Resources<Ingress>>,
    pub(crate) entries: Arc<Resources<Entry>>,
}

impl Records {
    pub(crate) fn of(&self, key: &Key) -> &dyn AnyRecords {
        if key.kind.as_str() == Ingress::NAME { &*self.ingresses } else { &*self.entries }
    }

    /// Lists every resource that is on record, or has a message waiting.
    pub(crate) fn keys(&self) -> BTreeSet<Key> {
        let (ingresses, entries) = (&self.ingresses, &self.entries);
        [ingresses.keys(), ingresses.waiting_keys(), entries.keys(), entries.waiting_keys()]
            .into_iter()
            .flatten()
            .collect()
    }

    pub(crate) fn wake_all(&self) {
        self.ingresses.wake_all();
        self.entries.wake_all();
    }
}

/// The methods are those of [`Resources`], with a [`Declaration`] in place of each spec.
pub(crate) trait AnyRecords {
    /// A spec that is no longer valid is not acted on, so it has no intent.
    fn intent(&self, key: &Key, implied: &ImpliedTenancy) -> Option<Want<Declaration>>;
    fn live(&self, key: &Key, implied: &ImpliedTenancy) -> Result<Option<Live<Declaration>>, Fault>;
    fn stamp(&self, key: &Key) -> Option<Stamp>;
    fn stamp_in_force(&self, key: &Key) -> Option<Stamp>;
    fn world_shows(&self, key: &Key, stamp: Stamp) -> Result<(), Fault>;
    fn check_current(&self, key: &Key) -> Result<(), Fault>;
    /// Gives the `ModifyIndex` in the resource's status.
    fn reported_index(&self, key: &Key) -> Option<u64>;
    fn wake(&self, key: &Key);
}

impl<K: Declaring> AnyRecords for Resources<K> {
    fn intent(&self, key: &Key, implied: &ImpliedTenancy) -> Option<Want<Declaration>> {
        match &self.intent(key)? {
            Want::Present(spec) if K::check(key, spec).is_err() => None,
            want => Some(declared::<K>(key, want, implied)),
        }
    }

    fn live(&self, key: &Key, implied: &ImpliedTenancy) -> Result<Option<Live<Declaration>>, Fault> {
        Ok(self.live(key)?.map(|Live { spec, held }| Live { spec: K::declaration(key, &spec, implied), held }))
    }

    fn stamp(&self, key: &Key) -> Option<Stamp> {
        self.stamp(key)
    }

    fn stamp_in_force(&self, key: &Key) -> Option<Stamp> {
        self.stamp_in_force(key)
    }

    fn world_shows(&self, key: &Key, stamp: Stamp) -> Result<(), Fault> {
        self.world_shows(key, stamp)
    }

    fn check_current(&self, key: &Key) -> Result<(), Fault> {
        self.check_current(key)
    }

    fn reported_index(&self, key: &Key) -> Option<u64> {
        self.last_result(key).map(K::modify_index)
    }

    fn wake(&self, key: &Key) {
        self.wake(key);
    }
}

pub(crate) fn declared<K: Declaring>(key: &Key, want: &Want<K::Spec>, implied: &ImpliedTenancy) -> Want<Declaration> {
    match want {
        Want::Present(spec) => Want::Present(K::declaration(key, spec, implied)),
        Want::Gone(last) => Want::Gone(last.as_ref().map(|spec| K::declaration(key, spec, implied))),
    }
}
