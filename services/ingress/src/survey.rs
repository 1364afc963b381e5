//! One look at all marked gateways, before a replica's first pass. They may show what NATS has lost.
//!
//! A writer that is restarted across a rewind has no memory, and its records have gone back with the messages.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_bus::{Bus, Stream};
use pillion_consul::{ConfigEntry, Listing, empty_if_enterprise_only};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::ingress::ENTRY_KIND;
use pillion_schemas::{Fault, Key, Name, Reason, Severity, Stamp};
use tokio::sync::{Notify, watch};

use crate::address::{Address, id};
use crate::entries::{is_only_our_protocol, routes};
use crate::look::Duty;
use crate::marks::{self, Message};
use crate::mirror::scope;
use crate::plan::Seen;
use crate::writer::Writer;

const RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Survey {
    /// The id of the stream of desired messages.
    pub(crate) stream: u64,
    /// What was made for a resource, and may be missing from its record.
    pub(crate) strays: Mutex<HashMap<Name, Vec<Duty>>>,
    /// The newest message that an entry shows and the records lacked.
    lost: Option<Stamp>,
    /// The resources that had a marked entry. It is kept only if a message was lost.
    present: HashSet<Name>,
}

/// The survey of this term, or why there is none yet.
#[derive(Default)]
pub(crate) struct Surveys {
    latest: watch::Sender<Option<Result<Arc<Survey>, Fault>>>,
    wanted: Notify,
}

impl Surveys {
    pub(crate) fn clear(&self) {
        self.latest.send_replace(None);
    }

    /// All who wait share one new try, so that no pass reports a fault that is over.
    pub(crate) async fn get(&self) -> Result<Arc<Survey>, Fault> {
        let mut latest = self.latest.subscribe();
        let mut found = latest.borrow_and_update().clone().filter(Result::is_ok);
        loop {
            if let Some(found) = found {
                return found;
            }
            self.wanted.notify_one();
            let _ = latest.changed().await;
            found = latest.borrow_and_update().clone();
        }
    }
}

impl Writer {
    /// `recorded` has the stamp of each record, from before any new message was accepted.
    pub(crate) async fn run_survey(&self, bus: &Bus, recorded: HashMap<Name, Stamp>) -> Infallible {
        loop {
            let survey = self.survey(bus, &recorded).await.map(Arc::new);
            let is_done = survey.is_ok();
            self.surveys.latest.send_replace(Some(survey));
            if is_done {
                drop(recorded);
                return std::future::pending().await;
            }
            let _ = tokio::time::timeout(RETRY, self.surveys.wanted.notified()).await;
        }
    }

    async fn survey(&self, bus: &Bus, recorded: &HashMap<Name, Stamp>) -> Result<Survey, Fault> {
        let stream = bus.incarnation(Stream::Desired).await.map_err(|error| {
            Fault::passing(Reason::StateUnavailable, format!("cannot read the id of NATS's stream: {error}"))
        })?;
        let (mut survey, flags) = (Survey { stream: stream.id, ..Survey::default() }, self.mirror.fallback().flags);
        for entry in empty_if_enterprise_only(self.mirror.scan(ENTRY_KIND, &scope(&flags)).await.map(Some))?
            .into_iter()
            .flatten()
        {
            self.note(&mut survey, recorded, &entry);
        }

        // Other namespaces are searched only for a resource that has had an entry, and has none here.
        let mut partitions = BTreeSet::new();
        for name in self.checkpoints.owners().iter().filter(|name| !survey.present.contains(*name)) {
            let ids = self.checkpoints.owned(name)?.into_iter().filter_map(|owned| owned.id);
            partitions.extend(ids.map(|id| Tenancy::split(&id).0.partition));
        }
        for partition in partitions {
            match self.mirror.scan(ENTRY_KIND, &Tenancy::new(partition.as_deref(), Some(Listing::ALL_NAMESPACES))).await
            {
                Ok(entries) => entries.for_each(|entry| self.note(&mut survey, recorded, &entry)),
                Err(fault) if fault.severity == Severity::Passing => return Err(fault),
                Err(fault) => tracing::warn!(%fault, "cannot list the gateways of every namespace"),
            }
        }
        let Some(lost) = survey.lost else {
            survey.present = HashSet::new();
            return Ok(survey);
        };
        // An entry with no marks may have been handed back by a lost message, so it no longer counts as drift.
        let is_behind = |name: &Name| recorded.get(name).is_some_and(|own| own.precedes(lost));
        let unmarked =
            self.checkpoints.owners().into_iter().filter(|name| !survey.present.contains(name) && is_behind(name));
        for key in unmarked.filter_map(|name| self.key_of(name.as_str())) {
            if self.resources.world_shows(&key, lost).is_err() {
                self.withdraw(&key);
            }
            self.checkpoints.set_owned(&key.name, Vec::new()).await?;
        }
        // Only defaults that we made are kept, since the token need not be able to read others by name.
        let (_, defaults) = self.list_everything(&flags).await?;
        let ours: HashSet<_> =
            defaults.iter().filter(|entry| is_only_our_protocol(entry, &self.owner)).map(id).collect();
        for duties in survey.strays.get_mut().values_mut() {
            duties.retain(|duty| !matches!(duty, Duty::Defaults(service) if !ours.contains(&service.identity())));
        }
        Ok(survey)
    }

    fn note(&self, survey: &mut Survey, recorded: &HashMap<Name, Stamp>, entry: &ConfigEntry) {
        let Some(key) = marks::resource(entry, &self.owner).and_then(|name| self.key_of(name)) else { return };
        let shown = Message::of(entry).filter(|message| message.stream == survey.stream).map(Message::boundary);
        if let Some(shown) = shown {
            let was_behind = recorded.get(&key.name).is_some_and(|stamp| stamp.precedes(shown));
            let is_on_hold = self.resources.world_shows(&key, shown).is_err();
            if is_on_hold {
                self.withdraw(&key);
            }
            if is_on_hold || was_behind {
                survey.lost = survey.lost.into_iter().chain([shown]).max_by_key(|stamp| stamp.generation);
                let defaults = routes(entry).map(|(service, _)| Duty::Defaults(Address::parse(&service)));
                survey.strays.get_mut().entry(key.name.clone()).or_default().extend(defaults);
            }
        }
        let may_be_ours = shown.is_some() || self.resources.stamp(&key).is_some();
        if may_be_ours && !self.holds(&key, entry).unwrap_or(false) {
            survey.strays.get_mut().entry(key.name.clone()).or_default().push(Duty::Entry(Address::of(entry)));
        }
        survey.present.insert(key.name);
    }

    /// Fails if acting on the resource's record would undo what a newer message did.
    pub(crate) fn check_record_is_current(&self, key: &Key, seen: &Seen) -> Result<(), Fault> {
        let ours = seen.entries().filter(|entry| seen.is_ours(key, entry)).filter_map(Message::of);
        let mut shown = ours.filter(|message| message.stream == seen.message.stream).map(Message::boundary);
        shown.try_for_each(|shown| self.give_way(key, seen, shown))
    }

    /// A deletion leaves no mark. So where other entries prove a rewind, a missing one is not taken for drift.
    pub(crate) async fn check_was_not_deleted(&self, key: &Key, seen: &Seen) -> Result<(), Fault> {
        let survey = self.surveys.get().await?;
        survey
            .lost
            .filter(|_| !survey.present.contains(&key.name))
            .map_or(Ok(()), |lost| self.give_way(key, seen, lost))
    }

    fn give_way(&self, key: &Key, seen: &Seen, shown: Stamp) -> Result<(), Fault> {
        if !seen.message.stamp.precedes(shown) {
            return Ok(());
        }
        self.withdraw(key);
        self.resources.world_shows(key, shown)?;
        Err(Fault::passing(Reason::Rewound, "its record is older than what Consul has, and a new message is waiting")
            .with_hint("The new message is acted on next"))
    }
}
