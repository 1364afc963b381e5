//! Every entry that is known, as it is and as it is declared, with who names whom and who waits for what.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use pillion_consul_config::EntryId;
use pillion_schemas::Key;
use pillion_schemas::kinds::entry::EntryKind;
use pillion_schemas::kinds::ingress::Protocol;

use super::facts::{Defaults, Facts, TCP};

/// What one resource wants of one entry.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Wish {
    Entry(Arc<Facts>),
    /// An `ingress` manages the protocol in a service's defaults, which it may share with others.
    Protocol(Protocol),
    Deletion,
}

/// How far a resource has come with its wishes. Others may change its entries for it only while it is blocked or done,
/// since only then has its own pass seen that they are its own.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Progress {
    /// A pass is due, or under way.
    #[default]
    Unchecked,
    /// Nothing but the order keeps it from writing.
    Blocked,
    Done,
    /// Someone has to act.
    Failed,
    /// Another resource has the entry. This one inherits it when that is deleted.
    Displaced,
}

#[derive(Default)]
struct Node {
    current: Option<Arc<Facts>>,
    modify_index: u64,
    wishes: Vec<(Arc<Key>, Wish)>,
}

#[derive(Default)]
struct Resource {
    entries: Vec<EntryId>,
    progress: Progress,
    awaited: Vec<EntryId>,
}

#[derive(Default)]
pub(crate) struct Graph {
    nodes: BTreeMap<EntryId, Node>,
    /// The second of each pair names the first, now or as it is declared.
    links: BTreeSet<(EntryId, EntryId)>,
    resources: HashMap<Arc<Key>, Resource>,
    waiters: HashMap<EntryId, BTreeSet<Arc<Key>>>,
    /// These entries are being written, each with those who wait for that to end.
    busy: BTreeMap<EntryId, BTreeSet<Arc<Key>>>,
    to_wake: Vec<Arc<Key>>,
}

impl Node {
    fn links(&self) -> BTreeSet<EntryId> {
        let wanted = self.wishes.iter().filter_map(|(_, wish)| match wish {
            Wish::Entry(facts) => Some(facts),
            _ => None,
        });
        self.current.iter().chain(wanted).flat_map(|facts| facts.links()).cloned().collect()
    }
}

/// Reading.
impl Graph {
    pub(crate) fn current(&self, id: &EntryId) -> Option<Arc<Facts>> {
        self.nodes.get(id)?.current.clone()
    }

    /// Gives what the entry will be once every resource has had its way.
    pub(crate) fn target(&self, id: &EntryId) -> Option<Arc<Facts>> {
        match self.driver(id) {
            None => self.current(id),
            Some((_, Wish::Deletion)) => None,
            Some((_, Wish::Entry(facts))) => Some(facts.clone()),
            Some((_, Wish::Protocol(protocol))) => {
                let others = Facts::defaults(self.current(id)).unwrap_or_default();
                Some(Facts::Defaults(Defaults { protocol: Some(protocol.to_string()), ..others }).into())
            }
        }
    }

    pub(crate) fn is_pending(&self, id: &EntryId) -> bool {
        self.current(id) != self.target(id)
    }

    pub(crate) fn wishes(&self, id: &EntryId) -> &[(Arc<Key>, Wish)] {
        self.nodes.get(id).map_or(&[], |node| &node.wishes)
    }

    /// Finds the resource that decides what becomes of the entry.
    pub(crate) fn driver(&self, id: &EntryId) -> Option<&(Arc<Key>, Wish)> {
        let wishes = self.wishes(id);
        let declared = wishes.iter().filter(|(_, wish)| matches!(wish, Wish::Entry(_)));
        if let Some(first) = declared.min_by_key(|(key, _)| self.progress(key) == Progress::Displaced) {
            return Some(first);
        }
        let managers = || wishes.iter().filter(|(_, wish)| matches!(wish, Wish::Protocol(_)));
        match managers().next() {
            Some((_, wanted @ Wish::Protocol(protocol))) => {
                let is_due = self.lacks_protocol(id, *protocol) && managers().all(|(_, wish)| wish == wanted);
                is_due.then(|| managers().min_by_key(|(key, _)| self.progress(key) != Progress::Blocked)).flatten()
            }
            _ => wishes.first(),
        }
    }

    /// Any of the resources that manage a protocol may write it for all of them.
    pub(crate) fn is_driven_by(&self, id: &EntryId, key: &Key) -> bool {
        let own = self.wishes(id).iter().find(|(other, _)| **other == *key);
        self.driver(id).zip(own).is_some_and(|(driver, own)| {
            driver.0 == own.0 || (matches!(driver.1, Wish::Protocol(_)) && driver.1 == own.1)
        })
    }

    /// Tells whether the service needs defaults that name this protocol, to have it both now and in the end.
    pub(crate) fn lacks_protocol(&self, service: &EntryId, wanted: Protocol) -> bool {
        let differs = |defaults: Option<Defaults>| {
            defaults.and_then(|defaults| defaults.protocol).as_deref().unwrap_or(TCP) != wanted.to_string()
        };
        let global = service.global(EntryKind::ProxyDefaults);
        let is_inherited =
            || ![self.current(&global), self.target(&global)].map(Facts::defaults).into_iter().any(differs);
        match Facts::defaults(self.current(service)) {
            None => !is_inherited(),
            // Versions of Consul differ in whether defaults that name no protocol inherit one.
            Some(own) if own.protocol.is_none() => differs(Some(own)) || !is_inherited(),
            own => differs(own),
        }
    }

    /// Lists the entries that name this service or entry, now or as they are declared.
    pub(crate) fn users(&self, id: &EntryId) -> impl Iterator<Item = &EntryId> + use<'_> {
        let id = id.clone();
        let from = self.links.range((id.clone(), EntryId::first(EntryKind::Mesh))..);
        from.take_while(move |(named, _)| *named == id).map(|(_, user)| user)
    }

    pub(crate) fn of_kind(&self, kind: EntryKind) -> impl Iterator<Item = &EntryId> {
        self.nodes.range(EntryId::first(kind)..).map(|(id, _)| id).take_while(move |id| id.kind == kind)
    }

    /// Lists every service that has defaults or intentions, or that an entry names.
    pub(crate) fn services(&self) -> BTreeSet<EntryId> {
        let named = self.links.iter().map(|(named, _)| named).filter(|id| id.kind == EntryKind::ServiceDefaults);
        let with_entries = self.of_kind(EntryKind::ServiceDefaults).chain(self.of_kind(EntryKind::Intentions));
        named.chain(with_entries).filter(|id| !id.is_wildcard()).map(EntryId::service).collect()
    }

    pub(crate) fn entries_of(&self, key: &Key) -> &[EntryId] {
        self.resources.get(key).map_or(&[], |resource| &resource.entries)
    }

    pub(crate) fn progress(&self, key: &Key) -> Progress {
        self.resources.get(key).map(|resource| resource.progress).unwrap_or_default()
    }

    pub(crate) fn is_busy(&self, id: &EntryId) -> bool {
        self.busy.contains_key(id)
    }

    pub(crate) fn wishes_of(&self, key: &Key) -> Vec<(EntryId, Wish)> {
        let own = |id: &EntryId| self.wishes(id).iter().find(|(other, _)| **other == *key);
        self.entries_of(key).iter().filter_map(|id| Some((id.clone(), own(id)?.1.clone()))).collect()
    }
}

/// Changing. Each change notes the resources that it concerns, for [`Graph::take_woken`].
impl Graph {
    pub(crate) fn set_current(&mut self, id: &EntryId, entry: Option<(Facts, u64)>) {
        let (facts, modify_index) = entry.map_or((None, 0), |(facts, index)| (Some(Arc::new(facts)), index));
        let is_news = self.current(id) != facts;
        if !is_news && self.nodes.get(id).map_or(0, |node| node.modify_index) == modify_index {
            return;
        }
        // An entry that is as declared shares its facts with the declaration.
        let facts = if self.target(id) == facts { self.target(id) } else { facts };
        self.change(id, |node| (node.current, node.modify_index) = (facts, modify_index));
        self.recheck_resources_of(id);
        if is_news {
            self.announce(id);
        }
    }

    /// Replaces all that the resource wants. With no wishes, it is forgotten.
    pub(crate) fn declare(&mut self, key: &Key, wishes: Vec<(EntryId, Wish)>) {
        let old = self.wishes_of(key);
        if old == wishes {
            return;
        }
        let concerned = BTreeSet::from_iter(old.iter().chain(&wishes).map(|(id, _)| id.clone()));
        let targets = Vec::from_iter(concerned.iter().map(|id| self.target(id)));
        self.replace_wishes(key, wishes);
        self.set_progress(key, Progress::Unchecked);
        for (id, target) in concerned.iter().zip(targets) {
            if self.target(id) != target || self.wishes(id).is_empty() {
                self.announce(id);
            }
        }
    }

    fn replace_wishes(&mut self, key: &Key, wishes: Vec<(EntryId, Wish)>) {
        if wishes.is_empty() {
            self.set_awaited(key, Vec::new());
        }
        let (key, old) = self.resources.remove_entry(key).unwrap_or_else(|| (key.clone().into(), Resource::default()));
        for id in &old.entries {
            self.change(id, |node| node.wishes.retain(|(other, _)| *other != key));
        }
        let entries = Vec::from_iter(wishes.iter().map(|(id, _)| id.clone()));
        for (id, wish) in wishes {
            self.change(&id, |node| {
                let wish = match (wish, &node.current) {
                    (Wish::Entry(facts), Some(current)) if facts == *current => Wish::Entry(current.clone()),
                    (wish, _) => wish,
                };
                node.wishes.reserve_exact(usize::from(node.wishes.is_empty()));
                node.wishes.push((key.clone(), wish));
            });
        }
        if !entries.is_empty() {
            self.resources.insert(key, Resource { entries, ..old });
        }
    }

    /// Runs `work` on the graph as it would be with these declarations, and leaves no trace of them.
    pub(crate) fn imagine<T>(
        &mut self,
        declarations: Vec<(Key, Vec<(EntryId, Wish)>)>,
        work: impl FnOnce(&Self) -> T,
    ) -> T {
        let mut real = Vec::new();
        for (key, wishes) in declarations {
            let awaited = self.resources.get(&key).map(|resource| resource.awaited.clone()).unwrap_or_default();
            real.push((self.wishes_of(&key), self.progress(&key), awaited, key.clone()));
            self.replace_wishes(&key, wishes);
        }
        let result = work(self);
        for (wishes, progress, awaited, key) in real.into_iter().rev() {
            self.replace_wishes(&key, wishes);
            self.set_awaited(&key, awaited);
            self.resources.get_mut(&key).into_iter().for_each(|resource| resource.progress = progress);
        }
        result
    }

    fn change(&mut self, id: &EntryId, edit: impl FnOnce(&mut Node)) {
        let node = self.nodes.entry(id.clone()).or_default();
        let before = node.links();
        edit(node);
        let after = node.links();
        if node.current.is_none() && node.wishes.is_empty() {
            self.nodes.remove(id);
        }
        for named in before.difference(&after) {
            self.links.remove(&(named.clone(), id.clone()));
        }
        self.links.extend(after.difference(&before).map(|named| (named.clone(), id.clone())));
    }

    /// Has those look again whose decisions rest on the entry.
    fn announce(&mut self, id: &EntryId) {
        let mut concerned = self.waiters.remove(id).unwrap_or_default();
        if id.kind == EntryKind::ProxyDefaults {
            let wishes = self.of_kind(EntryKind::ServiceDefaults).flat_map(|service| self.wishes(service));
            concerned.extend(wishes.filter(|(_, wish)| matches!(wish, Wish::Protocol(_))).map(|(key, _)| key.clone()));
        }
        concerned.iter().for_each(|key| self.recheck(key));
    }

    pub(crate) fn recheck_resources_of(&mut self, id: &EntryId) {
        Vec::from_iter(self.wishes(id).iter().map(|(key, _)| key.clone())).iter().for_each(|key| self.recheck(key));
    }

    pub(crate) fn recheck(&mut self, key: &Arc<Key>) {
        self.set_progress(key, Progress::Unchecked);
        self.to_wake.push(key.clone());
    }

    pub(crate) fn set_progress(&mut self, key: &Key, progress: Progress) {
        let Some(resource) = self.resources.get_mut(key) else { return };
        let is_news = std::mem::replace(&mut resource.progress, progress) != progress;
        // Of those that block each other, the last to say so sees it by itself.
        if is_news && matches!(progress, Progress::Done | Progress::Failed | Progress::Displaced) {
            let waiters = resource.entries.iter().filter_map(|id| self.waiters.get(id)).flatten();
            self.to_wake.extend(waiters.filter(|waiter| ***waiter != *key).cloned());
        }
    }

    /// Has the resource woken when one of these entries, its declaration or its resource's progress changes.
    pub(crate) fn set_awaited(&mut self, key: &Key, awaited: Vec<EntryId>) {
        let Some(key) = self.resources.get_key_value(key).map(|(key, _)| key.clone()) else { return };
        let Some(resource) = self.resources.get_mut(&key) else { return };
        for id in std::mem::replace(&mut resource.awaited, awaited) {
            if self.waiters.get_mut(&id).is_some_and(|waiters| waiters.remove(&key) && waiters.is_empty()) {
                self.waiters.remove(&id);
            }
        }
        for id in &resource.awaited {
            self.waiters.entry(id.clone()).or_default().insert(key.clone());
            if let Some(waiters) = self.busy.get_mut(id) {
                waiters.insert(key.clone());
            }
        }
    }

    pub(crate) fn set_busy(&mut self, id: &EntryId, is_busy: bool) {
        if is_busy {
            self.busy.entry(id.clone()).or_default();
        } else {
            self.to_wake.extend(self.busy.remove(id).into_iter().flatten());
        }
    }

    pub(crate) fn take_woken(&mut self) -> Vec<Arc<Key>> {
        std::mem::take(&mut self.to_wake)
    }
}
