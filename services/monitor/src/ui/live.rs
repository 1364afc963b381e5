//! The fleet as the bus has it now, kept in memory for the page.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use pillion_bus::{Consumer, Error, Event, Stream, Watch};
use pillion_client::{Client, Fleet, Liveness, StoredResource, Stuck};
use pillion_schemas::{HistoryEntry, State, Status, Timestamp};
use tokio::time::{sleep, timeout};

const PING_INTERVAL: Duration = Duration::from_secs(5);
/// No watch hears what `pillion gc` and `pillion node forget` remove, so all is read again this often.
const REREAD: Duration = Duration::from_secs(60);

pub(super) type History = Result<Vec<HistoryEntry>, String>;

/// A history changes only with its resource's message or status, which these revisions name.
type Revisions = (u64, Option<u64>);

pub(super) struct Live {
    client: Client,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    fleet: Fleet,
    liveness: Liveness,
    /// This says why the fleet may be out of date.
    problem: Option<String>,
    /// These were asked for since the fleet was last read whole.
    histories: HashMap<String, (Revisions, Vec<HistoryEntry>)>,
}

/// All that a page is drawn from.
pub(super) struct View<'a> {
    pub(super) fleet: &'a Fleet,
    pub(super) stuck: &'a [Stuck],
    pub(super) problem: Option<&'a str>,
    pub(super) now: Timestamp,
    by_key: HashMap<String, &'a Status>,
}

impl<'a> View<'a> {
    /// Gives the stored status, or what is true in its place.
    pub(super) fn status_of(&self, stored: &'a StoredResource) -> Option<&'a Status> {
        self.by_key.get(&stored.key).copied().or(stored.status())
    }

    /// Lists the statuses of the resources that are not deleted.
    pub(super) fn statuses(&self) -> impl Iterator<Item = &'a Status> {
        let all = self.fleet.resources().filter_map(|stored| self.status_of(stored));
        all.filter(|status| status.state != State::Deleted)
    }
}

impl Live {
    pub(super) fn new(client: Client) -> Self {
        let problem = Some("the fleet has not been read yet".into());
        Self { client, known: Mutex::new(Known { problem, ..Known::default() }) }
    }

    pub(super) fn draw<T>(&self, page: impl FnOnce(&View<'_>) -> T) -> T {
        let Known { fleet, liveness, problem, .. } = &*self.known.lock();
        let stuck = &fleet.stuck(liveness);
        let by_key = stuck.iter().map(|one| (one.status.key(), &one.status)).collect();
        page(&View { fleet, stuck, problem: problem.as_deref(), now: SystemTime::now().into(), by_key })
    }

    pub(super) async fn history(&self, key: &str) -> History {
        let revisions_of =
            |stored: &StoredResource| (stored.generation(), stored.stored_status.as_ref().map(|it| it.revision));
        let revisions = {
            let known = self.known.lock();
            let Some(revisions) = known.fleet.0.get(key).map(revisions_of) else { return Ok(Vec::new()) };
            if let Some((_, entries)) = known.histories.get(key).filter(|(as_of, _)| *as_of == revisions) {
                return Ok(entries.clone());
            }
            revisions
        };
        let entries = self.client.history(key).await.map_err(|error| error.to_string())?.entries;
        self.known.lock().histories.insert(key.into(), (revisions, entries.clone()));
        Ok(entries)
    }

    pub(super) async fn follow(&self) -> Infallible {
        loop {
            self.client.bus.session().await;
            if let Ok(Err(error)) = timeout(REREAD, self.follow_until_broken()).await {
                self.known.lock().problem = Some(error.to_string());
                sleep(Duration::from_secs(1)).await;
            }
        }
    }

    async fn follow_until_broken(&self) -> Result<Infallible, Error> {
        let mut fleet = Fleet::default();
        let statuses = self.snapshot(Stream::Status, &mut fleet).await?;
        let messages = self.snapshot(Stream::Desired, &mut fleet).await?;
        // Only the first ping is waited for. After that the last answers stand until there are new ones.
        let is_first = self.known.lock().problem.is_some();
        let first_answers = if is_first { Some(self.client.liveness_of(&fleet).await?) } else { None };
        {
            let known = &mut *self.known.lock();
            let liveness = first_answers.unwrap_or_else(|| std::mem::take(&mut known.liveness));
            *known = Known { fleet, liveness, problem: None, histories: HashMap::new() };
        }
        tokio::select! {
            broken = self.take_changes(Stream::Status, statuses) => broken,
            broken = self.take_changes(Stream::Desired, messages) => broken,
            broken = self.ping() => broken,
        }
    }

    async fn snapshot(&self, stream: Stream, fleet: &mut Fleet) -> Result<Watch, Error> {
        let mut watch = self.client.bus.watch(stream, ">", Consumer::Throwaway).await?;
        while let Event::Stored(stored) = watch.next().await? {
            self.client.add(fleet, stream, stored);
        }
        Ok(watch)
    }

    async fn take_changes(&self, stream: Stream, mut watch: Watch) -> Result<Infallible, Error> {
        loop {
            if let Event::Stored(stored) = watch.next().await? {
                self.client.add(&mut self.known.lock().fleet, stream, stored);
            }
        }
    }

    /// Every answer is taken, since the next resource may need a service that none has needed so far.
    async fn ping(&self) -> Result<Infallible, Error> {
        loop {
            let liveness = self.client.liveness().await?;
            self.known.lock().liveness = liveness;
            sleep(PING_INTERVAL).await;
        }
    }
}
