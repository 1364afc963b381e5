//! Finds out how Envoy can reach the agent's gRPC port: the TLS that it needs, and the version of xDS.

use std::path::Path;

use pillion_consul::{Consul, GrpcArgs, GrpcEndpoint, is_older};
use pillion_schemas::kinds::proxy::{ProxySpec, Xds, XdsAddress};
use pillion_schemas::{Fault, Reason};
use pillion_sys::files;
use pillion_tls::{Certificate, GrpcTls, Identity, pem};
use secrecy::ExposeSecret;

use crate::dialer::Dialer;
use crate::probe::{ProbeDepth, XdsProbe, XdsResources};
use crate::relay::Target;

/// The settings with which a probe has reached Consul's xDS server, and which Envoy is therefore given.
pub struct XdsConnection {
    pub endpoint: GrpcEndpoint,
    pub tls: Option<GrpcTls>,
    pub xds: Xds,
    /// The TLS handshake relied on these certificates.
    pub certificates: Vec<Certificate>,
    /// The probe expected these resources, and Consul did not serve them.
    pub missing: XdsResources,
}

/// The settings for one gRPC port, before they have been tried.
pub struct XdsConnector<'a> {
    /// This client must have the token that Envoy will use.
    pub consul: &'a Consul,
    pub grpc: &'a GrpcArgs,
    pub spec: &'a ProxySpec,
    pub endpoint: GrpcEndpoint,
}

impl<'a> XdsConnector<'a> {
    /// Finds the port that the spec, the flags or else the agent name.
    pub async fn find(consul: &'a Consul, grpc: &'a GrpcArgs, spec: &'a ProxySpec) -> Result<Self, Fault> {
        Ok(Self { consul, grpc, spec, endpoint: grpc.endpoint(consul, spec.xds_address.as_ref()).await? })
    }

    /// Probes the port with all that the bootstrap will hold.
    pub async fn connect(&self, depth: ProbeDepth<'_>) -> Result<XdsConnection, Fault> {
        let address = self.address();
        let speaks_tls = [&self.endpoint.address, address].into_iter().find_map(|address| match address {
            XdsAddress::Tcp { tls, .. } => Some(*tls),
            XdsAddress::Unix(_) => None,
        });
        let tls = if speaks_tls == Some(false) { None } else { self.read_tls().await? };
        if speaks_tls == Some(true) && tls.is_none() {
            let problem = "the agent's gRPC port speaks TLS, and Envoy has no CA to check it with";
            return Err(Fault::stalled(Reason::CertificateUntrusted, problem)
                .with_hint("Set `CONSUL_GRPC_CACERT` or `CONSUL_CACERT`"));
        }
        // A socket's address cannot say whether it speaks TLS, and nobody stands between its two ends.
        let may_use_plaintext = speaks_tls.is_none() && tls.is_some();
        match self.probe(address, tls, depth).await {
            Err(fault) if may_use_plaintext && fault.reason == Reason::SchemeMismatch => {
                self.probe(address, None, depth).await
            }
            Err(fault) if fault.reason == Reason::GrpcUnreachable && self.is_socket_elsewhere() => Err(fault.with_hint(
                "If only Envoy sees the socket at that path, say where this program reaches the port: `-probe-addr`, or the proxy's `probe_address`",
            )),
            connection => connection,
        }
    }

    /// Finds out how a relay on this machine can reach the port.
    pub async fn target(&self) -> Result<Target, Fault> {
        let tls = self.connect(ProbeDepth::Connection).await?.tls;
        Ok(Target { address: self.address().clone(), tls })
    }

    /// Returns where this program reaches the port.
    fn address(&self) -> &XdsAddress {
        self.spec.probe_address.as_ref().unwrap_or(&self.endpoint.address)
    }

    async fn probe(
        &self,
        address: &XdsAddress,
        mut tls: Option<GrpcTls>,
        depth: ProbeDepth<'_>,
    ) -> Result<XdsConnection, Fault> {
        let dialer = &Dialer::new(address, tls.as_ref());
        let (consul, token, versions) = (self.consul, self.consul.token().await?, &self.versions());
        let probe = XdsProbe { consul, dialer, token: token.as_ref(), versions, depth };
        let (xds, missing) = probe.run().await?;
        // The key may be there for the HTTP API alone, which Envoy has no business with.
        if let (Some(tls), Some(client)) = (&mut tls, &dialer.tls)
            && !client.was_asked_for_a_certificate()
        {
            tls.identity = None;
        }
        let certificates = dialer.tls.as_ref().map(|client| client.certificates()).unwrap_or_default();
        Ok(XdsConnection { endpoint: self.endpoint.clone(), tls, xds, certificates, missing })
    }

    fn is_socket_elsewhere(&self) -> bool {
        let is_missing = matches!(self.address(), XdsAddress::Unix(path) if !Path::new(path).exists());
        is_missing && self.spec.probe_address.is_none()
    }

    /// Lists the versions of xDS that the port may speak, the likeliest first.
    fn versions(&self) -> Vec<Xds> {
        match (self.spec.xds, &self.endpoint.agent) {
            (Some(xds), _) => vec![xds],
            (None, Some(agent)) if is_older(&agent.version, [1, 10, 0]) => vec![Xds::V2],
            (None, Some(_)) => vec![Xds::V3],
            (None, None) => vec![Xds::V3, Xds::V2],
        }
    }

    /// Reads the CA and the client certificate. Their files may hold other keys, which have no place in a bootstrap.
    async fn read_tls(&self) -> Result<Option<GrpcTls>, Fault> {
        let Some(path) = self.grpc.ca(self.consul) else { return Ok(None) };
        let identity = self.consul.identity()?.map(|Identity { certificate, key }| Identity {
            certificate: pem::certificates(&certificate),
            key: pem::private_key(key.expose_secret()).into(),
        });
        Ok(Some(GrpcTls { ca: files::attempt("read", path, pem::read_certificates).await?, identity }))
    }
}
