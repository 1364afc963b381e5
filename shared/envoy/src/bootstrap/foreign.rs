//! Takes the way to Consul out of a bootstrap that another program has written, and puts a relay in its place.

use std::net::SocketAddr;
use std::path::PathBuf;

use pillion_schemas::decode;
use pillion_schemas::kinds::fold_key;
use pillion_schemas::kinds::proxy::XdsAddress;
use pillion_schemas::text::quote;
use pillion_tls::{GrpcTls, Identity, pem};
use secrecy::SecretString;
use serde_json::Value;

use super::pipe;
use crate::proto::TOKEN_HEADER;
use crate::relay::Target;

pub struct ForeignBootstrap {
    /// This is the bootstrap for Envoy, which leads to the relay and has none of what is below.
    pub document: Value,
    pub token: Option<SecretString>,
    pub target: Target,
    /// The certificates and the key were read from these files.
    pub files: Vec<PathBuf>,
}

impl ForeignBootstrap {
    /// `socket` is the relay's. This reads the files that the bootstrap names for TLS, and so it blocks.
    pub fn split(mut document: Value, socket: &str) -> Result<Self, String> {
        let service = find(&mut document, &["dynamic_resources", "ads_config", "grpc_services"]);
        let service = service.ok_or("it has no `dynamic_resources.ads_config.grpc_services`")?;
        let name = find(service, &["envoy_grpc", "cluster_name"]).and_then(|name| name.as_str().map(String::from));
        let name = name.ok_or("its `ads_config` has no `envoy_grpc.cluster_name`")?;
        let token = take_token(service);

        let clusters = find(&mut document, &["static_resources", "clusters"]).and_then(Value::as_array_mut);
        let cluster = clusters.into_iter().flatten().find(|cluster| cluster["name"] == name);
        let cluster = cluster.ok_or_else(|| format!("it has no static cluster {}", quote(&name)))?;
        let mut files = Vec::new();
        let tls = take_tls(cluster, &mut files)?;
        let address = replace_address(cluster, socket, tls.is_some());
        let address =
            address.ok_or_else(|| format!("the cluster {} has no IP address and port, and no pipe", quote(&name)))?;
        Ok(Self { document, token, target: Target { address, tls }, files })
    }
}

/// Follows keys in either of protobuf's spellings. A list on the way stands for its first item.
fn find<'a>(value: &'a mut Value, path: &[&str]) -> Option<&'a mut Value> {
    path.iter().try_fold(value, |value, key| {
        let fields = if value.is_array() { value.get_mut(0)? } else { value }.as_object_mut()?;
        fields.iter_mut().find(|(name, _)| fold_key(name) == fold_key(key)).map(|(_, value)| value)
    })
}

fn remove(object: &mut Value, key: &str) -> Option<Value> {
    let found = find(object, &[key])?.take();
    object.as_object_mut()?.retain(|name, _| fold_key(name) != fold_key(key));
    Some(found)
}

fn take_token(service: &mut Value) -> Option<SecretString> {
    let metadata = find(service, &["initial_metadata"])?.as_array_mut()?;
    let is_token = |pair: &mut Value| pair["key"].as_str().is_some_and(|key| key.eq_ignore_ascii_case(TOKEN_HEADER));
    let pair = metadata.extract_if(.., is_token).last()?;
    pair["value"].as_str().filter(|token| !token.is_empty()).map(Into::into)
}

fn replace_address(cluster: &mut Value, socket: &str, tls: bool) -> Option<XdsAddress> {
    let v3 = ["load_assignment", "endpoints", "lb_endpoints", "endpoint", "address"];
    let place = if cluster.get("hosts").is_some() { cluster["hosts"].get_mut(0)? } else { find(cluster, &v3)? };
    let mut old = std::mem::replace(place, pipe(socket));
    if let Some(path) = old["pipe"]["path"].as_str() {
        return Some(XdsAddress::Unix(path.into()));
    }
    let ip = find(&mut old, &["socket_address", "address"])?.as_str()?.parse().ok()?;
    let port = find(&mut old, &["socket_address", "port_value"])?;
    // Protobuf's JSON takes a number in quotes too.
    let port = decode::typed(port).ok()?;
    Some(XdsAddress::Tcp { address: SocketAddr::new(ip, port), tls })
}

fn take_tls(cluster: &mut Value, files: &mut Vec<PathBuf>) -> Result<Option<GrpcTls>, String> {
    let v3 =
        remove(cluster, "transport_socket").map(|mut socket| remove(&mut socket, "typed_config").unwrap_or_default());
    let Some(mut context) = v3.or(remove(cluster, "tls_context")) else { return Ok(None) };
    let mut common = find(&mut context, &["common_tls_context"]).map(Value::take).unwrap_or_default();
    let mut validation = remove(&mut common, "validation_context").unwrap_or_default();
    let ca = remove(&mut validation, "trusted_ca").ok_or("its TLS for the agent has no `trusted_ca`")?;
    // To pass over one of these would be to check less than the file asks for.
    if let Some(other) = validation.as_object().and_then(|rest| rest.keys().next()) {
        return Err(format!("its TLS for the agent has {}, which the relay does not check", quote(other)));
    }
    let ca = pem::certificates(&read_source(ca, files)?);
    let mut own = |key| find(&mut common, &["tls_certificates", key]).map(|source| read_source(source.take(), files));
    let (chain, key) = (own("certificate_chain").transpose()?, own("private_key").transpose()?);
    let identity = chain
        .zip(key)
        .map(|(chain, key)| Identity { certificate: pem::certificates(&chain), key: pem::private_key(&key).into() });
    Ok(Some(GrpcTls { ca, identity }))
}

fn read_source(mut source: Value, files: &mut Vec<PathBuf>) -> Result<String, String> {
    if let Some(Value::String(text)) = remove(&mut source, "inline_string") {
        return Ok(text);
    }
    let path = source["filename"].as_str().ok_or("its TLS for the agent needs `inline_string` or `filename`")?;
    files.push(path.into());
    pillion_sys::text::read(path).map_err(|error| format!("cannot read {path}: {error}"))
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;
    use serde_json::json;

    use super::*;

    const CA: &str = "-----BEGIN CERTIFICATE-----\nca\n-----END CERTIFICATE-----\n";
    const KEY: &str = "-----BEGIN PRIVATE KEY-----\ns3cret key\n-----END PRIVATE KEY-----\n";

    fn bootstrap(mut cluster: Value) -> Value {
        cluster["name"] = "local_agent".into();
        let metadata = json!([{"key": "other", "value": "kept"}, {"key": "x-consul-token", "value": "s3cret"}]);
        let service = json!({"initial_metadata": metadata, "envoy_grpc": {"cluster_name": "local_agent"}});
        json!({
            "static_resources": {"clusters": [{"name": "first"}, cluster]},
            "dynamic_resources": {"ads_config": {"grpc_services": service}},
        })
    }

    fn tls(validation: Value) -> Value {
        let own = json!([{"certificateChain": {"inlineString": CA}, "private_key": {"inline_string": KEY}}]);
        json!({"common_tls_context": {"validation_context": validation, "tls_certificates": own}})
    }

    #[test]
    fn the_token_and_the_key_leave_a_bootstrap_of_either_version() {
        let address = json!({"socket_address": {"address": "192.0.2.1", "port_value": 8503}});
        let tls = tls(json!({"trusted_ca": {"inline_string": CA}}));
        let v3 = json!({"loadAssignment": super::super::assignment("a", &address), "transport_socket": {"typed_config": tls}});
        for cluster in [json!({"hosts": [address], "tls_context": tls}), v3] {
            let split = ForeignBootstrap::split(bootstrap(cluster), "/run/xds.sock").unwrap();
            assert_eq!(split.token.unwrap().expose_secret(), "s3cret");
            assert_eq!(split.target.address.to_string(), "https://192.0.2.1:8503");
            let identity = Some(Identity { certificate: CA.into(), key: KEY.into() });
            assert_eq!(split.target.tls, Some(GrpcTls { ca: CA.into(), identity }));
            let text = split.document.to_string();
            assert!(text.contains("/run/xds.sock") && text.contains("kept"), "{text}");
            assert!(
                !["s3cret", "192.0.2.1", "tls", "transport_socket"].iter().any(|gone| text.contains(gone)),
                "{text}"
            );
        }
    }

    #[test]
    fn a_check_of_the_agents_certificate_that_the_relay_would_not_make_is_refused() {
        let tls = tls(json!({"trusted_ca": {"inline_string": CA}, "verify_certificate_hash": ["00"]}));
        let split = ForeignBootstrap::split(bootstrap(json!({"hosts": [pipe("a")], "tls_context": tls})), "b");
        assert!(split.err().unwrap().contains("`verify_certificate_hash`"));
    }

    #[test]
    fn a_port_may_be_in_quotes() {
        let address = json!({"socket_address": {"address": "192.0.2.1", "port_value": "8502"}});
        let split = ForeignBootstrap::split(bootstrap(json!({"hosts": [address]})), "b").unwrap();
        assert_eq!(split.target.address, XdsAddress::Tcp { address: "192.0.2.1:8502".parse().unwrap(), tls: false });
    }

    #[test]
    fn an_error_does_not_repeat_a_long_name() {
        let mut document = bootstrap(json!({}));
        document["dynamic_resources"]["ads_config"]["grpc_services"]["envoy_grpc"]["cluster_name"] =
            "a".repeat(999).into();
        assert!(ForeignBootstrap::split(document, "b").err().unwrap().len() < 200);
    }
}
