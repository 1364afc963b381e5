//! Goes from an image's name to a verdict, downloading as little as it can, and each thing once.

use std::io::{self, BufReader, Read};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use pillion_schemas::kinds::{Digest, Platform, Reference};
use pillion_sys::{Locks, files};
use tokio::sync::{Semaphore, mpsc};

use crate::cache::DigestCache;
use crate::layer::{self, Listing, MAX_INFLATED, MAX_WEIGHT};
use crate::manifest::{Configuration, Descriptor, ImagePlatform, Manifest, describe_platforms};
use crate::programs::{Judge, judge_entry_point, judge_envoy};
use crate::registry::Registry;
use crate::rootfs::{Rootfs, Undecided};
use crate::settings::RegistryArgs;
use crate::verdict::{Error, Finding, Verdict};

const MAX_NESTING: usize = 4;
const LAYER_TIMEOUT: Duration = Duration::from_secs(900);
/// This limit bounds memory, and leaves room for one slow registry beside a quick one.
const LAYERS_AT_ONCE: usize = 4;
/// Listings are cached up to this weight, since images share layers.
const CACHE_WEIGHT: usize = 2 << 20;

/// The inspector keeps its verdicts in this cache. Losing one costs only a download.
pub trait VerdictCache: Send + Sync {
    fn get(&self, name: &str) -> Option<Finding>;
    fn put(&self, name: &str, finding: Option<Finding>);
}

/// A command that runs once needs no cache.
impl VerdictCache for () {
    fn get(&self, _: &str) -> Option<Finding> {
        None
    }

    fn put(&self, _: &str, _: Option<Finding>) {}
}

pub struct Inspector {
    registry: Registry,
    judge: Judge,
    verdicts: Arc<dyn VerdictCache>,
    /// There is a lock for each verdict and each layer, so that only one of many callers downloads it.
    locks: Locks,
    downloads: Semaphore,
    listings: DigestCache<Listing>,
}

fn verdict_name(digest: &Digest, platform: &Platform) -> String {
    format!("{}.{}", digest.hex(), platform.as_str().replace('/', "-"))
}

fn tag_name(image: &Reference, platform: &Platform) -> String {
    format!("tag.{}", pillion_sys::sha256(format!("{image} {platform}").as_bytes()))
}

impl Inspector {
    /// Makes an inspector for images that hold no Envoy, such as a pause image.
    pub fn of_entry_points(args: RegistryArgs) -> Self {
        Self { judge: judge_entry_point, ..Self::new(args, Arc::new(())) }
    }

    pub fn new(args: RegistryArgs, verdicts: Arc<dyn VerdictCache>) -> Self {
        Self {
            registry: Registry::new(args),
            judge: judge_envoy,
            verdicts,
            locks: Locks::default(),
            downloads: Semaphore::new(LAYERS_AT_ONCE),
            listings: DigestCache::new(CACHE_WEIGHT),
        }
    }

    pub fn settings(&self) -> &RegistryArgs {
        &self.registry.args
    }

    /// Lists those tags of the image's repository that could hold a version.
    pub async fn tags(&self, image: &Reference) -> Result<Vec<String>, Error> {
        self.registry.tags(image).await
    }

    /// Returns a cached verdict, without asking a registry.
    pub fn cached_verdict(&self, digest: &Digest, platform: &Platform) -> Option<Verdict> {
        self.verdicts.get(&verdict_name(digest, platform)).map(|finding| finding.verdict)
    }

    /// Returns what the name pointed at when the registry could last be read.
    pub fn last_known(&self, image: &Reference, platform: &Platform) -> Option<Finding> {
        self.verdicts.get(&tag_name(image, platform))
    }

    /// Finds what the name points at now, and the verdict on that. With a cached verdict, this costs one HEAD.
    pub async fn check(&self, image: &Reference, platform: &Platform) -> Result<Finding, Error> {
        let name = tag_name(image, platform);
        let _lock = self.locks.lock(&name).await;
        let found = async {
            let digest = self.registry.digest(image).await?;
            Ok(Finding { verdict: self.verdict(image, &digest, platform, MAX_NESTING).await?, digest })
        };
        let found = found.await;
        if !matches!(found, Err(Error::Unknown(_))) {
            self.verdicts.put(&name, found.clone().ok());
        }
        found
    }

    /// A verdict is cached for an index and for the image in it, so a new index with the same image costs no layer.
    async fn verdict(
        &self,
        image: &Reference,
        digest: &Digest,
        platform: &Platform,
        nesting: usize,
    ) -> Result<Verdict, Error> {
        let (name, node) = (verdict_name(digest, platform), ImagePlatform::from(platform));
        let _lock = self.locks.lock(&name).await;
        if let Some(known) = self.verdicts.get(&name) {
            return Ok(known.verdict);
        }
        let verdict = match self.registry.json(image, "manifests", digest).await? {
            Manifest::Index { .. } if nesting == 0 => return Err(Error::costly("its indexes are nested too deeply")),
            Manifest::Index { manifests } => {
                let mut verdict =
                    Verdict::Bad(format!("it is built for {}, not {platform}", describe_platforms(&manifests)));
                for entry in node.choose(&manifests) {
                    verdict = Box::pin(self.verdict(image, &entry.digest, platform, nesting - 1)).await?;
                    if verdict == Verdict::Good {
                        break;
                    }
                }
                verdict
            }
            Manifest::Image { config, layers } => {
                self.inspect(image, &config, &layers, &node).await.map_err(|error| match error {
                    // The image is there, and a mirror may still be fetching its parts.
                    Error::Missing => Error::unknown(format!("{} lacks one of the image's blobs", image.host)),
                    unknown => unknown,
                })?
            }
        };
        let verdict = match verdict {
            Verdict::Bad(why) => Verdict::Bad(pillion_schemas::text::one_line(&why, 200)),
            good => good,
        };
        self.verdicts.put(&name, Some(Finding { digest: digest.clone(), verdict: verdict.clone() }));
        Ok(verdict)
    }

    async fn inspect(
        &self,
        image: &Reference,
        config: &Descriptor,
        layers: &[Descriptor],
        node: &ImagePlatform,
    ) -> Result<Verdict, Error> {
        let Configuration { platform, config: run } = self.registry.json(image, "blobs", &config.digest).await?;
        if !node.runs(&platform) {
            return Ok(Verdict::Bad(format!("it is built for {platform}, not {node}")));
        }
        let run = run.unwrap_or_default();
        let (mut unread, mut read) = (layers.iter().rev(), Vec::<Arc<Listing>>::new());
        loop {
            match (self.judge)(&Rootfs::new(&read, unread.len() == 0), &run, &node.architecture) {
                Ok(verdict) => return Ok(verdict),
                Err(Undecided::Unreadable(why)) => return Err(Error::costly(why)),
                Err(Undecided::TooManySteps) => {
                    return Err(Error::costly("its links and PATH take too many steps to follow"));
                }
                Err(Undecided::ReadMore) => {}
            }
            let weight: usize = read.iter().map(|listing| listing.weight()).sum();
            match unread.next() {
                Some(layer) if weight <= MAX_WEIGHT => read.push(self.listing(image, layer).await?),
                _ => return Err(Error::costly("the image holds too many files")),
            }
        }
    }

    async fn listing(&self, image: &Reference, layer: &Descriptor) -> Result<Arc<Listing>, Error> {
        let _lock = self.locks.lock(layer.digest.as_str()).await;
        if let Some(known) = self.listings.get(&layer.digest) {
            return Ok(known);
        }
        let _permit = self.downloads.acquire().await;
        let streamed = tokio::time::timeout(LAYER_TIMEOUT, self.stream(image, layer)).await;
        let listing =
            streamed.map_err(|_| Error::costly(format!("{} takes too long to send a layer", image.host)))??;
        Ok(self.listings.insert(&layer.digest, listing.weight() + 1024, listing))
    }

    /// Hashes on this thread while another inflates. Nothing counts until the whole layer's digest is right.
    async fn stream(&self, image: &Reference, layer: &Descriptor) -> Result<Listing, Error> {
        let unusable =
            |why: &str| Error::costly(format!("the layer {} cannot be read: {why}", &layer.digest.hex()[..12]));
        if layer.size > MAX_INFLATED {
            return Err(unusable("it is over the limit of 2 GiB"));
        }
        let mut response = self.registry.get(image, &format!("blobs/{}", layer.digest)).await?;
        let (chunks, incoming) = mpsc::channel(4);
        let list = async {
            let reader = BufReader::with_capacity(64 << 10, ChunkReader { incoming, current: Bytes::new() });
            files::blocking(|| layer::list(reader)).await.map_err(|error| unusable(&error.to_string()))
        };
        let download = async move {
            let (mut hash, mut size) = (ring::digest::Context::new(&ring::digest::SHA256), 0);
            while let Some(chunk) = response.chunk().await.map_err(|_| unusable("the download broke off"))? {
                size += chunk.len() as u64;
                if size > layer.size {
                    return Err(unusable("it is longer than its manifest says"));
                }
                // The lister stops at the tar's end, and the rest is only hashed.
                let _ = chunks.send(chunk.clone()).await;
                hash.update(&chunk);
            }
            if hex::encode(hash.finish()) != layer.digest.hex() {
                return Err(unusable("its digest is wrong"));
            }
            Ok(())
        };
        tokio::try_join!(biased; download, list).map(|((), listing)| listing)
    }
}

/// The tar reader blocks, so it reads a download through a channel.
struct ChunkReader {
    incoming: mpsc::Receiver<Bytes>,
    current: Bytes,
}

impl Read for ChunkReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(chunk) = self.incoming.blocking_recv() else { return Ok(0) };
            self.current = chunk;
        }
        let count = self.current.as_ref().read(buffer)?;
        self.current.advance(count);
        Ok(count)
    }
}
