//! How Envoy reaches the agent: the TLS that it needs, and the version of xDS.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use pillion_consul::{Consul, GrpcArgs, GrpcEndpoint, is_older};
use pillion_schemas::kinds::proxy::{ProxySpec, Registration, Xds, XdsAddress};
use pillion_schemas::{Fault, Reason};
use pillion_sys::files;
use pillion_tls::{Certificate, GrpcTls, Identity, pem};
use secrecy::ExposeSecret;

use crate::probe::{ProbeDepth, XdsProbe, XdsResources};

/// A way in that has been seen to work.
#[derive(Clone)]
pub struct XdsConnection {
    pub route: GrpcEndpoint,
    pub tls: Option<GrpcTls>,
    pub xds: Xds,
    pub certificates: Vec<Certificate>,
}

/// The way to one gRPC port, before it is tried.
pub struct XdsConnector<'a> {
    pub consul: &'a Consul,
    pub grpc: &'a GrpcArgs,
    pub spec: &'a ProxySpec,
    pub route: GrpcEndpoint,
}

impl XdsConnector<'_> {
    /// The versions of xDS that the port may speak, the likeliest first.
    pub fn versions(&self) -> Vec<Xds> {
        let of_agent =
            self.route.agent.as_ref().map(|agent| if is_older(&agent.version, [1, 10, 0]) { Xds::V2 } else { Xds::V3 });
        self.spec.xds.or(of_agent).map_or(vec![Xds::V3, Xds::V2], |xds| vec![xds])
    }

    /// Tries the port with all that the bootstrap will hold. Also gives what was expected there and did not come.
    pub async fn open(&self, depth: ProbeDepth<'_>) -> Result<(XdsConnection, XdsResources), Fault> {
        let (address, versions) = (self.spec.probe_address.as_ref().unwrap_or(&self.route.address), self.versions());
        let probe = async |mut tls: Option<GrpcTls>| {
            let found = XdsProbe { address, tls: tls.as_ref(), versions: &versions, depth }.run(self.consul).await?;
            // The key may be there for the HTTP API alone, which Envoy has no business with.
            if let Some(tls) = tls.as_mut().filter(|_| !found.wants_client_certificate) {
                tls.identity = None;
            }
            let link =
                XdsConnection { route: self.route.clone(), tls, xds: found.xds, certificates: found.certificates };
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

/// What Envoy tells Consul beside the proxy's id, so that it is found.
pub fn node_metadata<'a>(proxy: &'a Registration, node_name: Option<&'a str>) -> BTreeMap<&'a str, &'a str> {
    let tenancy = [("namespace", &proxy.tenancy.namespace), ("partition", &proxy.tenancy.partition)];
    let tenancy = tenancy.into_iter().map(|(key, name)| (key, name.as_deref().unwrap_or("default")));
    tenancy.chain(node_name.map(|name| ("node_name", name))).collect()
}
