//! What the writer would do with a spec, from its own planner, for `pillion diff`.

use std::convert::Infallible;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use pillion_bus::Bus;
use pillion_consul::ConfigEntry;
use pillion_runtime::{Goal, Plan, Want};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Ingress, IngressSpec};
use pillion_schemas::{Change, Desired, Fault, Key, Reason};
use serde::{Deserialize, Serialize};

use crate::address::{Fallback, id, set_tenancy};
pub use crate::compare::Difference;
use crate::compare::differences;
use crate::entries::{self, DEFAULTS, PROXY_DEFAULTS, protocols_for};
use crate::look::{Duty, Source};
use crate::marks;
use crate::memo::Lessons;
use crate::plan::{Seen, Step, plan};
use crate::undo::Undo;
use crate::wants;
use crate::writer::Writer;

/// Longer than the writer's own deadline for a call to Consul.
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
struct Question {
    key: String,
    /// The message, as it would be sent.
    body: String,
    /// The names of other resources that change at the same time, and so are not held to what they want now.
    #[serde(default)]
    beside: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Preview {
    /// In order.
    pub writes: Vec<Write>,
    /// Where it would stall, after those.
    pub obstacle: Option<Fault>,
}

#[derive(Serialize, Deserialize)]
pub struct Write {
    pub action: Action,
    pub kind: String,
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition: Option<String>,
    pub fields: Vec<Difference>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    Delete,
}

pub fn address(datacenter: &str) -> String {
    format!("ingress.{datacenter}.preview")
}

/// Asks the writer that serves the resource's scope.
pub async fn ask(bus: &Bus, key: &Key, body: &str, beside: Vec<String>) -> Result<Preview, pillion_bus::Error> {
    bus.call(&address(key.scope.as_str()), &Question { key: key.to_string(), body: body.into(), beside }, TIMEOUT).await
}

impl Writer {
    pub(crate) async fn answer_previews(&self, bus: &Bus) -> Infallible {
        let Ok(mut calls) = bus.listen(&address(self.mirror.primary.as_str())).await else {
            return std::future::pending().await;
        };
        let mut answers = FuturesUnordered::new();
        loop {
            tokio::select! {
                call = calls.next(), if answers.len() < 16 => answers.push(async move {
                    let Ok(question) = call.request() else { return };
                    let preview = self.preview(question).await;
                    call.reply(&preview.unwrap_or_else(|fault| Preview { obstacle: Some(fault), ..Preview::default() })).await;
                }),
                Some(()) = answers.next() => {}
            }
        }
    }

    async fn preview(&self, Question { key, body, beside }: Question) -> Result<Preview, Fault> {
        let read =
            key.parse::<Key>().and_then(|key| Ok((Desired::decode::<Ingress>(&key, body.as_bytes())?.change, key)));
        let (change, key) = read.map_err(|invalid| Fault::stalled(Reason::InvalidMessage, invalid.to_string()))?;
        let (last, held) = self.resources.live(&key)?.map(|live| (live.spec, live.held)).unzip();
        let (stale, want) = match change {
            Change::Apply(spec) => {
                (&held.unwrap_or_default() - &Duty::all(&key, &spec, &self.mirror.fallback()), Want::Present(spec))
            }
            Change::Delete => (held.unwrap_or_default(), Want::Gone(last)),
            Change::Orphan => return Ok(Preview::default()),
        };
        let goal = Goal { key, want, stale };
        let mut seen = self.look(&goal, Source::Consul, Lessons::default()).await?;
        seen.siblings.values_mut().flatten().for_each(|sibling| sibling.is_poised = true);
        let is_beside = |name: &str| beside.iter().any(|other| other == name);
        seen.siblings.values_mut().for_each(|all| all.retain(|sibling| !is_beside(sibling.resource.name.as_str())));
        seen.gateways.retain(|gateway| !marks::resource(gateway, &self.owner).is_some_and(is_beside));
        seen.undo = Undo::default();
        let fallback = seen.fallback.clone();
        let whole = goal.wanted().map(|spec| seen.gateway(&goal.key, spec, spec.entry.clone()));
        let mut preview = rehearse(&goal, seen);
        if let Some(entry) = whole.filter(|_| !preview.writes.is_empty()) {
            self.mirror.check(&entry).await?;
        }
        if let Some(spec) = goal.wanted().filter(|spec| !spec.manage_protocols && !preview.writes.is_empty())
            && preview.obstacle.is_none()
        {
            preview.obstacle = self.foreseen_mismatch(spec, &fallback).await;
        }
        Ok(preview)
    }

    /// The planner leaves this to Consul, since the token need not be able to read services' defaults.
    async fn foreseen_mismatch(&self, spec: &IngressSpec, fallback: &Fallback) -> Option<Fault> {
        for (service, wanted) in wants::protocols(spec, fallback).into_values() {
            let global = self.get(Source::Mirror, PROXY_DEFAULTS, &fallback.proxy_defaults(&service)).await;
            let defaults = self.get(Source::Mirror, DEFAULTS, &service).await;
            let actual = entries::protocol(defaults.ok().flatten().as_ref(), global.ok().flatten().as_ref());
            if actual != wanted.to_string() {
                let problem = format!(
                    "the listener for `{}`{} is {wanted}, and as far as the token can read, that service is {actual}",
                    service.name, service.tenancy
                );
                return Some(Fault::stalled(Reason::ProtocolMismatch, problem));
            }
        }
        None
    }
}

/// Plans again and again, with each step's effect imagined.
fn rehearse(goal: &Goal<IngressSpec>, mut seen: Seen) -> Preview {
    let mut preview = Preview::default();
    for _ in 0..16 {
        match plan(goal, &seen) {
            Ok(Plan::Do(steps)) => preview.writes.extend(steps.into_iter().filter_map(|step| imagine(&mut seen, step))),
            ended => return Preview { obstacle: ended.err(), ..preview },
        }
    }
    preview
}

fn imagine(seen: &mut Seen, step: Step) -> Option<Write> {
    let (mut entry, is_deleted) = match step {
        Step::Check(_) | Step::Store(_) => return None,
        Step::Offer(entry) if is_blocked(seen, &entry) => {
            seen.lessons.blocked.insert(seen.id_of(&entry));
            return None;
        }
        Step::Delete(entry) => (entry, true),
        Step::TakeOff(entry) => {
            // Its companions let go at the same time.
            seen.gateways.clear();
            (entry, false)
        }
        Step::Write(entry) | Step::Offer(entry) | Step::SetProtocol(entry) | Step::PutBack(entry) => (entry, false),
    };
    // Consul Enterprise fills these in.
    let tenancy = Tenancy::of(&entry.fields).or(&seen.fallback.chosen);
    set_tenancy(&mut entry.fields, &tenancy);
    let (written, after) = (id(&entry), (!is_deleted).then(|| entry.clone()));
    let before = if entry.kind == ENTRY_KIND {
        seen.gateways.retain(|gateway| id(gateway) != written);
        seen.others.retain(|gateway| id(gateway) != written);
        if is_deleted { Some(entry.clone()) } else { std::mem::replace(&mut seen.current, after.clone()) }
    } else {
        let before = seen.defaults.remove(&written);
        seen.defaults.extend(after.clone().map(|after| (written, after)));
        before
    };
    let action = if is_deleted {
        Action::Delete
    } else if before.is_some() {
        Action::Update
    } else {
        Action::Create
    };
    let fields = if is_deleted { Vec::new() } else { differences(before.as_ref(), after.as_ref()) };
    let Tenancy { namespace, partition } = entry.tenancy;
    Some(Write { action, kind: entry.kind, name: entry.name, namespace, partition, fields })
}

/// A tcp listener lets a service change under it, unless the service has a router, splitter or resolver.
fn is_blocked(seen: &Seen, defaults: &ConfigEntry) -> bool {
    let (service, wanted) = (seen.id_of(defaults), entries::protocol(Some(defaults), None));
    let mut protocols = seen.gateways.iter().flat_map(|gateway| protocols_for(gateway, &service));
    protocols.any(|protocol| protocol != "tcp" && protocol != wanted)
}
