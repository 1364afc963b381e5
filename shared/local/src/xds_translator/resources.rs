//! Rewriting a v2 resource as v3. The two are encoded alike, except for TLS and for the configuration of filters.

use anyhow::bail;
use pillion_envoy::proto::{Any, Kind, Resource, ResourceType, Struct, type_url};
use prost::Message;

use super::wire::replace_field;

// These are the numbers of fields in Envoy's API.
const CLUSTER_TLS_CONTEXT: u32 = 11;
const CLUSTER_TRANSPORT_SOCKET: u32 = 24;
const LISTENER_FILTER_CHAINS: u32 = 3;
const CHAIN_TLS_CONTEXT: u32 = 2;
const CHAIN_FILTERS: u32 = 3;
const CHAIN_TRANSPORT_SOCKET: u32 = 6;

// These messages have only the fields that the translator uses.

/// Any of the four types of resource, which all have their name in the first field.
#[derive(Message)]
struct Named {
    #[prost(string, tag = "1")]
    name: String,
}

#[derive(Message)]
struct TransportSocket {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, optional, tag = "3")]
    typed_config: Option<Any>,
}

/// A network filter. Consul fills in `config`, which v3 has dropped for `typed_config`.
#[derive(Message)]
struct Filter {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, optional, tag = "2")]
    config: Option<Struct>,
    #[prost(message, optional, tag = "4")]
    typed_config: Option<Any>,
}

/// A message in the form of JSON, which Envoy converts to the type that `type_url` names.
#[derive(Message)]
struct TypedStruct {
    #[prost(string, tag = "1")]
    type_url: String,
    #[prost(message, optional, tag = "2")]
    value: Option<Struct>,
}

/// Returns the v3 form of an encoded v2 resource. Its version is the hash of its contents.
pub(super) fn upgrade(resource_type: ResourceType, v2: &[u8]) -> anyhow::Result<Resource> {
    let value = match resource_type {
        ResourceType::Cluster => upgrade_cluster(v2)?,
        ResourceType::Listener => {
            replace_field(v2, LISTENER_FILTER_CHAINS, LISTENER_FILTER_CHAINS, upgrade_filter_chain)?
        }
        ResourceType::Endpoints | ResourceType::Route => v2.to_vec(),
    };
    Ok(Resource {
        name: Named::decode(v2)?.name,
        version: pillion_sys::sha256(&value),
        resource: Some(Any { type_url: resource_type.v3_url(), value }),
    })
}

fn upgrade_cluster(cluster: &[u8]) -> anyhow::Result<Vec<u8>> {
    replace_field(cluster, CLUSTER_TLS_CONTEXT, CLUSTER_TRANSPORT_SOCKET, |context| {
        Ok(tls_socket("envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext", context))
    })
}

fn upgrade_filter_chain(chain: &[u8]) -> anyhow::Result<Vec<u8>> {
    let chain = replace_field(chain, CHAIN_TLS_CONTEXT, CHAIN_TRANSPORT_SOCKET, |context| {
        Ok(tls_socket("envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext", context))
    })?;
    replace_field(&chain, CHAIN_FILTERS, CHAIN_FILTERS, upgrade_network_filter)
}

fn tls_socket(context_type: &str, context: &[u8]) -> Vec<u8> {
    let typed_config = Some(Any { type_url: type_url(context_type), value: context.to_vec() });
    TransportSocket { name: "envoy.transport_sockets.tls".into(), typed_config }.encode_to_vec()
}

/// A current Envoy finds a filter by the type of its configuration, and no longer by its name.
fn upgrade_network_filter(filter: &[u8]) -> anyhow::Result<Vec<u8>> {
    let Filter { name, config, .. } = Filter::decode(filter)?;
    let mut config = config.unwrap_or_default();
    let config_type = match name.as_str() {
        "envoy.tcp_proxy" => "envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy",
        "envoy.ext_authz" => {
            // Envoy's 200 ms are meant for an agent that it reaches directly, on a machine that is not a busy laptop.
            if let Some(Kind::Struct(service)) = config.get_mut("grpc_service") {
                service.insert("timeout", Kind::String("5s".into()));
            }
            "envoy.extensions.filters.network.ext_authz.v3.ExtAuthz"
        }
        "envoy.http_connection_manager" => {
            upgrade_connection_manager(&mut config)?;
            "envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager"
        }
        _ => bail!("the network filter `{name}` is not supported"),
    };
    let value = TypedStruct { type_url: type_url(config_type), value: Some(config) }.encode_to_vec();
    let typed_config = Some(Any { type_url: type_url("xds.type.v3.TypedStruct"), value });
    Ok(Filter { name, config: None, typed_config }.encode_to_vec())
}

fn upgrade_connection_manager(config: &mut Struct) -> anyhow::Result<()> {
    // v3 has dropped this field, which only labels spans.
    if let Some(Kind::Struct(tracing)) = config.get_mut("tracing") {
        tracing.fields.remove("operation_name");
    }
    if let Some(Kind::List(filters)) = config.get_mut("http_filters") {
        for filter in &mut filters.values {
            let Some(Kind::Struct(filter)) = &mut filter.kind else { bail!("an HTTP filter is not an object") };
            upgrade_http_filter(filter)?;
        }
    }
    Ok(())
}

fn upgrade_http_filter(filter: &mut Struct) -> anyhow::Result<()> {
    let Some(Kind::String(name)) = filter.get_mut("name") else { bail!("an HTTP filter has no name") };
    if name != "envoy.router" {
        bail!("the HTTP filter `{name}` is not supported");
    }
    let mut config = Struct::default();
    config.insert("@type", Kind::String(type_url("envoy.extensions.filters.http.router.v3.Router")));
    filter.insert("typed_config", Kind::Struct(config));
    Ok(())
}
