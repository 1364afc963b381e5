//! The calls that read, write and delete config entries. `pillion-consul-config` knows what the entries mean.

use std::collections::BTreeMap;

use pillion_http::Response;
use pillion_schemas::kinds::entry::EntryKind;
use pillion_schemas::kinds::{Tenancy, field};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};
use reqwest::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::Consul;
use crate::client::{Request, is_filtered};
use crate::diagnosis::not_consul;
use crate::permission::Permission;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ConfigEntry {
    pub kind: String,
    #[serde(default = "mesh")]
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub meta: Option<BTreeMap<String, String>>,
    /// The index is 0 for an entry that does not exist yet.
    #[serde(default, skip_serializing)]
    pub modify_index: u64,
    #[serde(default, skip_serializing)]
    pub create_index: u64,
    /// A write or a deletion sends this namespace and partition. An entry that was read has those of the read.
    #[serde(skip)]
    pub tenancy: Tenancy,
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

/// Only the `mesh` entry has no `Name`, in what Consul takes and in what it answers.
fn mesh() -> String {
    EntryKind::Mesh.name().into()
}

impl ConfigEntry {
    pub fn meta(&self, key: &str) -> Option<&str> {
        self.meta.as_ref()?.get(key).map(String::as_str)
    }

    /// Gives an entry that was listed in `scope` the tenancy that addresses it alone.
    fn place_in(&mut self, scope: &Tenancy) {
        self.tenancy = scope.clone();
        if scope.namespace.as_deref() == Some(Listing::ALL_NAMESPACES) {
            self.tenancy.namespace = Tenancy::of(&self.fields).namespace;
        }
    }
}

/// An entry as Consul sent it, in a tenth of the room that it takes when parsed.
#[derive(Deserialize)]
pub struct PackedEntry(Box<RawValue>);

impl PackedEntry {
    /// Parses only the entry's name, and where Consul says that it is.
    pub fn name_and_tenancy(&self) -> Option<(String, Tenancy)> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Head {
            #[serde(default = "mesh")]
            name: String,
            namespace: Option<String>,
            partition: Option<String>,
        }
        let Head { name, namespace, partition } = serde_json::from_str(self.0.get()).ok()?;
        Some((name, Tenancy::new(partition.as_deref(), namespace.as_deref())))
    }

    pub fn text(&self) -> &str {
        self.0.get()
    }

    /// Parses an entry that was listed in `scope`, and gives it as a read by name would.
    pub fn unpack(&self, scope: &Tenancy) -> Option<ConfigEntry> {
        let mut entry: ConfigEntry = serde_json::from_str(self.0.get()).ok()?;
        entry.place_in(scope);
        Some(entry)
    }
}

impl PartialEq for PackedEntry {
    fn eq(&self, other: &Self) -> bool {
        self.text() == other.text()
    }
}

/// The entries of one kind that the token may read: what is missing from it may still exist.
pub struct Listing<Entry = ConfigEntry> {
    pub entries: Vec<Entry>,
    pub index: u64,
    /// Whether Consul has said that it left some entries out.
    pub is_filtered: bool,
}

impl Listing {
    /// The namespace that makes a list cover every namespace of its partition.
    pub const ALL_NAMESPACES: &str = "*";
}

/// The open-source build takes a namespace or a partition in an entry for an unknown key.
fn refuses_tenancy(response: &Response) -> bool {
    let words = response.text().to_lowercase();
    let mut keys = words.split("invalid config key \"").skip(1).filter_map(|rest| rest.split('"').next());
    let is_partition = |key: &str| key == "partition" || (key.contains(".services[") && key.ends_with("].partition"));
    response.status == StatusCode::BAD_REQUEST && (words.contains("enterprise feature") || keys.any(is_partition))
}

const UNADDRESSABLE: &str = "Consul answered 400 to a URL with the name";

/// Consul gives no words for a URL with a character that its version of Unicode cannot print.
fn refuses_url(response: &Response) -> bool {
    response.status == StatusCode::BAD_REQUEST && response.text().trim().is_empty()
}

fn check_addressable(response: &Response, name: &str) -> Result<(), Fault> {
    if !refuses_url(response) {
        return Ok(());
    }
    Err(Fault::stalled(Reason::ConsulRefused, format!("{UNADDRESSABLE} {}", quote(name))).with_hint(
        "It does so for a character that it cannot print. Change the name, or set `disable_http_unprintable_char_filter` on the agent",
    ))
}

/// Tells whether an entry cannot be read or deleted by its name. A list still shows it.
pub fn is_unaddressable(fault: &Fault) -> bool {
    fault.message().starts_with(UNADDRESSABLE)
}

/// Tells whether Consul is older than the kind of entry, and so has none.
pub fn is_unknown_kind(fault: &Fault) -> bool {
    fault.reason == Reason::Unsupported && fault.message().contains("invalid config entry kind")
}

fn on_intentions(access: &str, name: &str) -> Permission {
    Permission::Other { resource: "intention".into(), access: access.into(), name: Some(name.into()) }
}

fn permission_to_read(kind: &str, name: &str) -> Permission {
    use EntryKind::*;
    match EntryKind::of(kind) {
        Intentions => on_intentions("read", name),
        ExportedServices | JwtProvider | HttpRoute | TcpRoute | InlineCertificate | FileSystemCertificate => {
            Permission::ReadMesh
        }
        _ => Permission::ReadService(name.into()),
    }
}

impl ConfigEntry {
    fn permission_to_write(&self) -> Permission {
        use EntryKind::*;
        match EntryKind::of(&self.kind) {
            Intentions => on_intentions("write", &self.name),
            ServiceDefaults | Resolver | Splitter | Router => Permission::WriteService(self.name.clone()),
            _ => Permission::WriteOperator,
        }
    }

    fn shared_protocol(&self) -> Option<&Value> {
        let config = self.fields.get("Config").filter(|_| EntryKind::of(&self.kind) == EntryKind::ProxyDefaults)?;
        field(config.as_object()?, "protocol")
    }

    pub fn body(&self) -> Value {
        let mut body = json!(self);
        if let Some(fields) = body.as_object_mut().filter(|_| self.kind == mesh()) {
            fields.remove("Name");
        }
        body
    }
}

/// Without `consistent`, a leader that has just started answers from however much of its log it has replayed.
fn read<'a>(path: &'a [&'a str], primary: &str) -> Request<'a> {
    Request::get(path).scoped().query("dc", primary).query("consistent", "")
}

/// Each call names the primary datacenter, since that is where writes go and a secondary's copy lags. A read
/// goes to the client's namespace and partition, and a write or a deletion to the entry's.
impl Consul {
    /// Reads one entry, and the index that the answer is current to. Names are compared without regard to case.
    pub async fn config_entry(
        &self,
        primary: &str,
        kind: &str,
        name: &str,
    ) -> Result<(Option<ConfigEntry>, u64), Fault> {
        let (entry, index): (Option<ConfigEntry>, _) = self.read_config(primary, kind, name).await?;
        Ok((entry.map(|entry| ConfigEntry { tenancy: self.tenancy().clone(), ..entry }), index))
    }

    /// Does what [`Self::config_entry`] does, and leaves the entry unparsed.
    pub async fn packed_entry(
        &self,
        primary: &str,
        kind: &str,
        name: &str,
    ) -> Result<(Option<PackedEntry>, u64), Fault> {
        self.read_config(primary, kind, name).await
    }

    /// Parses an answer of [`Self::packed_entry`].
    pub fn unpack(&self, entry: &PackedEntry, tenancy: &Tenancy) -> Result<ConfigEntry, Fault> {
        entry.unpack(tenancy).ok_or_else(|| not_consul(self.address()))
    }

    async fn read_config<E: DeserializeOwned>(
        &self,
        primary: &str,
        kind: &str,
        name: &str,
    ) -> Result<(Option<E>, u64), Fault> {
        let path = ["config", kind, name];
        let request = read(&path, primary).needs(permission_to_read(kind, name));
        let is_absent = |response: &Response| response.is_not_found("Config entry not found");
        let response = self.send_allowing(request, |response| is_absent(response) || refuses_url(response)).await?;
        check_addressable(&response, name)?;
        Ok((self.parse_if_success(&response)?, response.index))
    }

    pub async fn config_entries(&self, primary: &str, kind: &str) -> Result<Listing, Fault> {
        let mut listing: Listing = self.list_config(primary, kind, 0).await?;
        listing.entries.iter_mut().for_each(|entry| entry.place_in(self.tenancy()));
        Ok(listing)
    }

    /// Lists the entries unparsed. With an index above 0 as `after`, the call waits up to a minute for a change.
    pub async fn follow_config(&self, primary: &str, kind: &str, after: u64) -> Result<Listing<PackedEntry>, Fault> {
        self.list_config(primary, kind, after).await
    }

    async fn list_config<E: DeserializeOwned>(
        &self,
        primary: &str,
        kind: &str,
        after: u64,
    ) -> Result<Listing<E>, Fault> {
        let path = ["config", kind];
        let request = read(&path, primary).needs(Permission::ReadServices);
        let response = self.send(request.after(after)).await?;
        Ok(Listing { entries: self.parse(&response)?, index: response.index, is_filtered: is_filtered(&response) })
    }

    /// Has Consul judge the entry by itself, and the token's right to write it. Nothing is written: no entry has the index 1.
    pub async fn check_config_entry(&self, primary: &str, entry: &ConfigEntry) -> Result<(), Fault> {
        self.write_config_entry(primary, &ConfigEntry { modify_index: 1, ..entry.clone() }).await.map(drop)
    }

    /// Writes the entry if the stored one is still at its `modify_index`. Returns whether it was.
    pub async fn write_config_entry(&self, primary: &str, entry: &ConfigEntry) -> Result<bool, Fault> {
        let written = self.put_config(primary, entry, &entry.body()).await;
        // Consul 1.16.4, and its contemporaries in 1.15 and 1.17, check proxy-defaults as if they said tcp, unless the
        // protocol is also in a field that is meant for Consul alone. Versions that lack the field refuse it.
        match (&written, entry.shared_protocol()) {
            (Err(fault), Some(protocol)) if fault.message().contains(r#""tcp""#) => {
                let mut body = entry.body();
                body["Protocol"] = protocol.clone();
                let again = self.put_config(primary, entry, &body).await;
                if again.as_ref().is_err_and(|fault| fault.message().contains("invalid config key")) {
                    written
                } else {
                    again
                }
            }
            _ => written,
        }
    }

    async fn put_config(&self, primary: &str, entry: &ConfigEntry, body: &Value) -> Result<bool, Fault> {
        let request = Request::new(Method::PUT, &["config"])
            .scoped()
            .needs(entry.permission_to_write())
            .query("dc", primary)
            .query("cas", entry.modify_index);
        let response = self.within(&entry.tenancy).send_allowing(request.json(body)?, refuses_tenancy).await?;
        if refuses_tenancy(&response) {
            return Err(Fault::stalled(Reason::Unsupported, format!("Consul answered 400: {}", response.text())).with_hint(
                "Only Consul Enterprise takes a `Namespace` or a `Partition`: remove them, and unset `CONSUL_NAMESPACE` and `CONSUL_PARTITION`",
            ));
        }
        self.parse(&response)
    }

    /// Deletes the entry if it is still at its `modify_index`. Before 1.11, Consul deletes it regardless.
    pub async fn delete_config_entry(&self, primary: &str, entry: &ConfigEntry) -> Result<(), Fault> {
        let path = ["config", &entry.kind, &entry.name];
        let request = Request::new(Method::DELETE, &path)
            .scoped()
            .needs(entry.permission_to_write())
            .query("dc", primary)
            .query("cas", entry.modify_index);
        check_addressable(&self.within(&entry.tenancy).send_allowing(request, refuses_url).await?, &entry.name)
    }
}
