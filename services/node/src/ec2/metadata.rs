//! A client for EC2's instance metadata, which speaks IMDSv2 only.

use std::time::Duration;

use pillion_sys::UsageError;
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, Url};

const TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct MetadataClient {
    client: Client,
    base: String,
}

impl MetadataClient {
    pub(super) fn new(endpoint: &str) -> anyhow::Result<Self> {
        let url = Url::parse(endpoint).ok().filter(|url| url.scheme() == "http");
        let url = url.ok_or_else(|| UsageError("--ec2-metadata-endpoint must be an http:// URL".into()))?;
        pillion_tls::install_provider();
        // The endpoint is link-local and plain HTTP, so a proxy, a redirect and CAs are all out of place.
        let client = Client::builder().no_proxy().redirect(Policy::none()).tls_certs_only([]).timeout(TIMEOUT);
        Ok(Self { client: client.build()?, base: format!("{}/latest", url.as_str().trim_end_matches('/')) })
    }

    pub(super) async fn type_and_region(&self) -> Result<(String, String), String> {
        let session = self.client.put(format!("{}/api/token", self.base));
        let token = text(session.header("X-aws-ec2-metadata-token-ttl-seconds", 60)).await?;
        let item = async |path| {
            let request = self.client.get(format!("{}/meta-data/{path}", self.base));
            let value = text(request.header("X-aws-ec2-metadata-token", &token)).await?;
            let is_plain = value.bytes().all(|b| b.is_ascii_alphanumeric() || b".-".contains(&b));
            let makes_sense = is_plain && (1..=64).contains(&value.len());
            if makes_sense { Ok(value) } else { Err(format!("its {path} makes no sense")) }
        };
        Ok((item("instance-type").await?, item("placement/region").await?))
    }
}

async fn text(request: RequestBuilder) -> Result<String, String> {
    let answer = async { request.send().await?.error_for_status()?.text().await };
    answer.await.map(|text| text.trim().into()).map_err(|error| match error.status() {
        Some(status) => format!("it answered {status}"),
        None if error.is_timeout() => {
            "it timed out; in a container, raise the instance's metadata hop limit to 2".into()
        }
        None => "it cannot be reached".into(),
    })
}
