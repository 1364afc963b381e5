//! The two forms of a NATS user: an NKey that the servers list, and a JWT that an account has signed.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Context;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use nkeys::KeyPair;
use pillion_bus::Grants;
use pillion_sys::{UsageError, files};
use serde_json::{Value, json};

/// Finds the seed that starts with `prefix` in a file that `nk`, `nsc` or this program has written.
fn key_in(text: &str, prefix: &str) -> Option<KeyPair> {
    KeyPair::from_seed(text.split_whitespace().find(|word| word.starts_with(prefix))?).ok()
}

fn read_if_there(path: &Path) -> anyhow::Result<String> {
    match pillion_sys::text::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        read => read.with_context(|| format!("cannot read {}", path.display())),
    }
}

/// A second run keeps the key, so that it locks nobody out.
pub(crate) fn key_in_or_new(path: &Path) -> anyhow::Result<KeyPair> {
    let text = read_if_there(path)?;
    if text.trim().is_empty() {
        return Ok(KeyPair::new_user());
    }
    let problem = || UsageError(format!("{} holds something other than a user's key; name a new file", path.display()));
    Ok(key_in(&text, "SU").ok_or_else(problem)?)
}

/// Replaces a file, or the one that it links to. Its owner stays, since another user's program may have to read it.
fn rewrite(path: &Path, contents: &str, keeps_mode: bool) -> anyhow::Result<()> {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let before = fs::metadata(&path).ok();
    let fill = |file: &mut File| {
        if let Some(before) = before {
            fchown(&*file, Some(before.uid()), Some(before.gid()))?;
            if keeps_mode {
                file.set_permissions(before.permissions())?;
            }
        }
        file.write_all(contents.as_bytes())
    };
    files::replace_with(&path, fill).with_context(|| format!("cannot write {}", path.display()))
}

pub(crate) fn write_seed(path: &Path, user: &KeyPair) -> anyhow::Result<()> {
    if read_if_there(path)?.contains("NATS USER JWT") {
        return Err(UsageError(format!("{} holds a signed user; give --signing-key", path.display())).into());
    }
    rewrite(path, &format!("{}\n", user.seed()?), false)
}

pub(crate) fn write_creds(path: &Path, user: &KeyPair, jwt: &str) -> anyhow::Result<()> {
    let section = |name: &str, text: &str| format!("-----BEGIN {name}-----\n{text}\n------END {name}------\n");
    rewrite(path, &[section("NATS USER JWT", jwt), section("USER NKEY SEED", &user.seed()?)].join("\n"), false)
}

pub(crate) fn entry(user: &KeyPair, grants: &Grants) -> Value {
    json!({"nkey": user.public_key(), "permissions": grants})
}

/// Puts `entry` in a file of the form `{"users": [...]}`, in place of any with its key.
pub(crate) fn add_to_list(path: &Path, entry: Value) -> anyhow::Result<()> {
    // The file itself is replaced, so it is its directory that keeps two runs from losing each other's user.
    let directory = std::path::absolute(path)?.parent().map(File::open).transpose();
    let directory = directory.with_context(|| format!("cannot write {}", path.display()))?;
    directory.as_ref().map(File::lock).transpose()?;
    let text = read_if_there(path)?;
    let refuse = |problem: String| {
        UsageError(format!("{} is not JSON{problem}; name another file, or leave --users out", path.display()))
    };
    let mut list = if text.trim().is_empty() {
        json!({"users": []})
    } else {
        serde_json::from_str(&text).map_err(|error| refuse(format!(" ({error})")))?
    };
    let users = list.get_mut("users").and_then(Value::as_array_mut);
    let users = users.ok_or_else(|| refuse(r#" of the form {"users": [...]}"#.into()))?;
    users.retain(|user| user["nkey"] != entry["nkey"]);
    users.push(entry);
    rewrite(path, &format!("{list:#}\n"), true)
}

pub(crate) struct Issuer {
    key: KeyPair,
    account: Option<String>,
}

impl Issuer {
    pub(crate) fn read(path: &Path, account: Option<String>) -> Result<Self, UsageError> {
        // Neither the path nor the account is quoted, in case a seed was given in its place.
        let text = pillion_sys::text::read(path)
            .map_err(|error| UsageError(format!("cannot read the file that --signing-key names: {error}")))?;
        let key = key_in(&text, "SA").ok_or_else(|| {
            UsageError("the file that --signing-key names holds no account's seed, which starts with SA".into())
        })?;
        if account.as_deref().is_some_and(|key| !key.starts_with('A') || KeyPair::from_public_key(key).is_err()) {
            return Err(UsageError("--account takes an account's public key, which starts with A".into()));
        }
        Ok(Self { account: account.filter(|account| *account != key.public_key()), key })
    }

    pub(crate) fn sign(&self, user: &KeyPair, name: &str, grants: &Grants) -> anyhow::Result<String> {
        // A limit that is left out counts as 0.
        let mut rights = json!({
            "type": "user", "version": 2, "subs": -1, "data": -1, "payload": -1,
            "pub": {"allow": grants.publish}, "sub": {"allow": grants.subscribe},
        });
        if let Some(account) = &self.account {
            rights["issuer_account"] = account.as_str().into();
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
        let mut claims =
            json!({"iat": now, "iss": self.key.public_key(), "sub": user.public_key(), "name": name, "nats": rights});
        claims["jti"] = pillion_sys::sha256(claims.to_string().as_bytes()).into();
        let parts = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), claims];
        let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        Ok(format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(self.key.sign(signed.as_bytes())?)))
    }
}
