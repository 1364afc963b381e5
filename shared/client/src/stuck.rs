//! Which resources need someone's attention, including those that no service can speak for.

use std::borrow::Cow;
use std::time::SystemTime;

use pillion_bus::{Consumer, Error, Grants, Stream};
use pillion_schemas::text::{LINE_LIMIT, one_line};
use pillion_schemas::{Code, Key, Reason, State, Status, Timestamp};

use crate::client::Client;
use crate::fleet::Fleet;
use crate::liveness::{Dependent, Liveness, MissingService, PINGS};
use crate::stored::StoredResource;

/// Why a resource is not as it should be, in the form of a status.
pub struct Stuck {
    pub status: Status,
    /// The resource's service has stopped, and nothing records when that was.
    pub is_undated: bool,
}

/// Grants what it takes to list the whole fleet and its history, and to ask who serves it.
pub fn grant_survey(grants: &mut Grants, inbox: &str) {
    grants.take_replies(inbox);
    grants.watch(Stream::Desired, ">", Consumer::Throwaway);
    grants.watch(Stream::Status, ">", Consumer::Throwaway);
    grants.watch(Stream::History, ">", Consumer::Throwaway);
    grants.discover();
}

impl Client {
    pub async fn stuck(&self, fleet: &Fleet) -> Result<Vec<Stuck>, Error> {
        Ok(fleet.stuck(&self.liveness_of(fleet).await?))
    }

    /// Pings until all the services that `fleet` needs have answered, or a few seconds have passed.
    pub fn liveness_of(&self, fleet: &Fleet) -> impl Future<Output = Result<Liveness, Error>> + use<'_> {
        self.ping(PINGS, Vec::from_iter(fleet.resources().filter_map(dependent)).into_iter())
    }

    /// Returns each resource's [`effective_status`].
    pub async fn effective_statuses<'a>(&self, fleet: &'a Fleet) -> Result<Vec<Cow<'a, Status>>, Error> {
        let liveness = self.liveness_of(fleet).await?;
        let now = SystemTime::now().into();
        Ok(fleet.resources().filter_map(|stored| effective_status(stored, &liveness, now)).collect())
    }
}

impl Fleet {
    pub fn stuck(&self, liveness: &Liveness) -> Vec<Stuck> {
        let now = SystemTime::now().into();
        self.resources().filter_map(|stored| judge(stored, liveness, now)).collect()
    }
}

fn dependent(stored: &StoredResource) -> Option<Dependent> {
    if stored.is_in(State::Deleted) || stored.is_withdrawn() { None } else { Dependent::of(stored) }
}

/// Returns `None` if the resource is deleted, or is ready and its service runs.
fn judge(stored: &StoredResource, liveness: &Liveness, now: Timestamp) -> Option<Stuck> {
    let missing = liveness.missing_for(&dependent(stored)?);
    let unready = stored.status().filter(|status| !matches!(status.state, State::Ready | State::Deleted));
    let is_unanswered = stored.message.is_some() && stored.current().is_none();
    let usual = |reason: Reason, cause: &str| (reason, cause.to_owned(), reason.fix().to_owned());
    let (reason, cause, fix) = match missing {
        Some(MissingService { cause, fix }) if stored.status().is_none() => {
            (Reason::NotServed, cause, format!("{fix}; `pillion delete --withdraw` takes the message back"))
        }
        Some(MissingService { cause, fix }) => {
            (Reason::ServiceStopped, format!("its service has stopped: {cause}"), fix)
        }
        None if is_unanswered && stored.is_rewound() => {
            usual(Reason::Rewound, "NATS has lost the message that its status answers")
        }
        None if is_unanswered => usual(Reason::NotPickedUp, "its service runs, but has not answered the last message"),
        None if unready.is_none() && stored.is_spec_lost() => {
            usual(Reason::SpecLost, "it is kept as it was, but NATS no longer has its spec")
        }
        None => return unready.map(|status| Stuck { status: status.clone(), is_undated: false }),
    };
    let since = match (unready, stored.published_at, &stored.stored_status) {
        (Some(status), ..) => status.since,
        (_, Some(published_at), _) if is_unanswered => published_at.into(),
        // A status is written back when NATS comes back empty, which dates the loss.
        (.., Some(written_back)) if stored.is_spec_lost() => written_back.at.into(),
        _ => now,
    };
    let (kind, scope, name) = Key::split(&stored.key)?;
    let status = Status {
        format: Status::FORMAT,
        kind: kind.into(),
        scope: scope.into(),
        name: name.into(),
        generation: stored.current_status().map_or(stored.generation(), |status| status.generation),
        digest: None,
        stored_at: None,
        state: State::Stalled,
        reason: Some(reason.into()),
        since,
        message: Some(one_line(&cause, LINE_LIMIT)),
        hint: Some(one_line(&(fix[..1].to_uppercase() + &fix[1..]), LINE_LIMIT)),
        policy: None,
        docs: Some(format!("pillion explain {reason}")),
        enforced: None,
        labels: stored.labels(),
        warnings: Vec::new(),
        result: stored.status().map(|status| status.result.clone()).unwrap_or_default(),
    };
    // A stopped service is undated even beside a new message, which must not hide it for as long again.
    Some(Stuck { status, is_undated: reason == Reason::ServiceStopped })
}

/// Returns the stored status, or what is true in its place if no service keeps it up or it is about another message.
pub(crate) fn effective_status<'a>(
    stored: &'a StoredResource,
    liveness: &Liveness,
    now: Timestamp,
) -> Option<Cow<'a, Status>> {
    let written = stored.status()?;
    let Some(Stuck { status, .. }) = judge(stored, liveness, now) else { return Some(Cow::Borrowed(written)) };
    Some(match status.reason {
        Some(Code::Known(Reason::ServiceStopped | Reason::Rewound)) => Cow::Owned(status),
        Some(Code::Known(Reason::NotPickedUp)) if matches!(written.state, State::Ready | State::Deleted) => {
            Cow::Owned(Status { state: State::Reconciling, ..status })
        }
        _ => Cow::Borrowed(written),
    })
}

#[cfg(test)]
mod tests {
    use pillion_bus::Provider;

    use super::*;
    use crate::stored::tests::{SPEC, image};

    /// Judges a resource beside no resolver, a standby (`Some(true)`) or a leader.
    fn reason(stored: &StoredResource, is_standing_by: Option<bool>) -> Option<Code> {
        let mut liveness = Liveness::default();
        if let Some(is_standing_by) = is_standing_by {
            let [service, version, instance, kind, scope] = ["", "", "", "image", "*"].map(String::from);
            liveness.add(&Provider { service, version, instance, kind, scope, name_prefix: None, is_standing_by });
        }
        judge(stored, &liveness, SystemTime::now().into())?.status.reason
    }

    #[test]
    fn a_ready_status_counts_only_while_a_leader_vouches_for_it() {
        let ready = image(Some((5, SPEC)), Some((5, SPEC, State::Ready)));
        assert_eq!(reason(&ready, Some(false)), None);
        assert_eq!(reason(&ready, Some(true)), Some(Reason::ServiceStopped.into()));
        assert_eq!(reason(&ready, None), Some(Reason::ServiceStopped.into()));
    }

    #[test]
    fn a_status_that_does_not_match_the_stream_is_stuck() {
        let beside = |message| reason(&image(message, Some((5, SPEC, State::Ready))), Some(false));
        assert_eq!(beside(Some((6, SPEC))), Some(Reason::NotPickedUp.into()));
        assert_eq!(beside(Some((4, SPEC))), Some(Reason::Rewound.into()));
        assert_eq!(beside(None), Some(Reason::SpecLost.into()));
        assert_eq!(reason(&image(Some((5, SPEC)), None), None), Some(Reason::NotServed.into()));
    }
}
