//! From the outcome of a pass to a status. No I/O.

use std::time::Duration;

use pillion_schemas::text::{LINE_LIMIT, one_line};
use pillion_schemas::{Code, Enforced, Fault, Key, Labels, Reason, Severity, State, Status, Timestamp, Warning};
use serde_json::{Map, Value};

use super::intake::Rewind;
use super::record::{MessageId, Rejection};

/// Something awaited may be missing for this long before someone has to look.
const AWAITED_STALLS_AFTER: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) enum Outcome {
    Working,
    Ready(Map<String, Value>, Vec<Warning>),
    /// It may have a last result, with warnings.
    Gone(Option<(Map<String, Value>, Vec<Warning>)>),
    /// It has been failing for this long, and may have a result so far.
    Failed(Fault, Duration, Option<Map<String, Value>>),
}

/// All that a status is made from, beside the one before it.
pub(super) struct StatusInput<'a> {
    pub(super) id: &'a str,
    /// This is the last accepted message, with its labels and how it is doing.
    pub(super) accepted: Option<(MessageId, &'a Labels, &'a Outcome)>,
    pub(super) rejected: Option<&'a Rejection>,
    /// The message follows a tombstone, so the earlier result is another resource's.
    pub(super) new_life: bool,
}

impl StatusInput<'_> {
    pub(super) fn status(&self, previous: Option<&Status>, rewind: Option<Rewind>, now: Timestamp) -> Status {
        let (kind, scope, name) = Key::split(self.id).unwrap_or_default();
        // After `deleted`, the name is a new resource, unless this is only the deletion again.
        let deleted = |status: &Status| {
            status.enforced.as_ref().map_or(status.state, |enforced| enforced.state) == State::Deleted
        };
        let follows_deleted =
            previous.is_some_and(deleted) && !matches!(self.accepted, None | Some((_, _, Outcome::Gone(_))));
        let earlier = previous.filter(|_| !follows_deleted);
        let labels = self.accepted.map(|(_, labels, _)| labels).or(earlier.map(|status| &status.labels));
        let result = match self.accepted {
            Some((
                _,
                _,
                Outcome::Ready(result, _) | Outcome::Gone(Some((result, _))) | Outcome::Failed(_, _, Some(result)),
            )) => Some(result),
            _ => earlier.filter(|_| !self.new_life).map(|status| &status.result),
        };
        let mut status = Status {
            format: Status::FORMAT,
            kind: kind.into(),
            scope: scope.into(),
            name: name.into(),
            generation: 0,
            digest: None,
            stored_at: None,
            state: State::Reconciling,
            reason: None,
            since: now,
            message: None,
            hint: None,
            policy: None,
            docs: None,
            enforced: None,
            labels: labels.cloned().unwrap_or_default(),
            warnings: Vec::new(),
            result: result.cloned().unwrap_or_default(),
        };

        if let Some((message @ MessageId { generation, .. }, _, outcome)) = self.accepted {
            message.write_to(&mut status);
            match outcome {
                Outcome::Working => {}
                Outcome::Gone(last) => {
                    status.state = State::Deleted;
                    status.warnings.extend(last.iter().flat_map(|(_, warnings)| warnings.clone()));
                }
                Outcome::Ready(_, warnings) => (status.state, status.warnings) = (State::Ready, warnings.clone()),
                Outcome::Failed(fault, failing_for, _) => {
                    let state = state_of(
                        fault,
                        *failing_for,
                        earlier.map(Status::in_force).filter(|e| e.generation == generation),
                    );
                    explain(&mut status, state, fault.reason, fault.message(), fault.hint());
                    status.policy = fault.policy().map(Into::into);
                }
            }
        }
        if let Some(rewind) = rewind {
            // The lost generation is not shown as this status's own, since the stream may give it to another message.
            status.enforced = self.accepted.filter(|_| !rewind.is_on_hold).map(|_| status.in_force());
            rewind.shown.write_to(&mut status);
            let fault = rewind.fault();
            explain(&mut status, State::Stalled, fault.reason, fault.message(), fault.hint());
        } else if let Some(rejection) = self.rejected {
            status.enforced = match self.accepted {
                Some(_) => Some(status.in_force()),
                // A finished tombstone has no record any more; only its status tells of it.
                None => previous.filter(|status| deleted(status)).map(Status::in_force),
            };
            rejection.id().write_to(&mut status);
            let reason = Reason::InvalidMessage;
            explain(&mut status, State::Rejected, reason, &one_line(&rejection.message, LINE_LIMIT), reason.fix());
        }
        if let Some(earlier) =
            earlier.filter(|earlier| (earlier.state == State::Ready) == (status.state == State::Ready))
        {
            status.since = earlier.since;
        }
        status
    }
}

fn state_of(fault: &Fault, failing_for: Duration, before: Option<Enforced>) -> State {
    // A restart forgets how long it has waited, but must not take back a `stalled`.
    let was_stalled =
        before.is_some_and(|before| before.state == State::Stalled && before.reason == Some(Code::Known(fault.reason)));
    match fault.severity {
        Severity::Stalled => State::Stalled,
        Severity::Awaited if was_stalled || failing_for >= AWAITED_STALLS_AFTER => State::Stalled,
        Severity::Awaited | Severity::Passing => State::Reconciling,
    }
}

fn explain(status: &mut Status, state: State, reason: Reason, message: &str, hint: &str) {
    (status.state, status.policy) = (state, None);
    status.reason = Some(reason.into());
    status.message = Some(message.into());
    status.hint = Some(hint.into());
    status.docs = Some(format!("pillion explain {reason}"));
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    fn at(second: u64) -> Timestamp {
        (UNIX_EPOCH + Duration::from_secs(second)).into()
    }

    fn ready() -> Outcome {
        Outcome::Ready(Map::from_iter([("path".into(), "/a".into())]), Vec::new())
    }

    fn failed(fault: fn(Reason, &'static str) -> Fault, reason: Reason, seconds: u64) -> Outcome {
        Outcome::Failed(fault(reason, "why"), Duration::from_secs(seconds), None)
    }

    fn next(previous: Option<&Status>, outcome: Option<Outcome>, rejected: Option<u64>, second: u64) -> Status {
        let id = |generation| MessageId { generation, origin: None };
        let (labels, rejected) =
            (Labels::new(), rejected.map(|generation| Rejection::new(id(generation), "bad".into())));
        let accepted = outcome.as_ref().map(|outcome| (id(5), &labels, outcome));
        StatusInput { id: "proxy.n.a.b", accepted, rejected: rejected.as_ref(), new_life: false }.status(
            previous,
            None,
            at(second),
        )
    }

    #[test]
    fn a_converged_pass_gives_the_same_status() {
        let first = next(None, Some(ready()), None, 1);
        assert_eq!(next(Some(&first), Some(ready()), None, 2), first);
    }

    #[test]
    fn a_fault_that_changes_its_reason_still_ages_and_keeps_the_result() {
        let good = next(None, Some(ready()), None, 1);
        let away = next(Some(&good), Some(failed(Fault::passing, Reason::ConsulUnreachable, 0)), None, 2);
        let denied = next(Some(&away), Some(failed(Fault::stalled, Reason::TokenDenied, 0)), None, 3);
        assert_eq!((away.state, denied.state, denied.since), (State::Reconciling, State::Stalled, at(2)));
        assert_eq!((&denied.result, denied.docs.as_deref()), (&good.result, Some("pillion explain TokenDenied")));
        assert_eq!(next(Some(&denied), Some(ready()), None, 4).since, at(4));
    }

    #[test]
    fn something_awaited_stalls_after_a_while_and_stays_stalled() {
        let awaited = |seconds| Some(failed(Fault::awaited, Reason::VolumeUnknown, seconds));
        let early = next(None, awaited(1), None, 1);
        let late = next(Some(&early), awaited(6), None, 6);
        assert_eq!((early.state, late.state), (State::Reconciling, State::Stalled));
        assert_eq!(next(Some(&late), awaited(0), None, 9), late);
    }

    #[test]
    fn a_rejection_says_what_stays_in_force() {
        assert_eq!(next(None, None, Some(9), 1).enforced, None);
        let status = next(None, Some(failed(Fault::stalled, Reason::TokenDenied, 0)), Some(9), 1);
        let enforced = status.enforced.unwrap();
        assert_eq!((status.generation, status.state), (9, State::Rejected));
        assert_eq!(
            (enforced.generation, enforced.state, enforced.reason),
            (5, State::Stalled, Some(Reason::TokenDenied.into()))
        );

        let rejected = next(Some(&next(None, Some(Outcome::Gone(None)), None, 1)), None, Some(9), 2);
        assert_eq!(rejected.enforced.as_ref().map(|e| (e.generation, e.state)), Some((5, State::Deleted)));
        assert_eq!(next(Some(&rejected), None, Some(9), 3), rejected);
    }

    #[test]
    fn a_name_that_is_used_again_inherits_nothing() {
        let deleted = next(Some(&next(None, Some(ready()), None, 1)), Some(Outcome::Gone(None)), None, 2);
        let again = next(Some(&deleted), Some(Outcome::Working), None, 3);
        assert_eq!((again.result.len(), again.since), (0, at(3)));
    }
}
