//! Writing a resource's status.

use std::sync::Arc;
use std::time::SystemTime;

use pillion_schemas::{Kind, State, Status};

use super::Resources;
use super::feed::Rewind;
use super::record::{MessageId, Record};
use super::report::{Outcome, Report};
use super::schedule::Ending;
use crate::store::StoreError;

pub(super) struct Published {
    pub(super) ending: Ending,
    pub(super) stored: bool,
}

impl<Spec> Record<Spec> {
    pub(super) fn report<'a>(&'a self, id: &'a str, outcome: &'a Outcome) -> Report<'a> {
        let (message, labels) = self.accepted();
        Report {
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

    /// Whether the status reports this tombstone as finished.
    pub(super) fn is_reported_deleted(&self, id: &str, tombstone: MessageId) -> bool {
        self.status(id)
            .is_some_and(|status| status.state == State::Deleted && status.stamp().is_same(tombstone.stamp()))
    }

    /// Says that a new message is being worked on. A slow resync of an old one is no news.
    pub(super) async fn report_working(&self, id: &Arc<str>, record: &Record<K::Spec>) {
        let answered = self.rewind(id).map_or(record.latest(), |rewind| rewind.shown);
        if self.status(id).is_none_or(|status| !status.stamp().is_same(answered.stamp())) {
            self.publish(id, record.report(id, &Outcome::Working)).await;
        }
    }

    /// For a name of which only the status is left: writes that back if NATS has lost it, and takes out a generation
    /// that the stream has yet to give.
    pub(super) async fn keep_status(&self, id: &Arc<str>) -> Ending {
        let Some(mut status) = self.status(id) else { return Ending::Forgotten };
        if status.generation > self.feed.lock().issued() {
            MessageId::default().write_to(&mut status);
        }
        match self.write_status(id, &status).await {
            Ok(()) | Err(StoreError::Unloaded) => Ending::Forgotten,
            Err(_) => Ending::Failed(status.state),
        }
    }

    async fn write_status(&self, id: &Arc<str>, status: &Status) -> Result<(), StoreError> {
        if !self.feed.lock().is_caught_up {
            return Err(StoreError::Unloaded);
        }
        let json = serde_json::to_vec(status).map_err(|error| StoreError::Format(error.to_string()))?;
        self.statuses.put(id, Some(&json)).await
    }

    /// The rewind that stands in front of a report, unless that is about the message which ends it.
    fn rewind_over(&self, id: &str, report: &Report<'_>) -> Option<Rewind> {
        let is_the_cure =
            || self.inbox.cures(id).is_some() && self.inbox.latest(id) == report.accepted.map(|(message, ..)| message);
        self.rewind(id).filter(|_| !is_the_cure())
    }

    pub(super) async fn publish(&self, id: &Arc<str>, report: Report<'_>) -> Published {
        let failed = matches!(report.accepted, Some((_, _, Outcome::Failed(..))));
        let mut conflicts = 0;
        loop {
            let previous = self.status(id);
            let mut status = report.status(previous.as_ref(), self.rewind_over(id, &report), SystemTime::now().into());
            if let Some(previous) = previous.as_ref().filter(|_| K::OUTLIVES_DELETION && status.result.is_empty()) {
                status.result.clone_from(&previous.result);
            }
            let written = self.write_status(id, &status).await;
            let retry = match &written {
                Err(StoreError::Changed) if conflicts < 2 => {
                    conflicts += 1;
                    continue;
                }
                // Every resource gets a pass when NATS is back, so there is no need to keep trying.
                Ok(()) | Err(StoreError::Unloaded | StoreError::Bus(pillion_bus::Error::Disconnected)) => failed,
                Err(error) => {
                    tracing::warn!(%error, "cannot write the status");
                    true
                }
            };
            log_change(previous.as_ref(), &status);
            let ending = if retry { Ending::Failed(status.state) } else { Ending::Settled(status.state) };
            return Published { ending, stored: written.is_ok() };
        }
    }
}

fn log_change(previous: Option<&Status>, status: &Status) {
    let (state, generation) = (status.state, status.generation);
    match (&status.reason, &status.message) {
        _ if previous.is_some_and(|previous| (previous.state, &previous.message) == (state, &status.message)) => {}
        (Some(reason), Some(cause)) => tracing::warn!(generation, %reason, "{state}: {cause}"),
        _ => tracing::info!(generation, "{state}"),
    }
}
