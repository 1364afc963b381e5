//! Works out how a proxy's Envoy stands with Consul, from what happens on its discovery stream.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;
use pillion_consul::redacted;
use pillion_schemas::{Fault, Reason};
use prost::Message;
use secrecy::SecretString;
use tokio::sync::watch;

use super::method::Method;
use crate::proto::{DeltaDiscoveryRequest, DiscoveryRequest};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum State {
    /// No Envoy has a discovery stream at the relay.
    #[default]
    NoEnvoy,
    /// The relay cannot reach Consul, or Consul refuses the stream.
    Failing(Fault),
    /// Consul has let the stream in, and sends nothing. It does so to a gateway that has no entry, too.
    Silent(Fault),
    /// Envoy has yet to be sent its listeners.
    Loading,
    Rejected(Fault),
    Accepted,
}

impl State {
    /// Tells whether Envoy's stream reaches Consul.
    pub fn is_connected(&self) -> bool {
        !matches!(self, Self::NoEnvoy | Self::Failing(_))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub state: State,
    /// This number tells the Envoy that the state is of from any other.
    pub envoy: Option<u64>,
    /// Consul has answered this many streams. A rise shows a reconnection, which the state may not.
    pub streams: u64,
}

/// What is known of one Envoy. It outlasts a stream, since Envoy keeps its configuration and is back in half a second.
#[derive(Default)]
struct Progress {
    /// This says why the stream is not answered, while it is not.
    trouble: Option<State>,
    has_listeners: bool,
    /// Rejections go by the type of resource.
    rejections: BTreeMap<&'static str, Rejection>,
}

struct Rejection {
    words: String,
    /// Only a later stream brings everything again, so only an acknowledgement there ends a rejection.
    is_of_this_stream: bool,
}

impl Progress {
    fn state(&self) -> State {
        match (&self.trouble, self.rejections.first_key_value()) {
            (Some(trouble), _) => trouble.clone(),
            (None, Some((what, Rejection { words, .. }))) => {
                State::Rejected(Fault::awaited(Reason::ConfigRejected, format!("Envoy rejects its {what}: {words}")))
            }
            (None, None) if self.has_listeners => State::Accepted,
            (None, None) => State::Loading,
        }
    }

    /// Returns whether Envoy has rejected something before.
    fn begin_stream(&mut self) -> bool {
        self.rejections.values_mut().for_each(|rejection| rejection.is_of_this_stream = false);
        !self.rejections.is_empty()
    }

    /// Takes note of one of Envoy's requests. One that has a nonce answers a response.
    fn hear(&mut self, method: Method, request: Bytes, token: Option<&SecretString>) -> Option<()> {
        let (type_url, nonce, error) = if method == Method::DeltaDiscovery {
            DeltaDiscoveryRequest::decode(request).map(|it| (it.type_url, it.response_nonce, it.error_detail)).ok()?
        } else {
            DiscoveryRequest::decode(request).map(|it| (it.type_url, it.response_nonce, it.error_detail)).ok()?
        };
        let what = match type_url.rsplit('.').next()? {
            "Listener" => "listeners",
            "Cluster" => "clusters",
            "ClusterLoadAssignment" => "endpoints",
            "RouteConfiguration" => "routes",
            _ => "other resources",
        };
        if let Some(error) = error {
            // Envoy may quote the whole resource, with the proxy's key.
            let words = error.message.split("-----BEGIN").next()?;
            self.rejections.insert(what, Rejection { words: redacted(words.into(), token), is_of_this_stream: true });
        } else if !nonce.is_empty() {
            self.rejections.retain(|of, rejection| *of != what || rejection.is_of_this_stream);
            self.has_listeners |= what == "listeners";
        }
        Some(())
    }
}

/// Reports on the newest of the connections that have had a discovery stream. Two overlap while Envoy is replaced.
pub(super) struct Reporter {
    by_connection: Mutex<BTreeMap<u64, Progress>>,
    reports: watch::Sender<Report>,
}

impl Reporter {
    pub(super) fn new() -> (Arc<Self>, watch::Receiver<Report>) {
        let (reports, receiver) = watch::channel(Report::default());
        (Arc::new(Self { by_connection: Mutex::default(), reports }), receiver)
    }

    fn publish(&self) {
        let newest = self.by_connection.lock().last_key_value().map(|(serial, progress)| (*serial, progress.state()));
        let (envoy, state) = newest.unzip();
        self.reports.send_if_modified(|report| {
            let next = Report { state: state.unwrap_or_default(), envoy, streams: report.streams };
            std::mem::replace(report, next) != *report
        });
    }
}

/// Reports for one connection, until it is dropped.
pub(super) struct ConnectionReporter {
    reporter: Arc<Reporter>,
    serial: u64,
}

impl ConnectionReporter {
    pub(super) fn new(reporter: Arc<Reporter>) -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        Self { reporter, serial: SERIALS.fetch_add(1, Ordering::Relaxed) }
    }

    fn update<T>(&self, change: impl FnOnce(&mut Progress) -> T) -> T {
        let changed = change(self.reporter.by_connection.lock().entry(self.serial).or_default());
        self.reporter.publish();
        changed
    }

    /// Returns whether Envoy has rejected something before.
    pub(super) fn begin_stream(&self) -> bool {
        self.reporter.by_connection.lock().get_mut(&self.serial).is_some_and(Progress::begin_stream)
    }

    pub(super) fn trouble(&self, trouble: State) {
        self.update(|progress| progress.trouble = Some(trouble));
    }

    pub(super) fn answered(&self) {
        self.update(|progress| progress.trouble = None);
        self.reporter.reports.send_modify(|report| report.streams += 1);
    }

    pub(super) fn hear(&self, method: Method, request: Bytes, token: Option<&SecretString>) {
        self.update(|progress| _ = progress.hear(method, request, token));
    }

    /// Call it once the stream has had time to bring everything. What Envoy rejected only before is no longer there.
    pub(super) fn is_still_rejecting(&self) -> bool {
        self.update(|progress| {
            progress.rejections.retain(|_, rejection| rejection.is_of_this_stream);
            !progress.rejections.is_empty()
        })
    }
}

impl Drop for ConnectionReporter {
    fn drop(&mut self) {
        self.reporter.by_connection.lock().remove(&self.serial);
        self.reporter.publish();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{ErrorDetail, ResourceType};

    fn answer(progress: &mut Progress, method: Method, of: ResourceType, nonce: &str, error: Option<&str>) -> State {
        let (response_nonce, error_detail) = (nonce.into(), error.map(|words| ErrorDetail { message: words.into() }));
        let request = match method {
            Method::Discovery => {
                DiscoveryRequest { type_url: of.v2_url(), response_nonce, error_detail, ..Default::default() }
                    .encode_to_vec()
            }
            _ => DeltaDiscoveryRequest { type_url: of.v3_url(), response_nonce, error_detail, ..Default::default() }
                .encode_to_vec(),
        };
        progress.hear(method, request.into(), Some(&"s3cret".into()));
        progress.state()
    }

    #[test]
    fn envoy_has_accepted_once_it_acknowledges_listeners_and_rejects_nothing() {
        use ResourceType::{Cluster, Listener};
        for method in [Method::Discovery, Method::DeltaDiscovery] {
            let progress = &mut Progress::default();
            assert_eq!(answer(progress, method, Cluster, "1", None), State::Loading);
            assert_eq!(answer(progress, method, Listener, "", None), State::Loading);
            assert_eq!(answer(progress, method, Listener, "2", None), State::Accepted);

            let rejected = answer(progress, method, Cluster, "3", Some("bad s3cret -----BEGIN EC PRIVATE KEY"));
            let State::Rejected(fault) = &rejected else { panic!("{rejected:?}") };
            assert_eq!(fault.message(), "Envoy rejects its clusters: bad <token>");
            assert_eq!(answer(progress, method, Listener, "4", None), rejected);
            assert_eq!(answer(progress, method, Cluster, "5", None), rejected);
            assert!(progress.begin_stream());
            assert_eq!(answer(progress, method, Cluster, "", None), rejected);
            assert_eq!(answer(progress, method, Cluster, "1", None), State::Accepted);
        }
    }
}
