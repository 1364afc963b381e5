//! Making the streams on a NATS server, and checking the ones that exist.

use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_nats::Request;
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::publish::PublishAck;
use async_nats::jetstream::stream::{Config, DiscardPolicy, Republish};
use serde::Deserialize;

use super::Nats;
use crate::stream::{LEASE, STATUS};
use crate::{Error, Incarnation, Stream};

/// A stream gets this many replicas wherever there are that many servers, unless someone has chosen another number.
const REPLICAS: usize = 3;
/// This metadata key marks a stream that has one replica because someone chose that.
const CHOSEN: &str = "pillion_replicas";
const NOT_CLUSTERED: ErrorCode = ErrorCode(10074);

impl Stream {
    fn config(self) -> Config {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let common = Config {
            name: self.name().into(),
            subjects: vec![self.subject(">")],
            num_replicas: 1,
            max_messages_per_subject: 1,
            // When full, refuse the new message rather than evict another resource.
            discard: DiscardPolicy::New,
            // One rollup header or one purge would wipe every resource at once.
            allow_rollup: false,
            deny_purge: true,
            allow_direct: true,
            // 2.10 cannot raise this later, and newer servers stop at 1,000 unless it is set.
            max_consumers: 1_000_000,
            // Sequences then rise across a recreation, which makes them generations and fencing tokens.
            first_sequence: Some((now.as_micros() as u64).max(1)),
            ..Config::default()
        };
        match self {
            // The size is above pillion's limit for a message, so that one too large gets a status that says so.
            Self::Desired => Config { max_messages: 10_000_000, max_message_size: 1 << 20, ..common },
            Self::Status => {
                let republish =
                    Republish { source: self.subject(">"), destination: STATUS.to_owned() + ">", headers_only: false };
                Config { republish: Some(republish), ..common }
            }
            Self::State => common,
            Self::Leases => Config { max_age: LEASE, ..common },
            // History is the one thing that may be lost, so a full bucket drops its oldest entries.
            Self::History => {
                Config { max_messages_per_subject: 10, max_bytes: 256 << 20, discard: DiscardPolicy::Old, ..common }
            }
        }
    }

    /// A stream that someone else made under our name would lose data without a word.
    fn check(self, StreamInfo { config, state, ts, .. }: &StreamInfo) -> Result<Incarnation, Error> {
        let id = config.first_sequence.unwrap_or_default();
        let needs = [
            (id > 0, "`first_seq`"),
            (self == Self::History || config.max_messages_per_subject == 1, "`max_msgs_per_subject: 1`"),
            (self != Self::Status || config.republish.is_some(), "`republish`"),
            (self == Self::History || (self == Self::Leases) != config.max_age.is_zero(), "the right `max_age`"),
        ];
        match needs.into_iter().find(|(present, _)| !present) {
            None => Ok(Incarnation {
                id,
                last_sequence: state.last_seq,
                now: humantime::parse_rfc3339(ts).map_err(Error::other)?,
                max_age: config.max_age,
            }),
            Some((_, setting)) => Err(Error::Settings(format!(
                "the stream {} lacks {setting}; correct it, or remove it and run `pillion setup`",
                self.name()
            ))),
        }
    }
}

/// Creators of one stream take turns: each waits half a second for each that is ahead of it.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const POLLS_PER_PLACE: u64 = 50;
const LAST_PLACE: u64 = 6;

#[derive(Deserialize)]
struct StreamInfo {
    config: Config,
    state: StreamState,
    ts: String,
    #[serde(default)]
    cluster: Placement,
}

#[derive(Default, Deserialize)]
pub(super) struct Placement {
    /// The leader's name is empty during an election.
    #[serde(default)]
    pub(super) leader: String,
}

/// Returns the replica count, unless it is one only for want of more servers, or of anyone asking.
fn settled_replicas(config: &Config) -> Option<usize> {
    (config.num_replicas > 1 || config.metadata.contains_key(CHOSEN)).then_some(config.num_replicas)
}

fn with_replicas(mut config: Config, replicas: usize) -> Config {
    config.num_replicas = replicas;
    config.metadata.remove(CHOSEN);
    config.metadata.extend((replicas == 1).then(|| (CHOSEN.into(), "1".into())));
    config
}

#[derive(Deserialize)]
struct StreamState {
    last_seq: u64,
}

impl Nats {
    async fn stream_api(&self, verb: &str, stream: Stream, config: Option<&Config>) -> Result<StreamInfo, Error> {
        let body = config.map(serde_json::to_vec).transpose().map_err(Error::other)?.unwrap_or_default();
        let subject = format!("$JS.API.STREAM.{verb}.{}", stream.name());
        self.jetstream(subject, Request::new().payload(body.into())).await
    }

    /// Returns `None` if the stream is missing, or only half made.
    async fn finished(&self, stream: Stream) -> Result<Option<StreamInfo>, Error> {
        match self.stream_api("INFO", stream, None).await {
            Err(Error::NoStream) => Ok(None),
            found => Ok(Some(found?).filter(|info| info.config.subjects != [stream.staging_subject()])),
        }
    }

    pub(super) async fn inspect(&self, stream: Stream) -> Result<Incarnation, Error> {
        let info = self.finished(stream).await?.ok_or(Error::NoStream)?;
        self.replicas.store(settled_replicas(&info.config).unwrap_or(0), Ordering::Relaxed);
        stream.check(&info)
    }

    /// Names the server that leads the stream, if others have copies that may be behind.
    pub(super) async fn leader(&self, stream: Stream) -> Result<Option<String>, Error> {
        if self.is_one_server() {
            return Ok(None);
        }
        match self.stream_api("INFO", stream, None).await {
            // A reader that may not ask takes any replica.
            Err(Error::Denied(_)) => Ok(None),
            info => info.map(|info| (info.config.num_replicas > 1).then_some(info.cluster.leader)),
        }
    }

    /// A server with no JetStream of its own, or with that of another domain, may lead to a cluster.
    fn is_one_server(&self) -> bool {
        let server = self.client.server_info();
        let is_elsewhere = self.args.domain().is_some_and(|domain| server.domain.as_deref() != Some(domain));
        server.jetstream && server.cluster.is_none() && !is_elsewhere
    }

    /// A lone server takes an update to more replicas, and then has a stream that only claims them. It does refuse to
    /// create one, and a cluster refuses that only because the stream exists. Behind a leaf node, nothing else tells.
    async fn is_clustered(&self, stream: Stream, existing: &Config) -> Result<bool, Error> {
        if self.is_one_server() {
            return Ok(false);
        }
        match self.stream_api("CREATE", stream, Some(&with_replicas(existing.clone(), REPLICAS))).await {
            Err(error @ Error::Refused(_)) => Ok(!error.has_code(NOT_CLUSTERED)),
            answer => answer.map(|_| true),
        }
    }

    fn replicas_last_seen(&self) -> Option<usize> {
        Some(self.replicas.load(Ordering::Relaxed)).filter(|seen| *seen > 0)
    }

    /// Sends `config` with the default count of replicas. Returns `None` if NATS has fewer servers, or the account no
    /// tier for so many.
    async fn try_replicated(&self, verb: &str, stream: Stream, config: &Config) -> Result<Option<StreamInfo>, Error> {
        const NO_PEERS: ErrorCode = ErrorCode(10005);
        if self.is_one_server() || !self.known_account().await?.allows_replicas(REPLICAS) {
            return Ok(None);
        }
        match self.stream_api(verb, stream, Some(&with_replicas(config.clone(), REPLICAS))).await {
            // After a comma comes why a server that exists would not do. One that is down must not cost the copies.
            Err(error) if error.has_code(NO_PEERS) && error.to_string().contains("placement,") => Err(Error::Other(
                format!("{error}; bring up three servers, or settle for one copy with `pillion setup --replicas 1`"),
            )),
            Err(error) if error.has_code(NO_PEERS) || error.has_code(NOT_CLUSTERED) => Ok(None),
            info => info.map(Some),
        }
    }

    pub(super) async fn inspect_or_create(&self, stream: Stream) -> Result<Incarnation, Error> {
        self.check_version()?;
        match self.inspect(stream).await {
            Err(Error::NoStream) => {
                for missing in Stream::REQUIRED {
                    match self.create(missing, self.replicas_last_seen()).await {
                        Err(Error::Denied(_)) => return Err(Error::NotSetUp),
                        made => made?,
                    };
                }
                if let Err(error) = self.create(Stream::History, self.replicas_last_seen()).await {
                    tracing::warn!("no history is kept until `pillion setup` succeeds: {error}");
                }
                self.inspect(stream).await
            }
            found => found,
        }
    }

    pub(super) async fn create_or_update(&self, stream: Stream, replicas: Option<usize>) -> Result<bool, Error> {
        self.check_version()?;
        let no_cluster = || Error::Settings("more than one replica needs a NATS cluster".into());
        if replicas > Some(1) && self.is_one_server() {
            return Err(no_cluster());
        }
        if self.create(stream, replicas.or(self.replicas_last_seen())).await? {
            return Ok(true);
        }
        self.inspect(stream).await?;
        let config = self.stream_api("INFO", stream, None).await?.config;
        match (replicas, settled_replicas(&config)) {
            (None, None) if !self.is_clustered(stream, &config).await? => Ok(false),
            (Some(2..), None | Some(1)) if !self.is_clustered(stream, &config).await? => Err(no_cluster()),
            (None, None) => Ok(self.try_replicated("UPDATE", stream, &config).await?.is_some()),
            (Some(wanted), settled) if settled != Some(wanted) => {
                self.stream_api("UPDATE", stream, Some(&with_replicas(config, wanted))).await.map(|_| true)
            }
            _ => Ok(false),
        }
    }

    /// When nats-server 2.10 starts, it purges any stream that still holds the message at its
    /// `first_seq`. So a stream is made on a subject of its own, that sequence is used up, and only
    /// then does it get its real subjects. Anyone may finish what another began.
    async fn create(&self, stream: Stream, replicas: Option<usize>) -> Result<bool, Error> {
        if self.finished(stream).await?.is_some() {
            return Ok(false);
        }
        let wanted = stream.config();
        let closed = Config { subjects: vec![stream.staging_subject()], republish: None, ..wanted.clone() };
        let account = self.known_account().await?;
        let fit = |config| account.fit(config, stream.share());
        let made = match replicas {
            Some(count) => self.stream_api("CREATE", stream, Some(&fit(with_replicas(closed, count))?)).await,
            None => {
                let replicated = match fit(with_replicas(closed.clone(), REPLICAS)) {
                    Ok(config) => self.try_replicated("CREATE", stream, &config).await,
                    Err(_) => Ok(None),
                };
                match replicated.transpose() {
                    Some(made) => made,
                    None => self.stream_api("CREATE", stream, Some(&fit(closed)?)).await,
                }
            }
        };
        let made = match made {
            Err(error) if error.has_code(ErrorCode::STREAM_NAME_EXIST) => self.stream_api("INFO", stream, None).await?,
            made => made?,
        }
        .config;
        let filler = match self.jetstream::<PublishAck>(stream.staging_subject(), Request::new()).await {
            Err(_) if self.finished(stream).await?.is_some() => return Ok(false),
            stored => stored?,
        };
        match self.delete_message(stream, filler.sequence).await {
            // Another creator's filler has replaced ours, which does as well.
            Ok(_) | Err(Error::Refused(_)) => {}
            Err(error) => return Err(error),
        }
        // Two updates that cross make nats-server 2.10 subscribe twice, and then store each message twice. So the
        // first filler's sender goes on at once, and each later one only if those before it seem to have stopped.
        let place = filler.sequence.saturating_sub(made.first_sequence.unwrap_or_default()).min(LAST_PLACE);
        for _ in 0..place * POLLS_PER_PLACE {
            tokio::time::sleep(POLL_INTERVAL).await;
            if self.finished(stream).await?.is_some() {
                return Ok(false);
            }
        }
        let open = Config { subjects: wanted.subjects, republish: wanted.republish, ..made };
        self.stream_api("UPDATE", stream, Some(&open)).await.map(|_| true)
    }

    fn check_version(&self) -> Result<(), Error> {
        let version = self.client.server_info().version;
        let numbers: Vec<u64> = version.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
        if !numbers.is_empty() && numbers[..] < [2, 10, 23][..] {
            let problem = format!("nats-server {version} can lose a stream in a crash; pillion needs 2.10.23 or newer");
            return Err(Error::Settings(problem));
        }
        Ok(())
    }
}
