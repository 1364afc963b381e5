//! Makes the two EC2 calls, and signs, pages and retries them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqsign_aws_v4::{Credential, DefaultCredentialProvider, RequestSigner};
use reqsign_core::{OsEnv, Signer};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::table::CpuSpec;

#[derive(clap::Args)]
#[command(next_help_heading = "AWS")]
pub(crate) struct AwsArgs {
    /// The region to ask for the list of regions [default: AWS_DEFAULT_REGION, or us-east-1]
    #[arg(long, env = "AWS_REGION")]
    region: Option<String>,
    /// Send every request here [default: AWS_ENDPOINT_URL, or each region's own]
    #[arg(long, env = "AWS_ENDPOINT_URL_EC2", value_name = "URL")]
    endpoint_url: Option<String>,
    /// Tries for a request that is throttled or fails in passing
    #[arg(long, env = "AWS_MAX_ATTEMPTS", value_name = "N", default_value = "10")]
    max_attempts: u32,
}

fn or_variable(given: &Option<String>, name: &str) -> Option<String> {
    given.clone().into_iter().chain(std::env::var(name)).find(|value| !value.is_empty())
}

impl AwsArgs {
    pub(crate) fn endpoint(&self) -> Option<String> {
        or_variable(&self.endpoint_url, "AWS_ENDPOINT_URL")
    }
}

#[derive(Deserialize)]
pub(crate) struct Region {
    #[serde(rename = "regionName")]
    pub(crate) name: String,
    #[serde(rename = "regionEndpoint")]
    host: String,
    #[serde(rename = "optInStatus", default)]
    opt_in: String,
}

#[derive(Deserialize)]
struct Items<T> {
    #[serde(default = "Vec::new")]
    item: Vec<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Regions {
    region_info: Items<Region>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    instance_type_set: Items<InstanceType>,
    next_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct InstanceType {
    instance_type: String,
    v_cpu_info: Option<VCpus>,
    processor_info: Option<Processor>,
}

#[derive(Deserialize)]
struct VCpus {
    #[serde(rename = "defaultVCpus")]
    count: Option<u32>,
}

#[derive(Deserialize)]
struct Processor {
    #[serde(rename = "sustainedClockSpeedInGhz")]
    ghz: Option<f64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ErrorResponse {
    errors: Errors,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Errors {
    error: Vec<ApiError>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ApiError {
    code: String,
    message: String,
}

enum Failure {
    Transient(anyhow::Error),
    Permanent(anyhow::Error),
}

pub(crate) struct Api {
    http: reqwest::Client,
    context: reqsign_core::Context,
    home: String,
    endpoint: Option<String>,
    max_attempts: u32,
}

impl Api {
    pub(crate) fn new(args: &AwsArgs) -> anyhow::Result<Self> {
        pillion_tls::install_provider();
        let http = reqwest::Client::builder()
            .timeout(Duration::from_secs(120))
            .redirect(reqwest::redirect::Policy::none())
            .build()?;
        let context = reqsign_core::Context::new()
            .with_env(OsEnv)
            .with_file_read(reqsign_file_read_tokio::TokioFileRead)
            .with_http_send(reqsign_http_send_reqwest::ReqwestHttpSend::new(http.clone()));
        let home = or_variable(&args.region, "AWS_DEFAULT_REGION").unwrap_or_else(|| "us-east-1".into());
        Ok(Self { http, context, home, endpoint: args.endpoint(), max_attempts: args.max_attempts })
    }

    /// Lists the account's enabled regions.
    pub(crate) async fn regions(&self) -> anyhow::Result<Vec<Region>> {
        let domain = if self.home.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let home =
            Region { name: self.home.clone(), host: format!("ec2.{}.{domain}", self.home), opt_in: String::new() };
        let all: Regions = self.call(&home, &self.signer(&home), "DescribeRegions&AllRegions=false").await?;
        Ok(all.region_info.item.into_iter().filter(|region| region.opt_in != "not-opted-in").collect())
    }

    pub(crate) async fn instance_types(&self, region: &Region) -> anyhow::Result<BTreeMap<String, CpuSpec>> {
        let signer = self.signer(region);
        let mut types = BTreeMap::new();
        let mut tokens = BTreeSet::new();
        let mut more = String::new();
        loop {
            let page: Page = self.call(region, &signer, &format!("DescribeInstanceTypes&MaxResults=100{more}")).await?;
            for InstanceType { instance_type: name, v_cpu_info, processor_info } in page.instance_type_set.item {
                ensure!(
                    !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b".-".contains(&b)),
                    "{name:?} is no type's name"
                );
                // The speed is rounded, since 2.3 times 1000 can come out just under 2300.
                let mhz = processor_info.and_then(|info| info.ghz).map(|ghz| (ghz * 1000.0).round() as u32);
                let vcpus = v_cpu_info.and_then(|info| info.count);
                types
                    .insert(name, CpuSpec { vcpus: vcpus.filter(|count| *count > 0), mhz: mhz.filter(|mhz| *mhz > 0) });
            }
            let Some(token) = page.next_token.filter(|token| !token.is_empty()) else { return Ok(types) };
            more = format!("&NextToken={}", utf8_percent_encode(&token, NON_ALPHANUMERIC));
            ensure!(tokens.insert(token), "its pages go round in a circle");
        }
    }

    fn signer(&self, region: &Region) -> Signer<Credential> {
        // These two providers would call a metadata address whenever credentials are missing.
        let credentials = DefaultCredentialProvider::builder().no_imds().no_ecs().build();
        Signer::new(self.context.clone(), credentials, RequestSigner::new("ec2", &region.name))
    }

    async fn call<T: DeserializeOwned>(
        &self,
        region: &Region,
        signer: &Signer<Credential>,
        action: &str,
    ) -> anyhow::Result<T> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            match self.attempt(region, signer, action).await {
                Ok(text) => return quick_xml::de::from_str(&text).context("the answer cannot be read"),
                Err(Failure::Permanent(error)) => return Err(error),
                Err(Failure::Transient(error)) if attempts >= self.max_attempts => {
                    return Err(error.context(format!("after {attempts} tries")));
                }
                Err(Failure::Transient(_)) => {}
            }
            let ceiling = 100 << attempts.min(8);
            tokio::time::sleep(Duration::from_millis(fastrand::u64(ceiling / 2..=ceiling))).await;
        }
    }

    /// Each attempt is signed anew, since a signature ages.
    async fn attempt(&self, region: &Region, signer: &Signer<Credential>, action: &str) -> Result<String, Failure> {
        let body = format!("Action={action}&Version=2016-11-15");
        let request = async {
            let (mut head, ()) =
                http::Request::post(self.endpoint.clone().unwrap_or_else(|| format!("https://{}/", region.host)))
                    .header("content-type", "application/x-www-form-urlencoded")
                    // Without this header, the signature would not cover the body, and EC2 would refuse it.
                    .header("x-amz-content-sha256", pillion_sys::sha256(body.as_bytes()))
                    .body(())?
                    .into_parts();
            signer
                .sign(&mut head, None)
                .await
                .context("no AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE")?;
            anyhow::Ok(reqwest::Request::try_from(http::Request::from_parts(head, body))?)
        };
        let transient = |error: reqwest::Error| Failure::Transient(error.into());
        let response = self.http.execute(request.await.map_err(Failure::Permanent)?).await.map_err(transient)?;
        let (status, text) = (response.status(), response.text().await.map_err(transient)?);
        if status.is_success() {
            return Ok(text);
        }
        let refusal = quick_xml::de::from_str::<ErrorResponse>(&text).ok();
        let (error, is_throttled) = match refusal.as_ref().and_then(|refusal| refusal.errors.error.first()) {
            Some(ApiError { code, message }) => {
                (anyhow!("{code}: {message}"), code == "RequestLimitExceeded" || code.contains("Throttl"))
            }
            None => (anyhow!("EC2 answered {status}"), false),
        };
        let is_transient = is_throttled || status.is_server_error() || status.as_u16() == 429;
        Err(if is_transient { Failure::Transient(error) } else { Failure::Permanent(error) })
    }
}
