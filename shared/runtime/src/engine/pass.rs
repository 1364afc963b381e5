//! One pass over one resource: accept, act, report, and only then forget.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use pillion_schemas::{Kind, State};
use tokio::time::Instant;
use tracing::Instrument;

use super::Engine;
use super::accept::Accepted;
use super::act::{Acted, to_object};
use super::publish::Published;
use super::record::{MessageId, Record};
use super::status::{Outcome, StatusInput};
use crate::queue::{Requeue, WorkItem};
use crate::reconciler::SpecOf;
use crate::store::StoreError;
use crate::{Reconciler, Waker};

/// A pass that takes longer than this says `reconciling`, and trades its permit for a slow one.
const SLOW: Duration = Duration::from_millis(500);
/// A record that could not be written is tried again after a backoff.
const RETRY: Requeue = Requeue::Backoff(State::Reconciling);

impl<R: Reconciler> Engine<R> {
    pub(super) async fn pass(self: Arc<Self>, item: WorkItem) -> Requeue {
        let began = Instant::now();
        let span = tracing::info_span!("pass", resource = &*item.id);
        let requeue = self.reconcile(item).instrument(span).await;
        self.runtime.metrics.pass(R::Kind::NAME, began.elapsed());
        requeue
    }

    async fn reconcile(&self, WorkItem { id, failing_for, permit }: WorkItem) -> Requeue {
        let resources = &self.resources;
        let waker = &Waker { id, queue: resources.queue.clone() };
        let id = &waker.id;
        if *id == resources.horizon_key {
            return if resources.pull_horizon_back().await.is_ok() { Requeue::Never } else { RETRY };
        }
        if resources.is_on_hold(id) {
            return self.report_without_record(id).await;
        }
        let accepted = match self.accept(waker).await {
            Ok(Some(accepted)) => accepted,
            Ok(None) => return self.report_without_record(id).await,
            Err(error) => {
                let is_full = matches!(error, StoreError::Disk(_) | StoreError::Bus(pillion_bus::Error::Refused(_)));
                let requeue = self.report_unaccepted(id, &Outcome::Failed(error.into(), failing_for, None)).await;
                if is_full {
                    drop(permit);
                    // The repair is boxed, since a pass hardly ever gets here and should not carry its state twice.
                    Box::pin(self.repair_what_is_in_force(waker)).await;
                }
                return requeue;
            }
        };

        let Acted { result, cleaned } = {
            let mut acting = pin!(self.act(&accepted, waker));
            match tokio::time::timeout(SLOW, &mut acting).await {
                Ok(acted) => acted,
                Err(_) => {
                    let _permit = self.slow_permits.clone().try_acquire_owned().unwrap_or(permit);
                    let (acted, ()) = futures::join!(acting, self.report_working(id, &accepted.record));
                    acted
                }
            }
        };
        self.reconciler.on_outcome(&accepted.goal.key, result.as_ref().err());
        let outcome = result.unwrap_or_else(|fault| {
            let so_far = self.reconciler.result_so_far(&accepted.goal).and_then(|result| to_object(result).ok());
            Outcome::Failed(fault, failing_for, so_far)
        });
        if matches!(outcome, Outcome::Gone(_)) {
            return self.finish_deletion(waker, accepted, &outcome).await;
        }

        let mut record = accepted.record;
        let Published { requeue, .. } = self.publish(id, record.status_input(id, &outcome)).await;
        if cleaned.is_empty() {
            return requeue;
        }
        record.held.retain(|identity| !cleaned.contains(identity));
        if resources.store(id, &cleaned, Some(&record)).await.is_ok() { requeue } else { RETRY }
    }

    /// Reports on a name that has no record to act on: it was rejected, is on hold after a rewind, or is finished.
    async fn report_without_record(&self, id: &Arc<str>) -> Requeue {
        let rejected = self.resources.inbox.peek(id).rejected;
        if rejected.is_none() && self.resources.rewind(id).is_none() {
            return self.resources.keep_status(id).await;
        }
        self.publish(id, StatusInput { id, accepted: None, rejected: rejected.as_ref(), new_life: false }).await.requeue
    }

    /// Reports that the record cannot be read or written, as the answer to the latest message.
    async fn report_unaccepted(&self, id: &Arc<str>, outcome: &Outcome) -> Requeue {
        let (answered, labels) = match self.resources.status(id) {
            Some(status) => (MessageId::of(&status), status.labels),
            None => Default::default(),
        };
        let pending = self.resources.inbox.peek(id);
        let message = pending.latest().unwrap_or(answered);
        // A first status must have its labels too, since they tell whose resource it is.
        let labels = pending.valid.map(|(_, desired)| desired.labels).filter(|own| !own.is_empty()).unwrap_or(labels);
        let accepted = Some((message, &labels, outcome));
        self.publish(id, StatusInput { id, accepted, rejected: None, new_life: false }).await.requeue
    }

    async fn finish_deletion(
        &self,
        waker: &Waker,
        Accepted { record, goal, .. }: Accepted<SpecOf<R>>,
        gone: &Outcome,
    ) -> Requeue {
        let (resources, id) = (&self.resources, &waker.id);
        if let Some(successor) = record.clone().successor() {
            self.publish(id, record.status_input(id, &Outcome::Working)).await;
            return self.start_over(waker, &record.held, &successor).await;
        }
        // The record goes last, so that a crash cannot leave a deletion unreported.
        let Published { requeue, is_stored } = self.publish(id, record.status_input(id, gone)).await;
        if !is_stored {
            return requeue;
        }
        if let Some(mut implicit) = self.implicit_record(&goal.key, record.in_force()) {
            implicit.rejected = record.rejected;
            return self.start_over(waker, &record.held, &implicit).await;
        }
        if resources.remove(id, &record).await.is_err() {
            return RETRY;
        }
        if let Some(rejection) = record.rejected {
            resources.inbox.keep(id, rejection);
            return requeue;
        }
        if resources.hold_if_rewound(id) { requeue } else { Requeue::Never }
    }

    /// Puts a new life in place of a finished tombstone, and asks for its first pass.
    async fn start_over(&self, waker: &Waker, held: &BTreeSet<String>, record: &Record<SpecOf<R>>) -> Requeue {
        if self.resources.store(&waker.id, held, Some(record)).await.is_err() {
            return RETRY;
        }
        waker.wake();
        Requeue::Resync(State::Reconciling)
    }
}
