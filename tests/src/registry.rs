//! A real registry, and pushing to it.

use std::path::PathBuf;

use pillion_local::provision::REGISTRY;
use pillion_local::{Port, Process, command};
use serde_json::{Value, json};

use crate::images::Image;
use crate::{FaultProxy, Service, World, program};

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", pillion_sys::sha256(bytes))
}

pub struct Registry {
    /// Its address is the registry's name in images.
    pub proxy: FaultProxy,
    /// Push blobs and manifests as Docker's types, not OCI's.
    pub docker_types: bool,
    store: PathBuf,
    http: reqwest::Client,
    port: Port,
    _process: Process,
}

impl Registry {
    pub async fn start(world: &World) -> Self {
        Self::start_with(world, json!({})).await
    }

    /// All of a world's registries share their store, so one with a login can serve what was pushed to one without.
    pub async fn start_with(world: &World, config: Value) -> Self {
        Self::start_in(world, world.path("registry"), config).await
    }

    /// Starts a pull-through cache of this registry. The cache has a store of its own, which is empty at first.
    pub async fn cache(&self, world: &World) -> Self {
        let config = json!({"proxy": {"remoteurl": format!("http://{}", self.host())}});
        Self::start_in(world, world.path("registry-cache"), config).await
    }

    async fn start_in(world: &World, store: PathBuf, mut config: Value) -> Self {
        let port = Port::reserve().unwrap();
        (config["version"], config["log"]) = ("0.1".into(), json!({"level": "error", "accesslog": {"disabled": true}}));
        (config["storage"], config["http"]["addr"]) =
            (json!({"filesystem": {"rootdirectory": store}}), port.address().to_string().into());
        let file = world.path(&format!("registry-{}.yml", port.number));
        std::fs::write(&file, config.to_string()).unwrap();
        let mut server = command(program(&REGISTRY));
        server.arg("serve").arg(file);
        let mut process = Process::start("registry", server, world.directory()).unwrap();
        process.wait_until(async || tokio::net::TcpStream::connect(port.address()).await.is_ok()).await.unwrap();
        pillion_tls::install_provider();
        let http = reqwest::Client::builder().tls_certs_only([]).no_proxy().build().unwrap();
        Self { proxy: FaultProxy::tcp(port.address()).await, docker_types: false, store, http, port, _process: process }
    }

    pub fn host(&self) -> &str {
        &self.proxy.address
    }

    /// Past the proxy.
    pub fn direct(&self) -> String {
        self.port.address().to_string()
    }

    /// A resolver for which this registry stands in for Docker Hub.
    pub fn resolver(&self, world: &World) -> Service {
        let resolver =
            world.service("resolver", &["resolver"]).with("PILLION_MIRROR", format!("docker.io={}", self.host()));
        resolver.with("PILLION_PLAIN_HTTP", self.host()).with("PILLION_RECHECK", "100ms")
    }

    /// Returns the tags that the registry lists for the repository.
    pub async fn tags(&self, repository: &str) -> Value {
        let listed = Self::send(self.http.get(format!("http://{}/v2/{repository}/tags/list", self.direct()))).await;
        serde_json::from_slice::<Value>(&listed.bytes().await.unwrap()).unwrap()["tags"].take()
    }

    /// How often the blob has been asked for, through the proxy.
    pub fn downloads(&self, blob: &[u8]) -> usize {
        self.proxy.count(&format!("/blobs/{} ", digest(blob)))
    }

    /// Changes a stored blob behind the registry's back.
    pub fn corrupt(&self, blob: &[u8], with: &[u8]) {
        let hex = pillion_sys::sha256(blob);
        std::fs::write(self.store.join(format!("docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2])), with)
            .unwrap();
    }

    async fn send(request: reqwest::RequestBuilder) -> reqwest::Response {
        let response = request.send().await.unwrap();
        assert!(response.status().is_success(), "{}", response.text().await.unwrap());
        response
    }

    async fn blob(&self, repository: &str, media_type: &str, bytes: &[u8]) -> Value {
        let begun =
            Self::send(self.http.post(format!("http://{}/v2/{repository}/blobs/uploads/", self.direct()))).await;
        let url = format!("{}&digest={}", begun.headers()["location"].to_str().unwrap(), digest(bytes));
        Self::send(self.http.put(url).body(bytes.to_vec())).await;
        json!({"mediaType": media_type, "digest": digest(bytes), "size": bytes.len()})
    }

    fn media_type(&self, oci: &str, docker: &str) -> String {
        if self.docker_types {
            format!("application/vnd.docker.{docker}")
        } else {
            format!("application/vnd.oci.image.{oci}")
        }
    }

    /// `name` is `repository:tag`, or only the repository. Returns the descriptor.
    async fn manifest(&self, name: &str, media_type: String, mut manifest: Value) -> Value {
        (manifest["schemaVersion"], manifest["mediaType"]) = (2.into(), media_type.as_str().into());
        let text = manifest.to_string();
        let digest = digest(text.as_bytes());
        let (repository, tag) = name.split_once(':').unwrap_or((name, &digest));
        let request = self.http.put(format!("http://{}/v2/{repository}/manifests/{tag}", self.direct()));
        Self::send(request.header("content-type", &media_type).body(text.clone())).await;
        json!({"mediaType": media_type, "digest": digest, "size": text.len()})
    }

    /// Pushes an image with no index. Returns its descriptor, with its platform.
    pub async fn push_image(&self, name: &str, image: &Image) -> Value {
        let (repository, mut layers) = (name.split(':').next().unwrap(), Vec::new());
        for layer in &image.layers {
            let suffix = [(0x1f, "+gzip"), (0x28, "+zstd")]
                .into_iter()
                .find(|(first, _)| layer[0] == *first)
                .map_or("", |(_, suffix)| suffix);
            layers.push(
                self.blob(
                    repository,
                    &self.media_type(&format!("layer.v1.tar{suffix}"), "image.rootfs.diff.tar.gzip"),
                    layer,
                )
                .await,
            );
        }
        let mut config = image.label();
        config["config"] = image.config.clone();
        // Docker checks these, which are right only for layers that are not compressed.
        config["rootfs"] =
            json!({"type": "layers", "diff_ids": Vec::from_iter(image.layers.iter().map(|layer| digest(layer)))});
        let config = self
            .blob(
                repository,
                &self.media_type("config.v1+json", "container.image.v1+json"),
                config.to_string().as_bytes(),
            )
            .await;
        let media_type = self.media_type("manifest.v1+json", "distribution.manifest.v2+json");
        let mut descriptor = self.manifest(name, media_type, json!({"config": config, "layers": layers})).await;
        descriptor["platform"] = image.label();
        descriptor
    }

    pub async fn push_index(&self, name: &str, entries: &[Value]) -> Value {
        self.manifest(
            name,
            self.media_type("index.v1+json", "distribution.manifest.list.v2+json"),
            json!({"manifests": entries}),
        )
        .await
    }

    /// Pushes images under one index. Returns the pinned name.
    pub async fn push(&self, name: &str, images: &[Image]) -> String {
        let mut entries = Vec::new();
        for image in images {
            entries.push(self.push_image(name.split(':').next().unwrap(), image).await);
        }
        format!("{}/{name}@{}", self.host(), self.push_index(name, &entries).await["digest"].as_str().unwrap())
    }

    /// A release for amd64 and arm64, whose arm64 image holds programs for `on_arm64`.
    pub async fn release(&self, repository: &str, version: &str, on_arm64: &str) -> String {
        let images =
            [Image::standard("linux/amd64", "amd64", version), Image::standard("linux/arm64", on_arm64, version)];
        self.push(&format!("{repository}:v{version}"), &images).await
    }
}
