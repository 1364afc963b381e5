//! Writing a resource's status.

use std::sync::Arc;

use pillion_schemas::{Kind, State, Status};

use super::intake::Rewind;
use super::record::{MessageId, Record};
use super::status::{Outcome, StatusInput};
use super::{Engine, Resources};
use crate::Reconciler;
use crate::queue::Requeue;
use crate::reconciler::SpecOf;
use crate::store::StoreError;

pub(super) struct Published {
    pub(super) requeue: Requeue,
    pub(super) is_stored: bool,
}

impl<Spec> Record<Spec> {
    pub(super) fn status_input<'a>(&'a self, id: &'a str, outcome: &'a Outcome) -> StatusInput<'a> {
        let (message, labels) = self.accepted();
        StatusInput {
            id,
            accepted: Some((message, labels, outcome)),
            rejected: self.rejected.as_ref(),
            new_life: self.next.is_some(),
        }
    }
}

impl<K: Kind> Resources<K> {
    pub(super) fn status(&self, id: &str) -> Option<Status> {
        serde_json::from_slice(&self.statuses.get(id)?).ok()
    }

    /// Says whether the status reports this tombstone as finished.
    pub(super) fn is_reported_deleted(&self, id: &str, tombstone: MessageId) -> bool {
        self.status(id)
            .is_some_and(|status| status.state == State::Deleted && status.stamp().is_same(tombstone.stamp()))
    }

    /// Looks after a name of which only the status is left. It writes that back if NATS has lost it, and takes out a
    /// generation that the stream has yet to give.
    pub(super) async fn keep_status(&self, id: &Arc<str>) -> Requeue {
        let Some(mut status) = self.status(id) else { return Requeue::Never };
        if status.generation > self.watch.lock().issued() {
            MessageId::default().write_to(&mut status);
        }
        match self.write_status(id, &status).await {
            Ok(()) | Err(StoreError::Unloaded) => Requeue::Never,
            Err(_) => Requeue::Backoff(status.state),
        }
    }

    async fn write_status(&self, id: &Arc<str>, status: &Status) -> Result<(), StoreError> {
        if !self.watch.lock().is_caught_up {
            return Err(StoreError::Unloaded);
        }
        let json = serde_json::to_vec(status).map_err(|error| StoreError::Format(error.to_string()))?;
        self.statuses.put(id, Some(&json)).await
    }

    /// Finds the rewind that a status must show, unless the status is about the message which ends it.
    fn rewind_over(&self, id: &str, input: &StatusInput<'_>) -> Option<Rewind> {
        let rewind = self.rewind(id)?;
        let message = input.accepted.map(|(message, ..)| message);
        let ends_it = self.inbox.ends_rewind(id).is_some() && self.inbox.latest(id) == message;
        if ends_it { None } else { Some(rewind) }
    }
}

impl<R: Reconciler> Engine<R> {
    /// Says that a new message is being worked on. A slow resync of an old one is no news, but a rewind is.
    pub(super) async fn report_working(&self, id: &Arc<str>, record: &Record<SpecOf<R>>) {
        let rewind = self.resources.rewind(id);
        let answered = rewind.map_or(record.latest(), |rewind| rewind.shown);
        let is_told =
            |status: Status| status.stamp().is_same(answered.stamp()) && (rewind.is_none() || status.is_rewound());
        if !self.resources.status(id).is_some_and(is_told) {
            self.publish(id, record.status_input(id, &Outcome::Working)).await;
        }
    }

    pub(super) async fn publish(&self, id: &Arc<str>, input: StatusInput<'_>) -> Published {
        let resources = &self.resources;
        let has_failed = matches!(input.accepted, Some((_, _, Outcome::Failed(..))));
        let mut conflicts = 0;
        loop {
            let previous = resources.status(id);
            let mut status =
                input.status(previous.as_ref(), resources.rewind_over(id, &input), self.runtime.clock.now().into());
            if R::Kind::OUTLIVES_DELETION
                && status.result.is_empty()
                && let Some(previous) = &previous
            {
                status.result.clone_from(&previous.result);
            }
            self.keep_what_ends(id, &input, previous.as_ref(), &status).await;
            let written = resources.write_status(id, &status).await;
            let retry = match &written {
                Err(StoreError::Changed) if conflicts < 2 => {
                    conflicts += 1;
                    continue;
                }
                // Every resource gets a pass when NATS is back, so there is no need to keep trying.
                Ok(()) | Err(StoreError::Unloaded | StoreError::Bus(pillion_bus::Error::Disconnected)) => has_failed,
                Err(error) => {
                    tracing::warn!(%error, "cannot write the status");
                    true
                }
            };
            log_change(previous.as_ref(), &status);
            let requeue = if retry { Requeue::Backoff(status.state) } else { Requeue::Resync(status.state) };
            return Published { requeue, is_stored: written.is_ok() };
        }
    }
}

fn log_change(previous: Option<&Status>, status: &Status) {
    let (state, generation) = (status.state, status.generation);
    if previous.is_some_and(|previous| previous.state == state && previous.message == status.message) {
        return;
    }
    match (&status.reason, &status.message) {
        (Some(reason), Some(cause)) => tracing::warn!(generation, %reason, "{state}: {cause}"),
        _ => tracing::info!(generation, "{state}"),
    }
}
