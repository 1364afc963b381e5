//! Decides which calls pass. Consul's gRPC port serves much else, which Envoy has no business with.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Method {
    /// This stream sends every resource of a type each time.
    Discovery,
    DeltaDiscovery,
    /// Consul 1.8 has Envoy ask it about each new connection.
    IntentionCheck,
}

impl Method {
    /// Takes any version of each service.
    pub(super) fn of(path: &str) -> Option<Self> {
        let (service, method) = path.strip_prefix("/envoy.service.")?.split_once('/')?;
        let [package, version, service] = Vec::from_iter(service.split('.'))[..] else { return None };
        if !version.starts_with('v') || !version.chars().all(|c| c.is_ascii_alphanumeric()) {
            return None;
        }
        match (package, service, method) {
            ("discovery", "AggregatedDiscoveryService", "StreamAggregatedResources") => Some(Self::Discovery),
            ("discovery", "AggregatedDiscoveryService", "DeltaAggregatedResources") => Some(Self::DeltaDiscovery),
            ("auth", "Authorization", "Check") => Some(Self::IntentionCheck),
            _ => None,
        }
    }

    /// The relay holds at most this many bytes of a call's requests. Consul itself takes no message over 4 MiB.
    pub(super) fn buffer_limit(self) -> usize {
        if self == Self::IntentionCheck { 64 << 10 } else { 4 << 20 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{ADS_V2, ADS_V3};

    #[test]
    fn only_discovery_and_the_intention_check_pass_in_any_version() {
        assert_eq!(Method::of(ADS_V2), Some(Method::Discovery));
        assert_eq!(Method::of(&ADS_V3.replace("v3", "v4alpha")), Some(Method::DeltaDiscovery));
        assert_eq!(Method::of("/envoy.service.auth.v2alpha.Authorization/Check"), Some(Method::IntentionCheck));
        for other in [
            "/hashicorp.consul.connectca.ConnectCAService/Sign",
            "/envoy.service.auth.v3.Authorization/Check/../../hashicorp.consul.acl.ACLService/Logout",
            "/envoy.service.auth.v%2f.Authorization/Check",
            "/envoy.service.secret.v3.SecretDiscoveryService/StreamSecrets",
            "/",
        ] {
            assert_eq!(Method::of(other), None, "{other}");
        }
    }
}
