//! The HTML of each page. maud escapes every value, and nothing here passes one as markup.

use std::collections::BTreeMap;

use maud::{DOCTYPE, Markup, html};
use pillion_client::overview::{Cause, Overview, Urgency, urgency};
use pillion_client::text::words;
use pillion_schemas::kinds::node::Node;
use pillion_schemas::kinds::rollout::{MADE_BY, Rollout, RolloutResult};
use pillion_schemas::{HistoryEntry, Key, Kind, State, Status, kinds};
use serde::Deserialize;
use serde_json::Value;

use super::live::{History, View};

/// A table has no more rows than this, so that a large fleet costs a browser no more than a small one.
const ROWS: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Search {
    /// Each of these words must be in a row's key, state, reason or labels.
    q: String,
    page: usize,
}

impl Search {
    fn matches(&self, status: &Status) -> bool {
        let has = |word: &str| match word.split_once('=') {
            Some(("kind", kind)) => status.kind == kind,
            Some(("scope", scope)) => status.scope == scope,
            Some((key, value)) => {
                status.labels.get(key).is_some_and(|its| its == value)
                    || status.result.get("meta").is_some_and(|meta| meta[key] == value)
            }
            None => {
                let reasons = status.reason.iter().chain(status.warnings.iter().map(|warning| &warning.reason));
                status.key().contains(word)
                    || status.state.as_str() == word
                    || reasons.map(ToString::to_string).any(|it| it == word)
            }
        };
        self.q.split_whitespace().all(has)
    }

    fn form(&self) -> Markup {
        html! {
            form role="search" {
                input type="search" name="q" value=(self.q) aria-label="Search" placeholder="A name, a state, a reason, or KEY=VALUE";
                button { "Search" }
            }
        }
    }

    /// Draws one page of `all`, with buttons for the pages beside it.
    fn paged<T>(&self, all: &[T], table: impl Fn(&[T]) -> Markup) -> Markup {
        let page = self.page.min(all.len().saturating_sub(1) / ROWS);
        let (first, end) = (page * ROWS, all.len().min((page + 1) * ROWS));
        html! {
            (table(&all[first..end]))
            form.pages {
                input type="hidden" name="q" value=(self.q);
                @if all.is_empty() { "Nothing matches." } @else { (first + 1) " to " (end) " of " (all.len()) }
                @if page > 0 { button name="page" value=(page - 1) { "Previous" } }
                @if end < all.len() { button name="page" value=(page + 1) { "Next" } }
            }
        }
    }
}

/// Only `main` is replaced by an update, so `controls` keep what is being typed.
fn layout(view: &View<'_>, title: &str, controls: Markup, main: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " - pillion" }
                link rel="stylesheet" href="/page.css";
                script src="/page.js" defer {}
            }
            body {
                nav { strong { "pillion" } a href="/" { "Fleet" } a href="/nodes" { "Nodes" } a href="/resources" { "Resources" } }
                p #offline .alarm role="alert" hidden { "The monitor does not answer, so this page may be out of date." }
                h1 { (title) }
                (controls)
                main {
                    @if let Some(problem) = view.problem { p.alarm role="alert" { "This page may be out of date: " (problem) } }
                    (main)
                }
            }
        }
    }
}

/// Only a valid name goes into an address. An invalid one has a status too, and is shown without a link.
fn link(status: &Status, text: &str) -> Markup {
    html! {
        @if let Ok(key) = status.key().parse::<Key>() { a href={ "/resources/" (key) } { (text) } } @else { (text) }
    }
}

fn search_link(words: &[&str], text: &str) -> Markup {
    let is_plain = |word: &&str| word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"=._-".contains(&byte));
    html! {
        @if words.iter().all(is_plain) { a href={ "/resources?q=" (words.join("+")) } { (text) } } @else { (text) }
    }
}

fn state(state: State) -> Markup {
    html! { span class={ "state " (state) } { (state) } }
}

fn fault(status: &Status) -> Markup {
    html! { @if let (Some(reason), Some(message)) = (&status.reason, &status.message) { (reason) ": " (message) } }
}

fn cause(view: &View<'_>, cause: &Cause) -> Markup {
    let words = [&format!("kind={}", cause.kind), cause.reason.as_deref().unwrap_or(State::Reconciling.as_str())];
    html! {
        li {
            (search_link(&words, &cause.summary()))
            div.quiet { (cause.extent(view.now)) }
            @if let Some(hint) = cause.hint.as_ref().filter(|_| cause.urgency == Urgency::NeedsSomeone) { div { (hint) } }
        }
    }
}

fn rollout_row(status: &Status) -> Markup {
    let RolloutResult { nodes, ready, .. } = serde_json::from_value(status.result.clone().into()).unwrap_or_default();
    html! {
        tr {
            td { (link(status, &format!("{} {}", status.scope, status.name))) }
            td { (state(status.state)) }
            td.whole { progress max=(nodes.max(1)) value=(ready) {} " " (ready) " of " (nodes) }
            td { (fault(status)) }
        }
    }
}

pub(super) fn fleet(view: &View<'_>) -> Markup {
    let overview = Overview::of(view.fleet, view.stuck, view.now);
    let causes = |urgency| Vec::from_iter(overview.causes.iter().filter(|cause| cause.urgency == urgency).take(ROWS));
    let sections =
        [("Needs someone", Urgency::NeedsSomeone), ("Under way", Urgency::UnderWay), ("Warnings", Urgency::Warning)];
    let main = html! {
        @if view.problem.is_none() && !overview.needs_someone() { p.fine { "Nothing needs anyone." } }
        table {
            tr { th { "Kind" } th { "Total" } th { "Ready" } th { "Under way" } th { "Need someone" } }
            @for (kind, counts) in overview.kinds.iter().take(ROWS) {
                tr {
                    td { (search_link(&[&format!("kind={kind}")], kind)) }
                    td { (counts.total) } td { (counts.ready) } td { (counts.under_way) }
                    td.stalled[counts.need_someone > 0] { (counts.need_someone) }
                }
            }
        }
        @if !overview.rollouts.is_empty() {
            h2 { "Rollouts" }
            table {
                tr { th { "Rollout" } th { "State" } th { "Nodes ready" } th { "Detail" } }
                @for status in overview.rollouts.iter().take(ROWS) { (rollout_row(status)) }
            }
        }
        @for (heading, causes) in sections.map(|(heading, urgency)| (heading, causes(urgency))) {
            @if !causes.is_empty() { h2 { (heading) } ul { @for one in causes { (cause(view, one)) } } }
        }
    };
    layout(view, "Fleet", html! {}, main)
}

pub(super) fn nodes(view: &View<'_>, search: &Search) -> Markup {
    // Each node has a count of its resources, and of those that are not ready.
    let mut counts = BTreeMap::<&str, (usize, usize)>::new();
    let is_on_a_node = |status: &&Status| kinds::find(&status.kind).is_ok_and(|kind| kind.scope == Node::SCOPE);
    for status in view.statuses().filter(is_on_a_node) {
        let (all, unready) = counts.entry(&status.scope).or_default();
        (*all, *unready) = (*all + 1, *unready + usize::from(status.state != State::Ready));
    }
    let counts_of = |node: &Status| counts.get(node.scope.as_str()).copied().unwrap_or_default();
    let mut nodes =
        Vec::from_iter(view.statuses().filter(|status| status.kind == Node::NAME && search.matches(status)));
    nodes.sort_by_key(|node| counts_of(node).1 == 0);
    let row = |node: &Status| {
        let (fact, (all, unready)) = (|name| node.result.get(name).unwrap_or_default(), counts_of(node));
        let meta = fact("meta").as_object().into_iter().flatten();
        html! {
            tr {
                td { (link(node, &node.scope)) }
                td { (state(node.state)) @if fact("status") == "draining" { " draining" } }
                td { (fact("platform").as_str().unwrap_or_default()) }
                td { @for (key, value) in meta { code { (key) "=" (value.as_str().unwrap_or_default()) } " " } }
                td { (search_link(&[&format!("scope={}", node.scope)], &all.to_string())) }
                td.stalled[unready > 0] { (unready) }
            }
        }
    };
    let table = |nodes: &[&Status]| {
        html! {
            table {
                tr { th { "Node" } th { "State" } th { "Platform" } th { "Meta" } th { "Resources" } th { "Not ready" } }
                @for node in nodes { (row(node)) }
            }
        }
    };
    layout(view, "Nodes", search.form(), search.paged(&nodes, table))
}

pub(super) fn resources(view: &View<'_>, search: &Search) -> Markup {
    let mut found = Vec::from_iter(view.statuses().filter(|status| search.matches(status)));
    found.sort_by_key(|status| (status.state == State::Ready, urgency(status, view.now)));
    let table = |statuses: &[&Status]| {
        html! {
            table {
                tr { th { "Resource" } th { "State" } th { "Since" } th { "Detail" } }
                @for status in statuses {
                    tr {
                        td { (link(status, &words(status.key()))) }
                        td { (state(status.state)) }
                        td.whole { (status.since) }
                        td { (fault(status)) }
                    }
                }
            }
        }
    };
    layout(view, "Resources", search.form(), search.paged(&found, table))
}

fn status_list(status: &Status) -> Markup {
    html! {
        dl {
            dt { "State" } dd { (state(status.state)) " since " (status.since) }
            dt { "Generation" } dd { (status.generation) }
            @if status.reason.is_some() { dt { "Cause" } dd { (fault(status)) } }
            @if let Some(hint) = &status.hint { dt { "Hint" } dd { (hint) } }
            @if let Some(policy) = &status.policy { dt { "Policy" } dd { pre { (policy) } } }
            @if let Some(enforced) = &status.enforced {
                dt { "In force" } dd { (state(enforced.state)) " generation " (enforced.generation) " " (enforced.fault().unwrap_or_default()) }
            }
            @for warning in &status.warnings { dt { "Warning" } dd { (warning.reason) ": " (warning.message) } }
            @if !status.labels.is_empty() {
                dt { "Labels" } dd { @for (key, value) in &status.labels { code { (key) "=" (value) } " " } }
            }
            @if status.kind == Rollout::NAME {
                dt { "Nodes" } dd { (search_link(&[&format!("{MADE_BY}={}.{}", status.scope, status.name)], "Its resources")) }
            }
            dt { "Result" } dd { pre { (format!("{:#}", Value::from(status.result.clone()))) } }
        }
    }
}

fn history_row(entry: &HistoryEntry) -> Markup {
    html! {
        tr {
            td { (entry.stamp.generation) }
            td.whole { @if let Some(time) = entry.stamp.time() { (time) } }
            td { (entry.author.as_deref().unwrap_or_default()) }
            td { (state(entry.outcome)) }
            td {
                (entry.message.as_deref().unwrap_or_default())
                @if let Some(spec) = &entry.spec {
                    details id={ "spec-" (entry.stamp.generation) } { summary { "Spec" } pre { (format!("{spec:#}")) } }
                }
            }
        }
    }
}

pub(super) fn resource(view: &View<'_>, key: &str, history: &History) -> Markup {
    let main = html! {
        @match view.fleet.0.get(key).and_then(|stored| view.status_of(stored)) {
            None => p { "There is no such resource." },
            Some(status) => {
                (status_list(status))
                h2 { "History" }
                @match history {
                    Err(problem) => p { (problem) },
                    Ok(entries) => table {
                        tr { th { "Generation" } th { "Time" } th { "Author" } th { "Outcome" } th { "Detail" } }
                        @for entry in entries { (history_row(entry)) }
                    },
                }
            },
        }
    };
    layout(view, &words(key), html! {}, main)
}
