//! From an image's name to a verdict, downloading as little as it can, and each thing once.

use std::io::{self, BufRead, Read};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use pillion_schemas::kinds::{Digest, Platform, Reference};
use pillion_sys::Locks;
use tokio::sync::{Semaphore, mpsc};

use crate::cache::Cache;
use crate::layer::{self, Listing, MAX_INFLATED, MAX_WEIGHT};
use crate::manifest::{Configuration, Descriptor, Label, Manifest, offered};
use crate::programs::{Judge, judge_entry_point, judge_envoy};
use crate::registry::Registry;
use crate::rootfs::{Rootfs, Unsettled};
use crate::{Error, Finding, RegistryArgs, Verdict};

const MAX_NESTING: usize = 4;
const LAYER_TIMEOUT: Duration = Duration::from_secs(900);
/// It bounds memory, and leaves room for one slow registry beside a quick one.
const LAYERS_AT_ONCE: usize = 4;
/// Of listings that are kept, since images share layers.
const CACHE_WEIGHT: usize = 2 << 20;

/// Where verdicts are kept. Losing one costs only a download.
pub trait Verdicts: Sync {
    fn get(&self, name: &str) -> Option<Finding>;
    fn put(&self, name: &str, finding: Option<&Finding>) -> impl Future<Output = ()> + Send;
}

/// Keeps none.
impl Verdicts for () {
    fn get(&self, _: &str) -> Option<Finding> {
        None
    }

    async fn put(&self, _: &str, _: Option<&Finding>) {}
}

pub struct Inspector<V> {
    registry: Registry,
    judge: Judge,
    verdicts: V,
    /// By verdict's name or layer's digest, so that of many who ask, one downloads.
    locks: Locks,
    downloads: Semaphore,
    listings: Cache<Listing>,
}

fn verdict_name(digest: &Digest, platform: &Platform) -> String {
    format!("{}.{}", digest.hex(), platform.as_str().replace('/', "-"))
}

fn tag_name(image: &Reference, platform: &Platform) -> String {
    format!("tag.{}", pillion_sys::sha256(format!("{image} {platform}").as_bytes()))
}

impl Inspector<()> {
    /// For images that hold no Envoy, such as a pause image.
    pub fn of_entry_points(args: RegistryArgs) -> Self {
        Self { judge: judge_entry_point, ..Self::new(args, ()) }
    }
}

impl<V: Verdicts> Inspector<V> {
    pub fn new(args: RegistryArgs, verdicts: V) -> Self {
        Self {
            registry: Registry::new(args),
            judge: judge_envoy,
            verdicts,
            locks: Locks::default(),
            downloads: Semaphore::new(LAYERS_AT_ONCE),
            listings: Cache::new(CACHE_WEIGHT),
        }
    }

    pub fn settings(&self) -> &RegistryArgs {
        &self.registry.args
    }

    /// The tags of the image's repository that could hold a version.
    pub async fn tags(&self, image: &Reference) -> Result<Vec<String>, Error> {
        self.registry.tags(image).await
    }

    /// A verdict that needs no registry.
    pub fn remembered(&self, digest: &Digest, platform: &Platform) -> Option<Verdict> {
        self.verdicts.get(&verdict_name(digest, platform)).map(|finding| finding.verdict)
    }

    /// What the name pointed at when the registry could last be read.
    pub fn last_known(&self, image: &Reference, platform: &Platform) -> Option<Finding> {
        self.verdicts.get(&tag_name(image, platform))
    }

    /// What the name points at now, and the verdict on that. For a digest that is known, this is one HEAD.
    pub async fn check(&self, image: &Reference, platform: &Platform) -> Result<Finding, Error> {
        let name = tag_name(image, platform);
        let _alone = self.locks.lock(&name).await;
        let found = async {
            let digest = self.registry.digest(image).await?;
            Ok(Finding { verdict: self.verdict(image, &digest, platform, MAX_NESTING).await?, digest })
        };
        let found = found.await;
        if !matches!(found, Err(Error::Unknown(_))) {
            self.verdicts.put(&name, found.as_ref().ok()).await;
        }
        found
    }

    /// It is kept for an index and for the image in it, so a new index with the same image costs no layer.
    async fn verdict(
        &self,
        image: &Reference,
        digest: &Digest,
        platform: &Platform,
        nesting: usize,
    ) -> Result<Verdict, Error> {
        let (name, node) = (verdict_name(digest, platform), Label::from(platform));
        let _alone = self.locks.lock(&name).await;
        if let Some(known) = self.verdicts.get(&name) {
            return Ok(known.verdict);
        }
        let verdict = match self.registry.json(image, "manifests", digest).await? {
            Manifest::Index { .. } if nesting == 0 => return Err(Error::costly("its indexes are nested too deeply")),
            Manifest::Index { manifests } => {
                let mut verdict = Verdict::Bad(format!("it is built for {}, not {platform}", offered(&manifests)));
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
        self.verdicts.put(&name, Some(&Finding { digest: digest.clone(), verdict: verdict.clone() })).await;
        Ok(verdict)
    }

    async fn inspect(
        &self,
        image: &Reference,
        config: &Descriptor,
        layers: &[Descriptor],
        node: &Label,
    ) -> Result<Verdict, Error> {
        let Configuration { platform, config: launch } = self.registry.json(image, "blobs", &config.digest).await?;
        if !node.runs(&platform) {
            return Ok(Verdict::Bad(format!("it is built for {platform}, not {node}")));
        }
        let (launch, mut unread, mut read) = (launch.unwrap_or_default(), layers.iter().rev(), Vec::new());
        loop {
            match (self.judge)(&Rootfs::new(&read, unread.len() == 0), &launch, &node.architecture) {
                Ok(verdict) => return verdict,
                Err(Unsettled::TooTangled) => {
                    return Err(Error::costly("its links and PATH take too many steps to follow"));
                }
                Err(Unsettled::ReadMore) => {}
            }
            match unread.next().filter(|_| read.iter().map(|listing| listing.weight()).sum::<usize>() <= MAX_WEIGHT) {
                Some(layer) => read.push(self.listing(image, layer).await?),
                None => return Err(Error::costly("the image holds too many files")),
            }
        }
    }

    async fn listing(&self, image: &Reference, layer: &Descriptor) -> Result<Arc<Listing>, Error> {
        let _alone = self.locks.lock(layer.digest.as_str()).await;
        if let Some(known) = self.listings.get(&layer.digest) {
            return Ok(known);
        }
        let _turn = self.downloads.acquire().await;
        let streamed = tokio::time::timeout(LAYER_TIMEOUT, self.stream(image, layer)).await;
        let listing =
            streamed.map_err(|_| Error::costly(format!("{} takes too long to send a layer", image.host)))??;
        Ok(self.listings.insert(&layer.digest, listing.weight() + 1024, listing))
    }

    /// Hashes on this thread while another inflates. Nothing counts until the whole layer's digest is right.
    async fn stream(&self, image: &Reference, layer: &Descriptor) -> Result<Listing, Error> {
        let unusable =
            |why: String| Error::costly(format!("the layer {} cannot be read: {why}", &layer.digest.hex()[..12]));
        if layer.size > MAX_INFLATED {
            return Err(unusable("it is over the limit of 2 GiB".into()));
        }
        let mut response = self.registry.get(image, &format!("blobs/{}", layer.digest)).await?;
        let (chunks, incoming) = mpsc::channel(4);
        let list = async {
            let listed =
                pillion_sys::files::blocking(move || layer::list(Chunks { incoming, current: Bytes::new() })).await;
            listed.map_err(|error| unusable(error.to_string()))
        };
        let download = async move {
            let (mut hash, mut size) = (ring::digest::Context::new(&ring::digest::SHA256), 0);
            while let Some(chunk) = response.chunk().await.map_err(|_| unusable("the download broke off".into()))? {
                size += chunk.len() as u64;
                if size > layer.size {
                    return Err(unusable("it is longer than its manifest says".into()));
                }
                // The lister stops at the tar's end, and the rest is only hashed.
                let _ = chunks.send(chunk.clone()).await;
                hash.update(&chunk);
            }
            if hex::encode(hash.finish()) == layer.digest.hex() {
                Ok(())
            } else {
                Err(unusable("its digest is wrong".into()))
            }
        };
        tokio::try_join!(biased; download, list).map(|((), listing)| listing)
    }
}

/// A download, as a blocking reader.
struct Chunks {
    incoming: mpsc::Receiver<Bytes>,
    current: Bytes,
}

impl BufRead for Chunks {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.current.is_empty()
            && let Some(chunk) = self.incoming.blocking_recv()
        {
            self.current = chunk;
        }
        Ok(&self.current)
    }

    fn consume(&mut self, count: usize) {
        self.current.advance(count);
    }
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
