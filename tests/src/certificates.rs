//! A private CA, and certificates from it.

use std::path::Path;
use std::time::{Duration, SystemTime};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd};

/// P-256, as Consul makes them. By default Envoy takes no other curve.
fn key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    /// Writes its own certificate to `path`.
    pub fn new(path: &Path) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, format!("CA of {}", path.file_stem().unwrap().display()));
        let issuer = CertifiedIssuer::self_signed(params, key()).unwrap();
        std::fs::write(path, issuer.pem()).unwrap();
        Self(issuer)
    }

    pub fn key_pem(&self) -> String {
        self.0.key().serialize_pem()
    }

    /// Writes `<path>.pem` and `<path>.key`, valid until the start of `year`.
    pub fn issue(&self, path: &Path, name: &str, year: i32) {
        self.issue_until(path, name, date_time_ymd(year, 1, 1).into());
    }

    /// Like [`Self::issue`], until tomorrow.
    pub fn issue_expiring(&self, path: &Path, name: &str) {
        self.issue_until(path, name, SystemTime::now() + Duration::from_secs(24 * 3600));
    }

    fn issue_until(&self, path: &Path, name: &str, end: SystemTime) {
        let (mut params, key) = (CertificateParams::new([name.into()]).unwrap(), key());
        params.distinguished_name.push(DnType::CommonName, name);
        params.not_after = end.into();
        std::fs::write(path.with_extension("pem"), params.signed_by(&key, &self.0).unwrap().pem()).unwrap();
        std::fs::write(path.with_extension("key"), key.serialize_pem()).unwrap();
    }
}
