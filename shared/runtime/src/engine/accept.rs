//! Putting a waiting message on record, before anything is done about it.

use std::collections::BTreeSet;
use std::sync::Arc;

use pillion_schemas::{Fault, Key, Kind, Labels};

use super::record::{Lifecycle, MessageId, Record, accept};
use super::{Engine, Resources};
use crate::reconciler::SpecOf;
use crate::store::{StoreError, encode};
use crate::{Goal, Reconciler, Waker, Want};

pub(super) struct Accepted<Spec> {
    pub(super) record: Record<Spec>,
    pub(super) goal: Goal<Spec>,
    /// Another resource holds an identity that this one wants.
    pub(super) conflict: Option<Fault>,
}

impl<R: Reconciler> Engine<R> {
    /// Stores the pending message, and the identities that may need cleaning up. Returns `None` if there is no
    /// resource.
    pub(super) async fn accept(&self, waker: &Waker) -> Result<Option<Accepted<SpecOf<R>>>, StoreError> {
        let (resources, id) = (&self.resources, &waker.id);
        // A name that is not valid has had nothing but rejections.
        let Ok(key) = id.parse::<Key>() else { return Ok(None) };
        resources.drop_if_overtaken(id);
        let pending = resources.inbox.peek(id);
        let ends_rewind = pending.ends_rewind.is_some();
        let implicit = self.implicit_record(&key, MessageId::default());
        let (stored, start) = match resources.record(id) {
            Ok(stored) => (stored.clone(), stored),
            // A message replaces a spec that cannot be read. What the record holds is kept, if that can be.
            Err(error) => match (resources.summary(id), error) {
                (Some(summary), _) if pending.valid.is_some() => (None, Some(summary.without_spec())),
                (None, StoreError::Damaged) if pending.valid.is_some() || implicit.is_some() => (None, None),
                (_, error) => return Err(error),
            },
        };
        let admit = |current: &_, next: &_| self.reconciler.admit(&key, current, next);
        let floor = match (&start, pending.latest()) {
            (None, Some(message)) => resources.horizon().floor_for(message.stamp()),
            _ => resources.watch.lock().floors.get(id).copied().unwrap_or_default(),
        };
        let Some(mut record) = accept(start.or(implicit), pending, floor, admit) else { return Ok(None) };
        let is_deletion_outdated = resources.watch.lock().outdated_deletions.contains(id);
        if is_deletion_outdated || !R::FINISHES_DELETIONS {
            record.take_deletion_back();
        }

        let want = match (record.lifecycle, record.spec.clone()) {
            (Lifecycle::Live, Some(spec)) => Want::Present(spec),
            (Lifecycle::Live, None) => return Err(StoreError::Damaged),
            (_, last) => Want::Gone(last),
        };
        let wanted = match &want {
            Want::Present(spec) => self.reconciler.identities(&key, spec),
            Want::Gone(_) => BTreeSet::new(),
        };
        let taken = resources.owners.take(waker, &mut record.held, &wanted);
        if stored.as_ref() != Some(&record)
            && let Err(error) = self.replace(id, stored.as_ref(), &record).await
        {
            let held_before = stored.map(|stored| stored.held).unwrap_or_default();
            resources.owners.release(id, record.held.difference(&held_before));
            return Err(error);
        }
        if is_deletion_outdated {
            resources.watch.lock().outdated_deletions.remove(id);
        }
        if (1..record.stamp().generation).contains(&floor) {
            resources.watch.lock().floors.remove(id);
        }
        if ends_rewind {
            resources.end_rewind(id);
        }
        resources.inbox.settle(id, record.latest());
        let goal = Goal { key, want, stale: &record.held - &wanted };
        let conflict = taken.err().map(|mut fault| {
            fault.severity = R::CONFLICT;
            fault
        });
        Ok(Some(Accepted { record, goal, conflict }))
    }

    /// The history's copy is sent first. Its answer is waited for beside the record's, so it adds no round trip.
    async fn replace(
        &self,
        id: &Arc<str>,
        old: Option<&Record<SpecOf<R>>>,
        new: &Record<SpecOf<R>>,
    ) -> Result<(), StoreError> {
        let none_to_free = BTreeSet::new();
        futures::join!(self.keep_if_replaced(id, old, new), self.resources.store(id, &none_to_free, Some(new))).1
    }

    pub(super) fn implicit_record(&self, key: &Key, message: MessageId) -> Option<Record<SpecOf<R>>> {
        let (_, spec) = self.reconciler.implicit().filter(|(implicit, _)| implicit == key)?;
        Some(Record::new(message, Labels::new(), Some(spec)))
    }
}

impl<K: Kind> Resources<K> {
    /// Replaces the record, then frees the identities in `held` that it no longer holds.
    pub(super) async fn store(
        &self,
        id: &Arc<str>,
        held: &BTreeSet<String>,
        record: Option<&Record<K::Spec>>,
    ) -> Result<(), StoreError> {
        let bytes = record.map(encode).transpose()?;
        self.records.put(id, bytes.as_deref()).await?;
        match record {
            Some(record) => self.owners.release(id, held.difference(&record.held)),
            None => self.owners.release(id, held),
        }
        Ok(())
    }

    pub(super) async fn remove(&self, id: &Arc<str>, record: &Record<K::Spec>) -> Result<(), StoreError> {
        self.advance_horizon(record).await?;
        self.store(id, &record.held, None).await
    }
}
