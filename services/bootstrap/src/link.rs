//! How Envoy reaches the agent, and the proof that it will get in.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use pillion_consul::{Agent, Certificate, Consul, GrpcTls, Knock, Registration, is_older, optional_path};
use pillion_runtime::files;
use pillion_schemas::kinds::proxy::{ProxySpec, Xds, XdsAddress};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Warning};

#[derive(clap::Args)]
#[command(next_help_heading = "Consul's gRPC port")]
pub(crate) struct GrpcArgs {
    /// Where Envoy reaches it: HOST:PORT, https://HOST:PORT or unix:///PATH [default: ask the agent]
    #[arg(long, env = "CONSUL_GRPC_ADDR", value_name = "ADDR", value_parser = GrpcAddr::parse)]
    grpc_addr: Option<GrpcAddr>,
    /// Its CA, if it speaks TLS [default: --ca-file or --ca-path]
    #[arg(long, env = "CONSUL_GRPC_CACERT", value_name = "FILE", value_parser = optional_path)]
    grpc_ca_file: Option<PathBuf>,
    /// Directory of such CAs
    #[arg(long, env = "CONSUL_GRPC_CAPATH", value_name = "DIR", value_parser = optional_path)]
    grpc_ca_path: Option<PathBuf>,
}

#[derive(Clone)]
enum GrpcAddr {
    /// An empty variable.
    Unset,
    Fixed(XdsAddress),
    /// Envoy's static cluster takes no names, so it is looked up for each bootstrap.
    Named {
        host: String,
        port: u16,
        tls: bool,
    },
}

impl GrpcAddr {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let named = || {
            let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
            let (host, port) = rest.split_once(':').filter(|_| matches!(scheme, "http" | "https"))?;
            let plain = !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
            plain.then_some(Self::Named { host: host.into(), port: port.parse().ok()?, tls: scheme == "https" })
        };
        let parsed =
            if text.is_empty() { Some(Self::Unset) } else { text.parse().ok().map(Self::Fixed).or_else(named) };
        parsed.ok_or("expected HOST:PORT, https://HOST:PORT or unix:///PATH")
    }

    async fn resolve(&self) -> Result<Option<XdsAddress>, Fault> {
        let (host, port, tls) = match self {
            Self::Unset => return Ok(None),
            Self::Fixed(address) => return Ok(Some(address.clone())),
            Self::Named { host, port, tls } => (host, *port, *tls),
        };
        let found = tokio::time::timeout(Duration::from_secs(5), tokio::net::lookup_host((host.as_str(), port))).await;
        // The least, so that a name with several addresses gives the same file each time.
        let address = found.ok().and_then(|found| found.ok()?.min());
        let unknown = || Fault::awaited(Reason::GrpcUnreachable, format!("the name {} does not resolve", quote(host)));
        Ok(Some(XdsAddress::Tcp { address: address.ok_or_else(unknown)?, tls }))
    }
}

/// Where the gRPC port is.
#[derive(Clone)]
pub(crate) struct Route {
    pub(crate) address: XdsAddress,
    /// Only if it had to be asked.
    pub(crate) agent: Option<Agent>,
}

impl Route {
    /// The port that Consul's own command gives a gateway that names none.
    pub(crate) fn gateway_port(&self) -> u16 {
        if self.agent.as_ref().is_some_and(|agent| is_older(&agent.version, [1, 9, 0])) { 443 } else { 8443 }
    }
}

/// A way in that has been seen to work.
#[derive(Clone)]
pub(crate) struct Link {
    pub(crate) route: Route,
    pub(crate) tls: Option<GrpcTls>,
    pub(crate) xds: Xds,
    pub(crate) certificates: Vec<Certificate>,
}

/// The service that a proxy stands for: the one behind a sidecar, or a gateway itself.
pub(crate) fn service_of(proxy: &Registration) -> &str {
    let behind = proxy.proxy.as_ref().map(|details| details.destination_service_name.as_str());
    behind.filter(|name| !name.is_empty()).unwrap_or(&proxy.name)
}

pub(crate) fn as_proxy<'a>(id: &str, found: Option<&'a Registration>) -> Result<&'a Registration, Fault> {
    match found {
        Some(found) if found.proxy.is_some() => Ok(found),
        Some(_) => Err(Fault::stalled(
            Reason::NotAProxy,
            format!("the service {} is neither a proxy nor a gateway", quote(id)),
        )),
        None => Err(Fault::awaited(
            Reason::ProxyNotRegistered,
            format!("the agent has no service with the id {}", quote(id)),
        )),
    }
}

/// What will expire soon, of the token and of the certificates on both ports.
pub(crate) async fn warnings(consul: &Consul, link: &Link) -> Vec<Warning> {
    let now = SystemTime::now().into();
    let mut all = Vec::new();
    if let Ok(Some(_)) = consul.token().await
        && let Ok(Some(facts)) = consul.token_facts().await
    {
        all.extend(facts.warning(now));
    }
    for warning in consul.certificates().iter().chain(&link.certificates).filter_map(|found| found.warning(now)) {
        if !all.contains(&warning) {
            all.push(warning);
        }
    }
    all
}

impl GrpcArgs {
    pub(crate) async fn route(&self, consul: &Consul, spec: &ProxySpec) -> Result<Route, Fault> {
        let given = match (&spec.xds_address, &self.grpc_addr) {
            (None, Some(setting)) => setting.resolve().await?,
            (given, _) => given.clone(),
        };
        if let Some(address) = given {
            return Ok(Route { address, agent: None });
        }
        let agent = consul.agent().await.map_err(|fault| match fault.reason {
            Reason::TokenDenied => {
                let hint = format!("{}. Or set `CONSUL_GRPC_ADDR`, so that the agent need not be asked", fault.hint());
                fault.with_hint(hint)
            }
            _ => fault,
        })?;
        let tcp = agent.grpc.first().map(|port| XdsAddress::Tcp { address: port.address, tls: port.tls });
        let address = agent.grpc_socket.clone().map(XdsAddress::Unix).or(tcp);
        let address = address.ok_or_else(|| Fault::stalled(Reason::GrpcDisabled, "the agent's gRPC port is off"))?;
        Ok(Route { address, agent: Some(agent) })
    }

    /// Opens the proxy's stream with all that its bootstrap will hold. With no proxy, only the port is tried.
    pub(crate) async fn open(
        &self,
        consul: &Consul,
        spec: &ProxySpec,
        route: Route,
        proxy: Option<&Registration>,
    ) -> Result<Link, Fault> {
        let of_agent =
            route.agent.as_ref().map(|agent| if is_older(&agent.version, [1, 10, 0]) { Xds::V2 } else { Xds::V3 });
        let versions = spec.xds.or(of_agent).map_or(vec![Xds::V3, Xds::V2], |xds| vec![xds]);
        let address = spec.probe_address.as_ref().unwrap_or(&route.address);
        let is_gateway = proxy.is_some_and(|proxy| proxy.kind.ends_with("-gateway"));
        let proxy = proxy.map(|proxy| (proxy.id.as_str(), service_of(proxy)));
        let knock = async |tls: Option<GrpcTls>| {
            let admission =
                consul.knock(&Knock { address, tls: tls.as_ref(), versions: &versions, proxy, is_gateway }).await?;
            Ok::<_, Fault>(Link { route: route.clone(), tls, xds: admission.xds, certificates: admission.certificates })
        };
        let stated = [&route.address, address].into_iter().find_map(|address| match address {
            XdsAddress::Tcp { tls, .. } => Some(*tls),
            XdsAddress::Unix(_) => None,
        });
        let tls = if stated == Some(false) { None } else { self.tls(consul).await? };
        match (stated, tls) {
            (Some(true), None) => {
                let problem = "the agent's gRPC port speaks TLS, and Envoy has no CA to check it with";
                Err(Fault::stalled(Reason::CertificateUntrusted, problem)
                    .with_hint("Set `CONSUL_GRPC_CACERT` or `CONSUL_CACERT`"))
            }
            // A socket's address cannot say whether it speaks TLS, and nobody stands between its two ends.
            (None, tls @ Some(_)) => match knock(tls).await {
                Err(fault) if fault.reason == Reason::SchemeMismatch => knock(None).await,
                link => link,
            },
            (_, tls) => knock(tls).await,
        }
    }

    /// The file or directory of the gRPC port's CA.
    pub(crate) fn ca<'a>(&'a self, consul: &'a Consul) -> Option<&'a Path> {
        let http = consul.settings();
        let set = [&self.grpc_ca_file, &self.grpc_ca_path, &http.ca_file, &http.ca_path].into_iter().flatten();
        set.map(PathBuf::as_path).find(|path| !path.as_os_str().is_empty())
    }

    async fn tls(&self, consul: &Consul) -> Result<Option<GrpcTls>, Fault> {
        let Some(path) = self.ca(consul) else { return Ok(None) };
        Ok(Some(GrpcTls { ca: files::attempt("read", path, read_cas).await?, identity: consul.identity()? }))
    }
}

fn read_cas(path: &Path) -> io::Result<String> {
    if !path.is_dir() {
        return fs::read_to_string(path);
    }
    let mut paths = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    // Such a directory often holds keys too, which have no place in a bootstrap.
    let is_public = |text: &String| text.contains("BEGIN CERTIFICATE") && !text.contains("PRIVATE KEY");
    let texts = paths.iter().filter_map(|path| fs::read_to_string(path).ok()).filter(is_public);
    Ok(texts.map(|text| format!("{}\n", text.trim_end())).collect())
}
