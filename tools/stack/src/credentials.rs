//! Makes a CA, an NKey for each user and Consul's tokens. Each container sees only its own.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use ring::rand::{SecureRandom, SystemRandom};
use serde_json::{Value, json};

/// `pillion permissions -o json` prints this.
#[derive(serde::Deserialize)]
pub(crate) struct UserPermissions {
    pub(crate) nats: Value,
    pub(crate) consul: String,
}

/// Credentials that already exist are kept, so that a second `up` locks nobody out.
pub(crate) struct Credentials(pub(crate) PathBuf);

impl Credentials {
    /// The containers' users have to read the file. The stack's own directory keeps the host's users out.
    fn write(&self, name: &str, contents: &str) -> anyhow::Result<()> {
        let path = self.0.join(name);
        make_directory(path.parent().unwrap_or(&self.0), 0o755)?;
        pillion_sys::files::replace(&path, contents.as_bytes())?;
        Ok(fs::set_permissions(path, Permissions::from_mode(0o644))?)
    }

    fn read_or_create(&self, name: &str, make: impl FnOnce() -> anyhow::Result<String>) -> anyhow::Result<String> {
        if !self.0.join(name).exists() {
            self.write(name, &make()?)?;
        }
        fs::read_to_string(self.0.join(name)).with_context(|| format!("cannot read {name}"))
    }

    /// The CA's key is dropped once it has signed the servers' one certificate.
    fn authority(&self) -> anyhow::Result<String> {
        self.read_or_create("nats/ca.pem", || {
            let mut params = CertificateParams::default();
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params.distinguished_name.push(DnType::CommonName, "pillion stack CA");
            let (ca, key) = (CertifiedIssuer::self_signed(params, KeyPair::generate()?)?, KeyPair::generate()?);
            let names = ["nats-1", "nats-2", "nats-3", "localhost", "127.0.0.1"].map(String::from);
            self.write("nats/server.pem", &CertificateParams::new(names)?.signed_by(&key, &ca)?.pem())?;
            self.write("nats/server.key", &key.serialize_pem())?;
            Ok(ca.pem())
        })
    }

    /// Writes each user's files, and the servers' list of them. A user with no permissions given may do anything.
    pub(crate) fn for_nats(&self, users: &[(&str, Option<UserPermissions>)]) -> anyhow::Result<()> {
        let ca = self.authority()?;
        let mut entries = Vec::new();
        for (name, permissions) in users {
            self.write(&format!("{name}/ca.pem"), &ca)?;
            let seed = self.read_or_create(&format!("{name}/nats.nk"), || Ok(nkeys::KeyPair::new_user().seed()?))?;
            let mut entry = json!({"nkey": nkeys::KeyPair::from_seed(seed.trim())?.public_key()});
            if let Some(permissions) = permissions {
                entry["permissions"] = permissions.nats.clone();
            }
            entries.push(format!("# {name}\n{entry:#}\n"));
        }
        self.write("nats/users.conf", &format!("authorization {{ users = [\n{}] }}\n", entries.concat()))
    }

    pub(crate) fn consul_token(&self, user: &str) -> anyhow::Result<String> {
        self.read_or_create(&format!("{user}/consul-token"), || {
            let mut bytes = [0; 16];
            SystemRandom::new().fill(&mut bytes).map_err(|_| anyhow!("the system gives no random bytes"))?;
            Ok([0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-"))
        })
    }

    /// Returns the management token.
    pub(crate) fn for_consul(&self) -> anyhow::Result<String> {
        let token = self.consul_token("consul")?;
        self.write("consul/tokens.json", &json!({"acl": {"tokens": {"master": token, "agent": token}}}).to_string())?;
        Ok(token)
    }
}

/// Makes a directory with this mode, whatever the umask.
pub(crate) fn make_directory(path: &Path, mode: u32) -> anyhow::Result<()> {
    let made = fs::create_dir_all(path).and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)));
    made.with_context(|| format!("cannot make {}", path.display()))
}
