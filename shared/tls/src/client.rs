//! The client's side of a TLS handshake with an agent.
//!
//! Files are read at each handshake, so rotating them needs no restart, and a program that speaks plain HTTP never
//! pays for loading CAs.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use parking_lot::Mutex;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};
use pillion_sys::text;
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

use crate::pem;
use crate::{Certificate, Product, TlsSettings, provider};

const CLIENT: &str = "the client certificate";

/// An identity is a client certificate and its key, in PEM.
#[derive(Clone, Debug)]
pub struct Identity {
    pub certificate: String,
    pub key: SecretString,
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.certificate == other.certificate && self.key.expose_secret() == other.key.expose_secret()
    }
}

/// Envoy is given this PEM for a gRPC port that speaks TLS.
#[derive(Clone, Debug, PartialEq)]
pub struct GrpcTls {
    pub ca: String,
    pub identity: Option<Identity>,
}

#[derive(Debug)]
enum Source {
    Files { ca_file: Option<PathBuf>, ca_path: Option<PathBuf>, identity: Option<(PathBuf, PathBuf)> },
    Given(GrpcTls),
}

#[derive(Debug)]
enum Verification {
    Nothing,
    /// Envoy checks only the signature.
    Signature,
    /// A name, if one is given, is expected in place of the server's address.
    SignatureAndName(Option<ServerName<'static>>),
}

#[derive(Debug)]
pub struct Tls {
    product: Product,
    provider: Arc<CryptoProvider>,
    source: Source,
    verification: Verification,
    /// Messages name the server by this address.
    at: String,
    last_server_certificate: Mutex<Option<Certificate>>,
    was_asked_for_certificate: AtomicBool,
}

fn unusable(what: impl std::fmt::Display, cause: impl std::fmt::Display) -> Fault {
    Fault::stalled(Reason::FileError, format!("cannot use {what} for TLS: {cause}"))
        .with_hint("Check that the file exists, is readable and holds PEM")
}

fn read(path: &Path) -> Result<String, Fault> {
    text::read(path).map_err(|error| unusable(path.display(), error))
}

fn certificates(what: impl std::fmt::Display, text: &str) -> Result<Vec<CertificateDer<'static>>, Fault> {
    // The parser's own error can quote a line, which may be a key's.
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem::certificates(text).as_bytes()).collect();
    all.ok().filter(|all| !all.is_empty()).ok_or_else(|| unusable(what, "no certificate can be read from it"))
}

impl Tls {
    /// The error is a mistake in the settings. No file is read yet.
    pub fn for_http(settings: TlsSettings, at: &str) -> Result<Arc<Self>, String> {
        let TlsSettings { product, verify, ca_file, ca_path, client_cert, client_key, server_name } = settings;
        let [ca_file, ca_path, client_cert, client_key] =
            [ca_file, ca_path, client_cert, client_key].map(|path| path.filter(|path| !path.as_os_str().is_empty()));
        let [of_certificate, of_key, of_name] =
            ["CLIENT_CERT", "CLIENT_KEY", "TLS_SERVER_NAME"].map(|name| product.variable(name));
        if client_cert.is_some() != client_key.is_some() {
            return Err(format!("{of_certificate} and {of_key} go together"));
        }
        let name = server_name.filter(|name| !name.is_empty()).map(ServerName::try_from).transpose();
        let name = name.map_err(|_| format!("{of_name} must be a host name or an IP address"))?;
        let verification = if verify { Verification::SignatureAndName(name) } else { Verification::Nothing };
        Ok(Self::new(
            product,
            Source::Files { ca_file, ca_path, identity: client_cert.zip(client_key) },
            verification,
            at,
        ))
    }

    pub fn like_envoy(given: &GrpcTls, at: &str) -> Arc<Self> {
        Self::new(Product::Consul, Source::Given(given.clone()), Verification::Signature, at)
    }

    fn new(product: Product, source: Source, verification: Verification, at: &str) -> Arc<Self> {
        let mut provider = provider();
        if matches!(source, Source::Given(_)) {
            // Envoy offers no more than this by default. With more, a probe could get in where Envoy cannot.
            provider.cipher_suites.retain(|suite| suite.tls13().is_none());
            provider.kx_groups.retain(|group| matches!(group.name(), NamedGroup::X25519 | NamedGroup::secp256r1));
        }
        let provider = Arc::new(provider);
        Arc::new(Self {
            product,
            provider,
            source,
            verification,
            at: at.into(),
            last_server_certificate: Mutex::default(),
            was_asked_for_certificate: false.into(),
        })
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
                let (certificate, key) = (read(certificate)?, text::read(key).map_err(unread)?);
                Ok(Some(Identity { certificate, key: key.into() }))
            }
        }
    }

    /// Returns the certificates that the last handshake rested on.
    pub fn certificates(&self) -> Vec<Certificate> {
        let Some(server) = self.last_server_certificate.lock().clone() else { return Vec::new() };
        let ca = match &self.source {
            Source::Given(given) => Some(given.ca.clone()),
            Source::Files { ca_file, .. } => ca_file.as_deref().and_then(|path| read(path).ok()),
        };
        let ca = ca.and_then(|pem| Certificate::last_to_expire("the CA", &pem));
        [Some(server), self.client_certificate(), ca].into_iter().flatten().collect()
    }

    /// Explains why the server would not go on with a handshake, if that can be told.
    pub(crate) fn handshake_refused(&self) -> Option<Fault> {
        if self.was_asked_for_a_certificate() {
            return Some(self.client_certificate_refused());
        }
        let problem = format!("the gRPC port at {} refuses what Envoy offers: TLS 1.2, with RSA or P-256", self.at);
        let hint = "Let the agent's `tls_min_version` allow 1.2, and give it an RSA or P-256 certificate";
        matches!(self.source, Source::Given(_)).then(|| Fault::stalled(Reason::Unsupported, problem).with_hint(hint))
    }

    pub fn was_asked_for_a_certificate(&self) -> bool {
        self.was_asked_for_certificate.load(Ordering::Relaxed)
    }

    /// Explains why the server, having asked for a client certificate, turned ours down.
    pub(crate) fn client_certificate_refused(&self) -> Fault {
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
        let identity = self.identity().ok()??;
        let chain = certificates(CLIENT, &identity.certificate).ok()?;
        Certificate::read(CLIENT, chain.first()?)
    }

    fn client_key(&self) -> Result<Option<CertifiedKey>, Fault> {
        let Some(Identity { certificate, key }) = self.identity()? else { return Ok(None) };
        let [of_certificate, of_key] = ["CLIENT_CERT", "CLIENT_KEY"].map(|name| self.product.variable(name));
        let key = PrivateKeyDer::from_pem_slice(pem::private_key(key.expose_secret()).as_bytes());
        let key = key.map_err(|_| unusable(&of_key, "no private key can be read from it"))?;
        let pair = CertifiedKey::from_der(certificates(&of_certificate, &certificate)?, key, &self.provider);
        pair.map(Some).map_err(|_| unusable(&of_key, format!("it is not the key of {of_certificate}")))
    }

    fn trusted(&self) -> Result<Vec<CertificateDer<'static>>, Fault> {
        Ok(match &self.source {
            Source::Given(given) => certificates("the gRPC port's CA", &given.ca)?,
            Source::Files { ca_file: Some(file), .. } => certificates(file.display(), &read(file)?)?,
            Source::Files { ca_path: Some(directory), .. } => {
                let all = pem::read_certificates(directory).map_err(|error| unusable(directory.display(), error))?;
                // One damaged file must not cost the others.
                CertificateDer::pem_slice_iter(all.as_bytes()).flatten().collect()
            }
            Source::Files { .. } => rustls_native_certs::load_native_certs().certs,
        })
    }

    fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        address: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), Fault> {
        // The client key is checked here because `resolve`, below, has no way to say why it has no certificate.
        self.client_key()?;
        let role = format!("{}'s certificate at {}", self.product, self.at);
        let shown = Certificate::read(&role, leaf);
        self.last_server_certificate.lock().clone_from(&shown);
        if matches!(self.verification, Verification::Nothing) {
            return Ok(());
        }
        let (variable, owner) = match self.source {
            Source::Given(_) => (self.product.variable("GRPC_CACERT"), "the gRPC port's"),
            Source::Files { .. } => (self.product.variable("CACERT"), "the agent's"),
        };
        let untrusted = |problem: String| {
            Fault::stalled(Reason::CertificateUntrusted, problem)
                .with_hint(format!("Point `{variable}` at the CA that signed {owner} certificate"))
        };
        let (Some(shown), Ok(parsed)) = (shown, ParsedCertificate::try_from(leaf)) else {
            return Err(untrusted(format!("{role} cannot be read")));
        };
        self.check_dates(&shown)?;
        let algorithms = self.provider.signature_verification_algorithms.all;
        let trusted = self.trusted()?;
        // `openssl req -x509` marks a certificate as a CA's. rustls takes none such from a server, but Go and Envoy do.
        let is_itself_trusted = trusted.contains(leaf);
        let mut roots = RootCertStore::empty();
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
                for issuer in chain.iter().filter_map(|der| Certificate::read(&behind, der)) {
                    self.check_dates(&issuer)?;
                }
                return Err(untrusted(format!("{} cannot be trusted: {error}", shown.named())));
            }
        }
        let Verification::SignatureAndName(name) = &self.verification else { return Ok(()) };
        let name = name.as_ref().unwrap_or(address);
        verify_server_name(&parsed, name).map_err(|_| {
            let names = shown.names.join(", ");
            let names = if names.is_empty() { "no host" } else { &names };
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
        let verified = self.verify(leaf, intermediates, name, now);
        verified.map(|()| ServerCertVerified::assertion()).map_err(|fault| Error::Other(OtherError(Arc::new(fault))))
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
        self.was_asked_for_certificate.store(true, Ordering::Relaxed);
        self.client_key().ok()?.map(Arc::new)
    }

    fn has_certs(&self) -> bool {
        matches!(
            self.source,
            Source::Files { identity: Some(_), .. } | Source::Given(GrpcTls { identity: Some(_), .. })
        )
    }
}
