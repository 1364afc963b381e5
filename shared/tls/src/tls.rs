//! TLS to the agent. Files are read at each handshake, so rotating them needs no restart, and a
//! program that speaks plain HTTP never pays for loading CAs.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use parking_lot::Mutex;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, NamedGroup, OtherError, RootCertStore,
    SignatureScheme,
};
use secrecy::{ExposeSecret, SecretString};

use crate::{Certificate, Product, Settings};

const CLIENT: &str = "the client certificate";

/// A client certificate and its key, in PEM.
#[derive(Clone, Debug)]
pub struct Identity {
    pub certificate: String,
    pub key: SecretString,
}

/// What Envoy is given for a gRPC port that speaks TLS.
#[derive(Clone, Debug)]
pub struct GrpcTls {
    /// In PEM.
    pub ca: String,
    pub identity: Option<Identity>,
}

#[derive(Debug)]
enum Source {
    Files { ca_file: Option<PathBuf>, ca_path: Option<PathBuf>, identity: Option<(PathBuf, PathBuf)> },
    Given(GrpcTls),
}

#[derive(Debug)]
enum Check {
    Nothing,
    /// All that Envoy checks.
    Signature,
    /// With a name that replaces the address.
    SignatureAndName(Option<ServerName<'static>>),
}

#[derive(Debug)]
pub struct Tls {
    product: Product,
    provider: Arc<CryptoProvider>,
    source: Source,
    check: Check,
    /// The server's address, for messages.
    at: String,
    /// What the server last showed.
    shown: Mutex<Option<Certificate>>,
    /// Whether the server has asked for a client certificate.
    asked: AtomicBool,
}

fn unusable(what: impl std::fmt::Display, cause: impl std::fmt::Display) -> Fault {
    Fault::stalled(Reason::FileError, format!("cannot use {what} for TLS: {cause}"))
        .with_hint("Check that the file exists, is readable and holds PEM")
}

fn read(path: &Path) -> Result<String, Fault> {
    std::fs::read_to_string(path).map_err(|error| unusable(path.display(), error))
}

fn certificates(what: impl std::fmt::Display, pem: &str) -> Result<Vec<CertificateDer<'static>>, Fault> {
    // The parser's own error can quote a line, which may be a key's.
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    all.ok().filter(|all| !all.is_empty()).ok_or_else(|| unusable(what, "no certificate can be read from it"))
}

impl Tls {
    /// The error is a mistake in the settings. No file is read yet.
    pub fn for_http(settings: Settings, at: &str) -> Result<Arc<Self>, String> {
        let Settings { product, verify, ca_file, ca_path, client_cert, client_key, server_name } = settings;
        let [ca_file, ca_path, client_cert, client_key] =
            [ca_file, ca_path, client_cert, client_key].map(|path| path.filter(|path| !path.as_os_str().is_empty()));
        if client_cert.is_some() != client_key.is_some() {
            return Err(format!(
                "{} and {} go together",
                product.variable("CLIENT_CERT"),
                product.variable("CLIENT_KEY")
            ));
        }
        let name = server_name.filter(|name| !name.is_empty()).map(ServerName::try_from).transpose();
        let name =
            name.map_err(|_| format!("{} must be a host name or an IP address", product.variable("TLS_SERVER_NAME")))?;
        let check = if verify { Check::SignatureAndName(name) } else { Check::Nothing };
        Ok(Self::new(product, Source::Files { ca_file, ca_path, identity: client_cert.zip(client_key) }, check, at))
    }

    pub fn like_envoy(given: &GrpcTls, at: &str) -> Arc<Self> {
        Self::new(Product::Consul, Source::Given(given.clone()), Check::Signature, at)
    }

    fn new(product: Product, source: Source, check: Check, at: &str) -> Arc<Self> {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but keeps the build small and portable")]
        let mut provider = rustls::crypto::ring::default_provider();
        if matches!(source, Source::Given(_)) {
            // All that Envoy offers by default. With more, we could get in where it cannot.
            provider.cipher_suites.retain(|suite| suite.tls13().is_none());
            provider.kx_groups.retain(|group| matches!(group.name(), NamedGroup::X25519 | NamedGroup::secp256r1));
        }
        let provider = Arc::new(provider);
        Arc::new(Self { product, provider, source, check, at: at.into(), shown: Mutex::default(), asked: false.into() })
    }

    pub fn config(self: &Arc<Self>) -> Result<ClientConfig, Error> {
        let builder =
            ClientConfig::builder_with_provider(self.provider.clone()).with_safe_default_protocol_versions()?;
        let mut config =
            builder.dangerous().with_custom_certificate_verifier(self.clone()).with_client_cert_resolver(self.clone());
        // A resumed session would skip the files, and so hide a certificate that has since expired.
        config.resumption = rustls::client::Resumption::disabled();
        Ok(config)
    }

    pub fn identity(&self) -> Result<Option<Identity>, Fault> {
        match &self.source {
            Source::Given(given) => Ok(given.identity.clone()),
            Source::Files { identity: None, .. } => Ok(None),
            Source::Files { identity: Some((certificate, key)), .. } => {
                // The path is left out, in case the key itself was given in its place.
                let unread =
                    |error| unusable(format!("the file that {} names", self.product.variable("CLIENT_KEY")), error);
                let (certificate, key) = (read(certificate)?, std::fs::read_to_string(key).map_err(unread)?);
                Ok(Some(Identity { certificate, key: key.into() }))
            }
        }
    }

    /// Those that the last handshake rested on.
    pub fn certificates(&self) -> Vec<Certificate> {
        let Some(server) = self.shown.lock().clone() else { return Vec::new() };
        let ca = match &self.source {
            Source::Given(given) => Some(given.ca.clone()),
            Source::Files { ca_file, .. } => ca_file.as_deref().and_then(|path| read(path).ok()),
        };
        let ca = ca.and_then(|pem| Certificate::last_to_expire("the CA", &pem));
        [Some(server), self.client_certificate(), ca].into_iter().flatten().collect()
    }

    /// Why the server would not go on with a handshake, if that can be told.
    pub(crate) fn handshake_refused(&self) -> Option<Fault> {
        if self.was_asked_for_a_certificate() {
            return Some(self.turned_down());
        }
        let problem = format!("the gRPC port at {} refuses what Envoy offers: TLS 1.2, with RSA or P-256", self.at);
        let hint = "Let the agent's `tls_min_version` allow 1.2, and give it an RSA or P-256 certificate";
        matches!(self.source, Source::Given(_)).then(|| Fault::stalled(Reason::Unsupported, problem).with_hint(hint))
    }

    pub fn was_asked_for_a_certificate(&self) -> bool {
        self.asked.load(Ordering::Relaxed)
    }

    /// Why the server, having asked for a client certificate, turned ours down.
    pub(crate) fn turned_down(&self) -> Fault {
        let [certificate, key] = ["CLIENT_CERT", "CLIENT_KEY"].map(|name| self.product.variable(name));
        let required = |problem| {
            Fault::stalled(Reason::ClientCertificateRequired, format!("{} at {} {problem}", self.product, self.at))
        };
        let Some(ours) = self.client_certificate() else {
            return required("wants a client certificate, and none was given".into())
                .with_hint(format!("Set `{certificate}` and `{key}`"));
        };
        let refused = required(format!("does not accept {}, signed by {}", ours.named(), quote(&ours.issuer)));
        let fault = ours.check_dates(SystemTime::now().into()).err().unwrap_or(refused);
        fault.with_hint(format!(
            "Put a current certificate from the agent's CA in `{certificate}`, and its key in `{key}`"
        ))
    }

    fn client_certificate(&self) -> Option<Certificate> {
        Certificate::read(CLIENT, certificates(CLIENT, &self.identity().ok()??.certificate).ok()?.first()?)
    }

    fn client_key(&self) -> Result<Option<CertifiedKey>, Fault> {
        let Some(Identity { certificate, key }) = self.identity()? else { return Ok(None) };
        let [of_certificate, of_key] = ["CLIENT_CERT", "CLIENT_KEY"].map(|name| self.product.variable(name));
        let key = PrivateKeyDer::from_pem_slice(key.expose_secret().as_bytes());
        let key = key.map_err(|_| unusable(&of_key, "no private key can be read from it"))?;
        let pair = CertifiedKey::from_der(certificates(&of_certificate, &certificate)?, key, &self.provider);
        pair.map(Some).map_err(|_| unusable(&of_key, format!("it is not the key of {of_certificate}")))
    }

    fn trusted(&self) -> Result<Vec<CertificateDer<'static>>, Fault> {
        Ok(match &self.source {
            Source::Given(given) => certificates("the gRPC port's CA", &given.ca)?,
            Source::Files { ca_file: Some(file), .. } => certificates(file.display(), &read(file)?)?,
            Source::Files { ca_path: Some(directory), .. } => {
                rustls_native_certs::load_certs_from_paths(None, Some(directory)).certs
            }
            Source::Files { .. } => rustls_native_certs::load_native_certs().certs,
        })
    }

    fn judge(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        address: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), Fault> {
        // Checked here because `resolve`, below, has no way to say why it has no certificate.
        self.client_key()?;
        let role = format!("{}'s certificate at {}", self.product, self.at);
        let shown = Certificate::read(&role, leaf);
        self.shown.lock().clone_from(&shown);
        if matches!(self.check, Check::Nothing) {
            return Ok(());
        }
        let untrusted = |problem: String| {
            let fault = Fault::stalled(Reason::CertificateUntrusted, problem);
            match self.source {
                Source::Given(_) => {
                    fault.with_hint("Point `CONSUL_GRPC_CACERT` at the CA that signed the gRPC port's certificate")
                }
                Source::Files { .. } => fault.with_hint(format!(
                    "Point `{}` at the CA that signed the agent's certificate",
                    self.product.variable("CACERT")
                )),
            }
        };
        let (Some(shown), Ok(parsed)) = (shown, ParsedCertificate::try_from(leaf)) else {
            return Err(untrusted(format!("{role} cannot be read")));
        };
        self.check_dates(&shown)?;
        let algorithms = self.provider.signature_verification_algorithms.all;
        let (trusted, mut roots) = (self.trusted()?, RootCertStore::empty());
        // `openssl req -x509` marks a certificate as a CA's. rustls takes none such from a server, but Go and Envoy do.
        let is_itself_trusted = trusted.contains(leaf);
        roots.add_parsable_certificates(trusted);
        match verify_server_cert_signed_by_trust_anchor(&parsed, &roots, chain, now, algorithms) {
            Ok(()) => {}
            Err(_) if is_itself_trusted && shown.issuer == shown.subject => {}
            Err(Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature)) => {
                return Err(untrusted(format!(
                    "{} is signed by {}, which is not trusted",
                    shown.named(),
                    quote(&shown.issuer)
                )));
            }
            Err(error) => {
                let behind = format!("the CA behind {}'s certificate", self.product);
                chain
                    .iter()
                    .filter_map(|der| Certificate::read(&behind, der))
                    .try_for_each(|above| self.check_dates(&above))?;
                return Err(untrusted(format!("{} cannot be trusted: {error}", shown.named())));
            }
        }
        let Check::SignatureAndName(name) = &self.check else { return Ok(()) };
        let name = name.as_ref().unwrap_or(address);
        verify_server_name(&parsed, name).map_err(|_| {
            let names = Some(shown.names.join(", ")).filter(|names| !names.is_empty()).unwrap_or("no host".into());
            let problem = format!("{} does not name {}; it names {names}", shown.named(), name.to_str());
            let variable = self.product.variable("TLS_SERVER_NAME");
            Fault::stalled(Reason::CertificateNameMismatch, problem)
                .with_hint(format!("Use a name that the certificate holds, or set `{variable}`"))
        })
    }

    fn check_dates(&self, certificate: &Certificate) -> Result<(), Fault> {
        let now = SystemTime::now().into();
        certificate.check_dates(now).map_err(|fault| match self.product {
            Product::Nomad if now > certificate.not_after => {
                fault.with_hint("Renew the agent's certificate, then send the agent SIGHUP")
            }
            _ => fault,
        })
    }
}

impl ServerCertVerifier for Tls {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let judged = self.judge(leaf, intermediates, name, now);
        judged.map(|()| ServerCertVerified::assertion()).map_err(|fault| Error::Other(OtherError(Arc::new(fault))))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, cert, signed, &self.provider.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, cert, signed, &self.provider.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

impl ResolvesClientCert for Tls {
    fn resolve(&self, _issuers: &[&[u8]], _schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.asked.store(true, Ordering::Relaxed);
        self.client_key().ok()?.map(Arc::new)
    }

    fn has_certs(&self) -> bool {
        matches!(
            self.source,
            Source::Files { identity: Some(_), .. } | Source::Given(GrpcTls { identity: Some(_), .. })
        )
    }
}
