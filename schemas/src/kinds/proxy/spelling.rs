//! From a definition as people write it to the body that Consul's API takes.
//!
//! The API takes only some of a definition file's snake_case keys, so every key is put into Consul's own spelling.

use serde_json::{Value, json};

use super::Service;
use crate::Invalid;
use crate::kinds::consul_shape::Rest;
use crate::kinds::{fold_key, is_zero};
use crate::text::{nearest, quote};

/// Consul has these keys in a registration, at any depth. Others are passed on for it to judge.
const KEYS: &str = "ID Name Kind Tags Address TaggedAddresses Meta Port SocketPath Weights Passing Warning \
    EnableTagOverride Locality Region Zone Namespace Partition Check Checks Proxy Connect Native SidecarService \
    DestinationServiceName DestinationServiceID LocalServiceAddress LocalServicePort LocalServiceSocketPath Mode \
    Config Upstreams MeshGateway Expose Paths ListenerPort Path LocalPathPort Protocol TransparentProxy \
    OutboundListenerPort DialedDirectly AccessLogs Enabled DisableListenerLogs Type JSONFormat TextFormat \
    DestinationType DestinationNamespace DestinationPartition DestinationPeer DestinationName Datacenter \
    LocalBindAddress LocalBindPort LocalBindSocketPath LocalBindSocketMode CheckID ServiceID Status Notes ScriptArgs \
    HTTP H2PING H2PingUseTLS Header Method Body DisableRedirects TCP TCPUseTLS UDP Interval AliasNode AliasService \
    DockerContainerID Shell GRPC GRPCUseTLS OSService TLSServerName TLSSkipVerify Timeout TTL SuccessBeforePassing \
    FailuresBeforeWarning FailuresBeforeCritical DeregisterCriticalServiceAfter OutputMaxSize";

/// The keys inside these are the user's own words.
const FREE: [&str; 4] = ["Meta", "Config", "Header", "Arguments"];

pub fn is_known_key(key: &str) -> bool {
    KEYS.split(' ').any(|known| known == key)
}

/// `parent` is the key, in Consul's spelling, of the block that holds this one.
pub(super) fn spelt(key: &str, parent: &str) -> String {
    let folded = fold_key(key);
    match (parent, folded.as_str()) {
        ("TaggedAddresses", _) => key.into(),
        ("Check" | "Checks", "id") => "CheckID".into(),
        ("Check" | "Checks", "args") => "ScriptArgs".into(),
        _ => KEYS.split(' ').find(|known| known.eq_ignore_ascii_case(&folded)).map_or(key.replace('_', ""), Into::into),
    }
}

fn respelt(value: &Value, parent: &str) -> Value {
    match value {
        Value::Array(items) => items.iter().map(|item| respelt(item, parent)).collect(),
        Value::Object(fields) if !FREE.contains(&parent) => {
            let set = fields.iter().filter(|(_, value)| !value.is_null());
            set.map(|(key, value)| (spelt(key, parent), value))
                .map(|(key, value)| (key.clone(), respelt(value, &key)))
                .collect()
        }
        other => other.clone(),
    }
}

/// Makes one service's fields fit for the API. Its namespace and partition go into the request's query instead.
fn tidy(service: &mut Rest) {
    service.remove("Namespace");
    service.remove("Partition");
    // A check with no id is numbered by its place, and Consul puts a file's `checks` before its `check`.
    let blocks = ["Checks", "Check"].into_iter().filter_map(|key| service.remove(key));
    let checks = blocks.flat_map(|block| if let Value::Array(items) = block { items } else { vec![block] });
    let checks = Vec::from_iter(checks.filter(|check| !is_zero(check)));
    if !checks.is_empty() {
        service.insert("Checks".into(), checks.into());
    }
    let sidecar = service.get_mut("Connect").and_then(|connect| connect.get_mut("SidecarService"));
    if let Some(Value::Object(sidecar)) = sidecar {
        tidy(sidecar);
    }
}

/// Calls `visit` with each block at any depth, and with its key in Consul's spelling. An error gets its place.
pub(super) fn each_block(
    value: &Value,
    name: &str,
    visit: &impl Fn(&str, &Rest) -> Result<(), Invalid>,
) -> Result<(), Invalid> {
    let Some(fields) = value.as_object().filter(|_| !FREE.contains(&name)) else { return Ok(()) };
    visit(name, fields)?;
    for (key, inner) in fields {
        let inner_name = spelt(key, name);
        match inner {
            Value::Array(items) => (0..).zip(items).try_for_each(|(index, item)| {
                each_block(item, &inner_name, visit).map_err(|e| e.within(format_args!("{key}[{index}]")))
            })?,
            _ => each_block(inner, &inner_name, visit).map_err(|e| e.within(key))?,
        }
    }
    Ok(())
}

impl Service {
    /// Makes the body of `PUT /v1/agent/service/register`.
    pub fn body(&self) -> Rest {
        let Value::Object(mut body) = respelt(&json!(self), "") else { return Rest::new() };
        tidy(&mut body);
        body
    }

    /// Finds a key that is probably a slip. It is not refused, since a newer Consul may know it.
    pub(super) fn doubtful_key(&self) -> Option<Invalid> {
        let found = each_block(&json!(self), "", &|block, fields| {
            for (key, sent) in fields.keys().filter(|_| block != "TaggedAddresses").map(|key| (key, spelt(key, block)))
            {
                if let Some(meant) = nearest(&sent, KEYS.split(' ')).filter(|_| !is_known_key(&sent)) {
                    return Err(Invalid::new(format!("the field is unknown; did you mean `{meant}`?")).within(key));
                }
            }
            Ok(())
        });
        found.err()
    }

    /// Finds, as it was typed, the key that Consul has refused under the spelling that it was `sent` in.
    pub fn refused_key(&self, sent: &str) -> Option<Invalid> {
        // The same key may be right in one block and wrong in another, so the places that we know to be right come last.
        let find = |blocks: &dyn Fn(&str) -> bool| {
            let found = each_block(&json!(self), "", &|block, fields| {
                let typed = fields.keys().find(|key| blocks(block) && spelt(key, block) == sent);
                typed.map_or(Ok(()), |key| Err(Invalid::new(unknown_to_consul(key, sent)).within(key)))
            });
            found.err()
        };
        find(&|block| !usual_blocks(sent).contains(&block)).or_else(|| find(&|_| true))
    }
}

/// Names the usual place of a key that many blocks have.
fn usual_blocks(key: &str) -> &'static [&'static str] {
    match key {
        "Name" => &["", "SidecarService", "Check", "Checks"],
        "Port" | "Address" | "Tags" | "Meta" | "ID" | "Kind" | "Check" | "Checks" | "Proxy" => &["", "SidecarService"],
        _ => &[],
    }
}

fn unknown_to_consul(typed: &str, sent: &str) -> String {
    let advice = if is_known_key(sent) {
        "; it belongs elsewhere, or to a newer Consul".into()
    } else {
        nearest(sent, KEYS.split(' ')).map_or(String::new(), |known| format!("; did you mean `{known}`?"))
    };
    format!("Consul does not know the field {}{advice}", quote(typed))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn service(definition: Value) -> Service {
        serde_json::from_value(definition).unwrap()
    }

    #[test]
    fn keys_get_consuls_spelling_and_the_users_own_words_keep_theirs() {
        let definition = json!({"name": "a", "namespace": "n", "tagged_addresses": {"lan_ipv4": {"port": 1}},
            "check": {"id": "last", "args": ["x"]}, "checks": [{"ttl": "1s", "header": {"x_y": ["z"]}}, {}],
            "proxy": {"config": {"a_b": 1}, "new_key": null, "newer_key": 2}});
        let body = json!({"Name": "a", "TaggedAddresses": {"lan_ipv4": {"Port": 1}},
            "Checks": [{"TTL": "1s", "Header": {"x_y": ["z"]}}, {"CheckID": "last", "ScriptArgs": ["x"]}],
            "Proxy": {"Config": {"a_b": 1}, "newerkey": 2}});
        assert_eq!(Value::from(service(definition).body()), body);
    }

    #[test]
    fn a_refused_key_is_found_where_it_does_not_belong() {
        let definition = service(json!({"name": "a", "port": 1, "proxy": {"upstreams": [{}, {"port": 2}]}}));
        assert_eq!(definition.refused_key("Port").unwrap().path(), "proxy.upstreams[1].port");
        assert_eq!(definition.refused_key("absent"), None);
    }
}
