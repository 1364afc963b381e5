//! What a NATS account's limits allow, and how a stream is fitted to them. No I/O.

use std::collections::BTreeMap;

use async_nats::jetstream::stream::{Config, StorageType};
use serde::Deserialize;

use crate::{Error, Stream};

pub(crate) const ACCOUNT_INFO: &str = "$JS.API.INFO";
pub(crate) const STREAM_LIST: &str = "$JS.API.STREAM.LIST";

/// NATS sets a stream's `max_bytes` aside at once, so pillion's streams together take no more of a large account.
const MAX_POOL: i64 = 10 << 30;
/// They share this much where an account requires `max_bytes`, and does not limit its storage.
const DEFAULT_POOL: i64 = 1 << 30;
/// Newer servers give a stream that names no number this many consumers.
const DEFAULT_CONSUMERS: i64 = 1000;
/// A node's services keep up to three consumers on one stream, and need another for a moment when they start.
const CONSUMERS_PER_NODE: i64 = 4;
/// These are left for the cluster's services and for commands.
const SPARE_CONSUMERS: i64 = 12;

/// The default is an account with no limits.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Account {
    limits: Limits,
    /// An account with tiers has other limits for each count of replicas, under names such as `R3`.
    tiers: BTreeMap<String, Tier>,
    /// Its streams are listed only if it [has to share bytes out](Self::limits_bytes).
    #[serde(skip)]
    pub(crate) streams: Vec<Config>,
}

#[derive(Deserialize)]
struct Tier {
    limits: Limits,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Limits {
    max_storage: Limit,
    max_streams: Limit,
    max_consumers: Limit,
    storage_max_stream_bytes: Limit,
    max_bytes_required: bool,
}

/// NATS writes -1 or 0 for no limit.
#[derive(Clone, Copy, Default, Deserialize)]
struct Limit(i64);

impl Limit {
    fn get(self) -> Option<i64> {
        Some(self.0).filter(|most| *most > 0)
    }
}

impl Stream {
    /// Says how much of pillion's bytes the stream gets, in percent.
    pub(crate) fn share(self) -> i64 {
        match self {
            Self::Desired | Self::Status => 25,
            Self::State => 29,
            Self::Leases => 1,
            Self::History => 20,
        }
    }
}

fn is_ours(stream: &Config) -> bool {
    stream.name.starts_with("PILLION_") || stream.name.starts_with("KV_pillion_")
}

impl Account {
    pub(crate) fn limits_bytes(&self) -> bool {
        let mut all = self.tiers.values().map(|tier| &tier.limits).chain([&self.limits]);
        all.any(|limits| limits.max_bytes_required || limits.max_storage.get().is_some())
    }

    /// Tells whether a stream may have this many replicas. For a tier, a storage of 0 does mean none.
    pub(crate) fn allows_replicas(&self, replicas: usize) -> bool {
        self.limits_for(replicas).is_some()
    }

    fn limits_for(&self, replicas: usize) -> Option<&Limits> {
        if self.tiers.is_empty() {
            return Some(&self.limits);
        }
        self.tiers.get(&format!("R{replicas}")).map(|tier| &tier.limits).filter(|limits| limits.max_storage.0 != 0)
    }

    /// Fits a new stream, whose replicas are chosen, to the account.
    ///
    /// If the stream has a `max_bytes`, or must have one, it gets at most `percent` of the storage that other programs'
    /// streams have left. Never fit a stream that exists: NATS evicts messages to meet a lower `max_bytes`.
    pub(crate) fn fit(&self, mut config: Config, percent: i64) -> Result<Config, Error> {
        let replicas = config.num_replicas.max(1);
        let no_tier = || Error::Settings(format!("the NATS account has no tier R{replicas}; set --replicas"));
        let limits = self.limits_for(replicas).ok_or_else(no_tier)?;
        if let Some(most) = limits.max_consumers.get().filter(|most| *most < config.max_consumers.into()) {
            // With -1 the stream follows the account, should its limit be raised.
            config.max_consumers = if most <= DEFAULT_CONSUMERS { -1 } else { most as i32 };
        }
        let own = Limit(config.max_bytes).get();
        if own.is_none() && !limits.max_bytes_required {
            return Ok(config);
        }
        let share = match limits.max_storage.get() {
            Some(storage) => self.share_of(storage, &config, percent),
            None => own.unwrap_or(DEFAULT_POOL / 100 * percent),
        };
        if share <= 0 {
            return Err(Error::Other("other streams have reserved all of the NATS account's storage".into()));
        }
        config.max_bytes = own.into_iter().chain(limits.storage_max_stream_bytes.get()).fold(share, i64::min);
        Ok(config)
    }

    fn share_of(&self, storage: i64, new: &Config, percent: i64) -> i64 {
        // A tier counts a stream's bytes once. An account with no tiers counts them for each replica.
        let copies = |stream: &Config| if self.tiers.is_empty() { stream.num_replicas.max(1) as i64 } else { 1 };
        let (mut pool, mut ours) = (storage, 0);
        for stream in self.streams.iter().filter(|stream| stream.name != new.name) {
            let is_in_tier = self.tiers.is_empty() || stream.num_replicas == new.num_replicas;
            if is_in_tier && stream.storage == StorageType::File {
                let reserved = stream.max_bytes.max(0).saturating_mul(copies(stream));
                if is_ours(stream) { ours += reserved } else { pool -= reserved }
            }
        }
        let wanted = (pool / copies(new)).min(MAX_POOL) / 100 * percent;
        wanted.min((pool - ours) / copies(new))
    }

    /// Says what the limits allow, in sentences. An account with no limits gives none.
    pub fn describe(&self) -> Vec<String> {
        let mut lines = Vec::from_iter(self.limits.describe().map(|all| format!("The account allows {all}.")));
        for (name, Tier { limits }) in &self.tiers {
            lines.extend(limits.describe().map(|all| format!("The account's tier {name} allows {all}.")));
        }
        for stream in self.streams.iter().filter(|stream| is_ours(stream) && stream.max_bytes > 0) {
            lines.push(format!("{} may hold {}.", stream.name, size(stream.max_bytes)));
        }
        lines
    }
}

impl Limits {
    fn describe(&self) -> Option<String> {
        let consumers = |most: i64| {
            let nodes = (most - SPARE_CONSUMERS).max(0) / CONSUMERS_PER_NODE;
            format!("{most} consumers on a stream (enough for about {nodes} nodes)")
        };
        let parts = [
            self.max_streams.get().map(|most| format!("{most} streams")),
            self.max_storage.get().map(|most| format!("{} of storage", size(most))),
            self.storage_max_stream_bytes.get().map(|most| format!("a `max_bytes` of up to {}", size(most))),
            self.max_consumers.get().map(consumers),
            self.max_bytes_required.then(|| "only streams with `max_bytes`".into()),
        ];
        Some(Vec::from_iter(parts.into_iter().flatten()).join(", ")).filter(|all| !all.is_empty())
    }
}

fn size(bytes: i64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn stream(name: &str, num_replicas: usize, max_bytes: i64) -> Config {
        Config { name: name.into(), num_replicas, max_bytes, ..Config::default() }
    }

    fn account(info: Value, streams: &[Config]) -> Account {
        Account { streams: streams.into(), ..serde_json::from_value(info).unwrap() }
    }

    #[test]
    fn replicas_count_against_an_account_with_no_tiers_and_only_their_own_tier_otherwise() {
        let limits = json!({"limits": {"max_storage": 9000, "max_bytes_required": true}});
        let others = [stream("a", 3, 500), stream("b", 1, 1500), stream("KV_pillion_state", 3, 100)];
        let bytes = |account: Account| account.fit(stream("PILLION_DESIRED", 3, 0), 25).unwrap().max_bytes;
        assert_eq!(bytes(account(limits.clone(), &others)), 500);
        assert_eq!(bytes(account(json!({"tiers": {"R3": limits}}), &others)), 2125);
    }

    #[test]
    fn a_streams_own_size_is_kept_where_it_fits_and_no_share_is_more_than_is_free() {
        let fitted = |account: Account| account.fit(stream("PILLION_X", 1, 1500), 20).map(|config| config.max_bytes);
        let limited = |streams: &[Config]| account(json!({"limits": {"max_storage": 5000}}), streams);
        assert_eq!(fitted(Account::default()).unwrap(), 1500);
        assert_eq!(fitted(limited(&[])).unwrap(), 1000);
        assert_eq!(fitted(limited(&[stream("PILLION_DESIRED", 1, 4700)])).unwrap(), 300);
        assert!(fitted(limited(&[stream("a", 1, 5000)])).is_err());
    }

    #[test]
    fn a_tier_that_is_missing_or_has_no_storage_allows_no_stream() {
        let tier = |storage: i64| json!({"limits": {"max_storage": storage}});
        let account = account(json!({"tiers": {"R1": tier(-1), "R3": tier(0)}}), &[]);
        assert_eq!([1, 3, 5].map(|replicas| account.allows_replicas(replicas)), [true, false, false]);
    }
}
