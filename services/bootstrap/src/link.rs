//! How Envoy reaches the agent: the TLS that it needs, and the version of xDS.

use std::path::Path;
use std::time::SystemTime;
use std::{fs, io};

use pillion_consul::{Certificate, Consul, Depth, GrpcArgs, GrpcTls, Identity, Resources, Route, XdsProbe, is_older};
use pillion_schemas::kinds::proxy::{ProxySpec, Registration, Xds, XdsAddress};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Warning};
use pillion_sys::files;
use pillion_tls::pem;
use secrecy::ExposeSecret;

/// A way in that has been seen to work.
#[derive(Clone)]
pub(crate) struct Link {
    pub(crate) route: Route,
    pub(crate) tls: Option<GrpcTls>,
    pub(crate) xds: Xds,
    pub(crate) certificates: Vec<Certificate>,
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

/// The way to one gRPC port, before it is tried.
pub(crate) struct Approach<'a> {
    pub(crate) consul: &'a Consul,
    pub(crate) grpc: &'a GrpcArgs,
    pub(crate) spec: &'a ProxySpec,
    pub(crate) route: Route,
}

impl Approach<'_> {
    /// The versions of xDS that the port may speak, the likeliest first.
    pub(crate) fn versions(&self) -> Vec<Xds> {
        let of_agent =
            self.route.agent.as_ref().map(|agent| if is_older(&agent.version, [1, 10, 0]) { Xds::V2 } else { Xds::V3 });
        self.spec.xds.or(of_agent).map_or(vec![Xds::V3, Xds::V2], |xds| vec![xds])
    }

    /// Tries the port with all that the bootstrap will hold. Also gives what was expected there and did not come.
    pub(crate) async fn open(&self, depth: Depth<'_>) -> Result<(Link, Resources), Fault> {
        let (address, versions) = (self.spec.probe_address.as_ref().unwrap_or(&self.route.address), self.versions());
        let probe = async |mut tls: Option<GrpcTls>| {
            let found =
                self.consul.probe_xds(&XdsProbe { address, tls: tls.as_ref(), versions: &versions, depth }).await?;
            // The key may be there for the HTTP API alone, which Envoy has no business with.
            if let Some(tls) = tls.as_mut().filter(|_| !found.wants_client_certificate) {
                tls.identity = None;
            }
            let link = Link { route: self.route.clone(), tls, xds: found.xds, certificates: found.certificates };
            Ok::<_, Fault>((link, found.missing))
        };
        let stated = [&self.route.address, address].into_iter().find_map(|address| match address {
            XdsAddress::Tcp { tls, .. } => Some(*tls),
            XdsAddress::Unix(_) => None,
        });
        let tls = if stated == Some(false) { None } else { self.tls().await? };
        match (stated, tls) {
            (Some(true), None) => {
                let problem = "the agent's gRPC port speaks TLS, and Envoy has no CA to check it with";
                Err(Fault::stalled(Reason::CertificateUntrusted, problem)
                    .with_hint("Set `CONSUL_GRPC_CACERT` or `CONSUL_CACERT`"))
            }
            // A socket's address cannot say whether it speaks TLS, and nobody stands between its two ends.
            (None, tls @ Some(_)) => match probe(tls).await {
                Err(fault) if fault.reason == Reason::SchemeMismatch => probe(None).await,
                link => link,
            },
            (_, tls) => probe(tls).await,
        }
    }

    /// Each of these files may hold other keys too, which have no place in a bootstrap.
    async fn tls(&self) -> Result<Option<GrpcTls>, Fault> {
        let Some(path) = self.grpc.ca(self.consul) else { return Ok(None) };
        let identity = self.consul.identity()?.map(|Identity { certificate, key }| Identity {
            certificate: pem::certificates(&certificate),
            key: pem::private_key(key.expose_secret()).into(),
        });
        Ok(Some(GrpcTls { ca: files::attempt("read", path, read_cas).await?, identity }))
    }
}

fn read_cas(path: &Path) -> io::Result<String> {
    if !path.is_dir() {
        return fs::read_to_string(path).map(|text| pem::certificates(&text));
    }
    let mut paths = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths.iter().filter_map(|path| fs::read_to_string(path).ok()).map(|text| pem::certificates(&text)).collect())
}
