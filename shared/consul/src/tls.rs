//! TLS to the agent. Files are read at each handshake, so rotating them needs no restart, and a
//! program that speaks plain HTTP never pays for loading CAs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pillion_schemas::{Fault, Reason};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, WebPkiServerVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, DigitallySignedStruct, Error, OtherError, RootCertStore, SignatureScheme};

use crate::ConsulArgs;

#[derive(Debug)]
struct Files {
    provider: Arc<CryptoProvider>,
    ca_file: Option<PathBuf>,
    ca_path: Option<PathBuf>,
    identity: Option<(PathBuf, PathBuf)>,
    server_name: Option<ServerName<'static>>,
    verify: bool,
}

pub(crate) fn client_config(args: &ConsulArgs) -> Result<ClientConfig, String> {
    let identity = match (&args.client_cert, &args.client_key) {
        (Some(cert), Some(key)) => Some((cert.clone(), key.clone())),
        (None, None) => None,
        _ => return Err("CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY go together".into()),
    };
    let server_name = args.tls_server_name.clone().map(ServerName::try_from).transpose();
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but keeps the build small and portable")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let files = Arc::new(Files {
        provider,
        ca_file: args.ca_file.clone(),
        ca_path: args.ca_path.clone(),
        identity,
        server_name: server_name.map_err(|_| "CONSUL_TLS_SERVER_NAME must be a host name or an IP address")?,
        verify: args.http_ssl_verify.unwrap_or(true),
    });
    let builder = ClientConfig::builder_with_provider(files.provider.clone()).with_safe_default_protocol_versions();
    let builder =
        builder.map_err(|error| error.to_string())?.dangerous().with_custom_certificate_verifier(files.clone());
    let mut config = builder.with_client_cert_resolver(files);
    // A resumed session would skip the files, and so hide a certificate that has since expired.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(config)
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Fault {
    Fault::stalled(Reason::FileError, format!("cannot use {} for TLS to Consul: {cause}", path.display()))
        .with_hint("Check that the file exists, is readable and holds PEM")
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Fault> {
    let all: Vec<_> =
        CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(|e| unreadable(path, e))?;
    if all.is_empty() { Err(unreadable(path, "it holds no certificate")) } else { Ok(all) }
}

impl Files {
    fn roots(&self) -> Result<RootCertStore, Fault> {
        let found = match (&self.ca_file, &self.ca_path) {
            (Some(file), _) => certificates(file)?,
            (None, Some(directory)) => rustls_native_certs::load_certs_from_paths(None, Some(directory)).certs,
            (None, None) => rustls_native_certs::load_native_certs().certs,
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(found);
        Ok(roots)
    }

    fn client_identity(&self) -> Result<Option<CertifiedKey>, Fault> {
        let Some((cert, key)) = &self.identity else { return Ok(None) };
        // The parser's own error can quote a line of the key.
        let secret =
            PrivateKeyDer::from_pem_file(key).map_err(|_| unreadable(key, "no private key can be read from it"))?;
        CertifiedKey::from_der(certificates(cert)?, secret, &self.provider).map(Some).map_err(|e| unreadable(key, e))
    }
}

impl ServerCertVerifier for Files {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let carry = |fault: Fault| Error::Other(OtherError(Arc::new(fault)));
        // Checked here because `resolve`, below, has no way to say why it has no certificate.
        self.client_identity().map_err(carry)?;
        if !self.verify {
            return Ok(ServerCertVerified::assertion());
        }
        let verifier =
            WebPkiServerVerifier::builder_with_provider(self.roots().map_err(carry)?.into(), self.provider.clone());
        let verifier = verifier.build().map_err(|_| rustls::CertificateError::UnknownIssuer)?;
        verifier.verify_server_cert(leaf, intermediates, self.server_name.as_ref().unwrap_or(name), ocsp, now)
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

impl ResolvesClientCert for Files {
    fn resolve(&self, _issuers: &[&[u8]], _schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.client_identity().ok()?.map(Arc::new)
    }

    fn has_certs(&self) -> bool {
        self.identity.is_some()
    }
}
