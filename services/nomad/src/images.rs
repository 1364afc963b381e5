//! The `image` resources that stand for one cluster's nodes, published like any other client's.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use pillion_bus::{Bus, Consumer, Error, Grants, Stream};
use pillion_nomad_api::Node;
use pillion_schemas::kinds::image::{Image, ImageSpec, Role};
use pillion_schemas::text::one_line;
use pillion_schemas::{Change, Code, Desired, Fault, Key, Kind, Reason, Segment, State, Status};
use serde_json::json;

use crate::NAME;
use crate::plan::Answer;
use crate::setting::Pin;

/// Longer than a standby resolver takes to get the lease.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Images {
    pub(crate) bus: Bus,
    pub(crate) cluster: Segment,
}

/// What NATS holds of them, by key.
#[derive(Default)]
pub(crate) struct Published {
    messages: BTreeMap<String, Message>,
    /// Each with when it was stored.
    statuses: BTreeMap<String, (Status, u64)>,
}

impl Published {
    /// Only a status that answers the message which NATS holds now.
    fn answer(&self, key: &str) -> Option<&(Status, u64)> {
        let last = self.messages.get(key)?;
        self.statuses.get(key).filter(|(status, _)| status.answers(last.generation, &last.body))
    }
}

fn milliseconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

struct Message {
    generation: u64,
    body: Vec<u8>,
    is_overdue: bool,
    /// With none, it is invalid.
    change: Option<Change<ImageSpec>>,
}

fn filter(cluster: &Segment) -> String {
    format!("{}.*.{NAME}.{cluster}.>", Image::NAME)
}

fn consumer(cluster: &Segment) -> String {
    format!("{NAME}_{cluster}_{}", Image::NAME)
}

pub(crate) fn needs(grants: &mut Grants, cluster: &Segment) {
    for stream in [Stream::Desired, Stream::Status] {
        grants.inspect(stream);
        grants.watch(stream, &filter(cluster), Consumer::Named(&consumer(cluster)));
    }
    grants.write(Stream::Desired, &filter(cluster));
    grants.hear_statuses(&filter(cluster));
}

impl Images {
    /// The scope is what `pillion-node` would call the machine. Nomad's names need not be unique, so the id is in the name.
    fn key(&self, node: &Node, role: Role) -> String {
        let label = node.name.split('.').next().unwrap_or_default().to_lowercase();
        let scope = if label.parse::<Segment>().is_ok() { &label } else { &node.id };
        format!("{}.{scope}.{NAME}.{}.{}.{}", Image::NAME, self.cluster, node.id, role_name(role))
    }

    /// Hears of every status that changes from now on.
    pub(crate) async fn changes(&self) -> Result<impl futures::Stream + use<>, Error> {
        self.bus.status_changes(&filter(&self.cluster)).await
    }

    pub(crate) async fn read(&self) -> Result<Published, Error> {
        let (filter, consumer, mut all) = (filter(&self.cluster), consumer(&self.cluster), Published::default());
        for stream in [Stream::Status, Stream::Desired] {
            self.bus.ensure(stream).await?;
            self.bus
                .replay(stream, &filter, Consumer::Named(&consumer), |stored| {
                    let body = stored.body.unwrap_or_default();
                    if stream == Stream::Status {
                        let (status, at) = (serde_json::from_slice(&body).ok(), stored.at.map_or(0, milliseconds));
                        all.statuses.extend(status.map(|status| (stored.key, (status, at))));
                    } else {
                        let desired = stored.key.parse().and_then(|key| Desired::decode::<Image>(&key, &body));
                        let is_overdue = stored.at.and_then(|at| at.elapsed().ok()).is_some_and(|age| age > PATIENCE);
                        let change = desired.ok().map(|desired| desired.change);
                        all.messages.insert(
                            stored.key,
                            Message { generation: stored.revision, body: body.to_vec(), is_overdue, change },
                        );
                    }
                })
                .await?;
        }
        Ok(all)
    }

    /// Publishes the spec unless it is there already. It asks again if NATS has gone back in time, which the resolver
    /// may say, or an answer that is older than the node's `pin` may show.
    pub(crate) async fn ask(
        &self,
        published: &Published,
        node: &Node,
        spec: ImageSpec,
        pin: Option<&Pin>,
    ) -> Result<Answer, Error> {
        let key = self.key(node, spec.role);
        if let Err(invalid) = key.parse::<Key>() {
            return Ok(Answer::Failed(Fault::stalled(Reason::InvalidMessage, invalid.to_string())));
        }
        let labels = json!({"nomad-cluster": self.cluster, "nomad-node": one_line(&node.name, 256)});
        let (body, last) = (json!({"spec": spec, "labels": labels}).to_string(), published.messages.get(&key));
        // A time that is still to come is from a clock that has been set back since.
        let pinned_at = pin.map(|pin| pin.answered_at).filter(|at| *at <= milliseconds(SystemTime::now()));
        let status = published.answer(&key);
        let is_outdated = status.is_some_and(|(status, at)| status.is_rewound() || Some(*at) < pinned_at);
        match last {
            Some(last) if last.change == Some(Change::Apply(spec)) && !is_outdated => {
                let silence = || {
                    Fault::stalled(Reason::NotServed, "the resolver does not answer")
                        .with_hint("Run `pillion serve resolver`")
                };
                Ok(status.map_or_else(
                    || if last.is_overdue { Answer::Failed(silence()) } else { Answer::Awaited },
                    |(status, at)| answer_in(status, *at),
                ))
            }
            _ => {
                let expected = last.map_or(0, |last| last.generation);
                self.bus.write(Stream::Desired, &key, body.into(), Some(expected)).await.map(|_| Answer::Awaited)
            }
        }
    }

    /// Deletes those of nodes that Nomad has forgotten, and those under a node's former name. `node_with` gives `None`
    /// for an id that Nomad does not list, and `Some(None)` for a node that could not be read.
    pub(crate) async fn tidy<'a>(
        &self,
        published: &Published,
        node_with: impl Fn(&str) -> Option<Option<&'a Node>>,
    ) -> Result<(), Error> {
        for key in BTreeSet::from_iter(published.messages.keys().chain(published.statuses.keys())) {
            let last = published.messages.get(key);
            let status = if last.is_some() { published.answer(key) } else { published.statuses.get(key) };
            let lingers = last.is_some_and(|last| matches!(last.change, Some(Change::Apply(_))))
                || status.is_some_and(|(status, _)| status.is_rewound());
            let is_current = |node| crate::ROLES.iter().any(|role| self.key(node, *role) == *key);
            if lingers && !key.rsplit('.').nth(1).and_then(&node_with).is_some_and(|node| node.is_none_or(is_current)) {
                let expected = last.map_or(0, |last| last.generation);
                self.bus.write(Stream::Desired, key, r#"{"deleted":true}"#.into(), Some(expected)).await?;
            }
        }
        Ok(())
    }
}

pub(crate) fn role_name(role: Role) -> &'static str {
    match role {
        Role::Sidecar => "sidecar",
        Role::Gateway => "gateway",
    }
}

fn answer_in(status: &Status, at: u64) -> Answer {
    let reason = match (&status.reason, status.state) {
        // Only here: in any other state, `result` is the answer to an earlier question.
        (_, State::Ready) => {
            return serde_json::from_value(status.result.clone().into())
                .map_or(Answer::Awaited, |result| Answer::Given(result, at));
        }
        (None, _) => return Answer::Awaited,
        (Some(Code::Known(reason)), _) => *reason,
        (Some(Code::Newer(_)), _) => Reason::Unsupported,
    };
    let fault = Fault::stalled(reason, status.message.as_deref().unwrap_or_default());
    Answer::Failed(fault.with_hint(status.hint.as_deref().unwrap_or(reason.fix())))
}
