//! Tries a token on the gRPC port alone, for a proxy of which only a bootstrap is known.

use pillion_consul::redacted;
use pillion_schemas::Fault;
use pillion_schemas::kinds::proxy::Xds;
use serde_json::Value;
use tokio::time::timeout;

use super::{RESOURCE_WAIT, stream};
use crate::bootstrap::ForeignBootstrap;
use crate::dialer::{DialError, Dialer};
use crate::grpc::{FirstResponse, UNIMPLEMENTED, first_response};
use crate::proto::{ADS_V2, ADS_V3, Kind, Node, ResourceType, Struct};

impl ForeignBootstrap {
    /// Fails if Consul cannot be reached in this way, or refuses the token for the `node` of a running Envoy.
    pub async fn try_for(&self, node: &Value) -> Result<(), Fault> {
        let dialer = Dialer::new(&self.target.address, self.target.tls.as_ref());
        match self.open_stream(&dialer, node).await {
            Ok(()) => Ok(()),
            Err(error) => Err(dialer.explain(error).await),
        }
    }

    async fn open_stream(&self, dialer: &Dialer, node: &Value) -> Result<(), DialError> {
        let mut metadata = Struct::default();
        for (key, value) in node["metadata"].as_object().into_iter().flatten() {
            metadata.insert(key, Kind::String(value.as_str().unwrap_or_default().into()));
        }
        let node = Node { id: node["id"].as_str().unwrap_or_default().into(), metadata: Some(metadata) };
        let (sender, connection) = h2::client::handshake(dialer.connect().await?).await?;
        tokio::spawn(connection);
        for (xds, method) in [(Xds::V3, ADS_V3), (Xds::V2, ADS_V2)] {
            let request = dialer.request(method, self.token.as_ref())?;
            let (response, mut requests) = sender.clone().ready().await?.send_request(request, false)?;
            let _ = requests.send_data(stream::subscription(xds, &node, ResourceType::Cluster), false);
            // Silence says nothing against the token.
            let Ok(first) = timeout(RESOURCE_WAIT, first_response(response)).await else { return Ok(()) };
            match first? {
                FirstResponse::Data(..) => return Ok(()),
                FirstResponse::Status { code: UNIMPLEMENTED, .. } | FirstResponse::NotGrpc => {}
                FirstResponse::Status { code, message } => {
                    let words = redacted(message, self.token.as_ref());
                    return Err(DialError::Explained(dialer.explain_status(code, &words)));
                }
            }
        }
        Err(DialError::Explained(dialer.not_xds()))
    }
}
