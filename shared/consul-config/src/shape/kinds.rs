//! The fields of each kind of entry, as Consul 1.16 has them, and a few of later versions.
//!
//! Names that share a shape are in one text, with spaces between them. A field that is missing here still works: it is
//! passed on, and compared as it stands.

use pillion_schemas::kinds::entry::EntryKind;

use super::Shape::{self, *};

const TEXTS: Shape = List(&Text);
const MODE: Shape = Block(&[("Mode", Text)]);
const NAMED: Shape = Block(&[("Name", Text)]);
const HEADERS: Shape = Block(&[("Add Set", Words), ("Remove", TEXTS)]);
const POLICY: Shape = Block(&[("Mode", Text), ("Regions", TEXTS)]);

const HEALTH_CHECK: Shape = Optional(&Block(&[
    ("Interval", Duration),
    ("MaxFailures", Number),
    ("EnforcingConsecutive5xx MaxEjectionPercent", Optional(&Number)),
    ("BaseEjectionTime", Optional(&Duration)),
]));
const LIMITS: &str = "MaxConnections MaxPendingRequests MaxConcurrentRequests";

const TRANSPARENT_PROXY: Shape = Block(&[("OutboundListenerPort", Number), ("DialedDirectly", Flag)]);
const EXPOSED_PATH: Shape =
    Block(&[("Path Protocol", Text), ("ListenerPort LocalPathPort", Number), ("ParsedFromCheck", Flag)]);
const EXPOSE: Shape = Block(&[("Checks", Flag), ("Paths", List(&EXPOSED_PATH))]);
const EXTENSIONS: Shape =
    List(&Block(&[("Name ConsulVersion EnvoyVersion", Text), ("Required", Flag), ("Arguments", Opaque)]));
const UPSTREAM: Shape = Block(&[
    ("Name Peer EnvoyListenerJSON EnvoyClusterJSON BalanceOutboundConnections", Text),
    ("Protocol", Lower),
    ("ConnectTimeoutMs", Number),
    ("Limits", Block(&[(LIMITS, Optional(&Number))])),
    ("PassiveHealthCheck", HEALTH_CHECK),
    ("MeshGateway", MODE),
]);

const SERVICE_DEFAULTS: Shape = Block(&[
    ("Protocol", Lower),
    ("Mode MutualTLSMode ExternalSNI BalanceInboundConnections", Text),
    ("MaxInboundConnections LocalConnectTimeoutMs LocalRequestTimeoutMs", Number),
    ("TransparentProxy", TRANSPARENT_PROXY),
    ("MeshGateway", MODE),
    ("Expose", EXPOSE),
    ("UpstreamConfig", Block(&[("Defaults", UPSTREAM), ("Overrides", List(&UPSTREAM))])),
    ("Destination", Block(&[("Addresses", TEXTS), ("Port", Number)])),
    ("EnvoyExtensions", EXTENSIONS),
]);

const PROXY_DEFAULTS: Shape = Block(&[
    ("Config", Opaque),
    ("Mode MutualTLSMode", Text),
    ("TransparentProxy", TRANSPARENT_PROXY),
    ("MeshGateway PrioritizeByLocality", MODE),
    ("Expose", EXPOSE),
    ("AccessLogs", Block(&[("Enabled DisableListenerLogs", Flag), ("Type Path JSONFormat TextFormat", Text)])),
    ("EnvoyExtensions", EXTENSIONS),
    ("FailoverPolicy", POLICY),
]);

const MESH_TLS: Shape = Block(&[("TLSMinVersion TLSMaxVersion", Text), ("CipherSuites", TEXTS)]);
const MESH: Shape = Block(&[
    ("TransparentProxy", Block(&[("MeshDestinationsOnly", Flag)])),
    ("AllowEnablingPermissiveMutualTLS", Flag),
    ("TLS", Block(&[("Incoming Outgoing", MESH_TLS)])),
    ("HTTP", Block(&[("SanitizeXForwardedClientCert", Flag)])),
    ("Peering", Block(&[("PeerThroughMeshGateways", Flag)])),
]);

const HTTP_MATCH: Shape = Block(&[
    ("PathExact PathPrefix PathRegex", Text),
    ("Header QueryParam", List(&Block(&[("Name Exact Prefix Suffix Regex", Text), ("Present Invert", Flag)]))),
    ("Methods", List(&Upper)),
]);
const DESTINATION: Shape = Block(&[
    ("Service ServiceSubset PrefixRewrite", Text),
    ("RequestTimeout IdleTimeout", Duration),
    ("NumRetries", Number),
    ("RetryOnConnectFailure", Flag),
    ("RetryOn", TEXTS),
    ("RetryOnStatusCodes", List(&Number)),
    ("RequestHeaders ResponseHeaders", HEADERS),
]);
const ROUTER: Shape =
    Block(&[("Routes", List(&Block(&[("Match", Block(&[("HTTP", HTTP_MATCH)])), ("Destination", DESTINATION)])))]);

const SPLIT: Shape =
    Block(&[("Weight", Percentage), ("Service ServiceSubset", Text), ("RequestHeaders ResponseHeaders", HEADERS)]);
const SPLITTER: Shape = Block(&[("Splits", List(&SPLIT))]);

const TARGET: Shape = Block(&[("Service ServiceSubset Datacenter Peer SamenessGroup", Text)]);
const FAILOVER: Shape = Block(&[
    ("Service ServiceSubset SamenessGroup", Text),
    ("Datacenters", TEXTS),
    ("Targets", List(&TARGET)),
    ("Policy", POLICY),
]);
const HASH_POLICY: Shape = Block(&[
    ("Field FieldValue", Text),
    ("SourceIP Terminal", Flag),
    ("CookieConfig", Optional(&Block(&[("Session", Flag), ("TTL", Duration), ("Path", Text)]))),
]);
const LOAD_BALANCER: Shape = Block(&[
    ("Policy", Text),
    ("RingHashConfig", Block(&[("MinimumRingSize MaximumRingSize", Number)])),
    ("LeastRequestConfig", Block(&[("ChoiceCount", Number)])),
    ("HashPolicies", List(&HASH_POLICY)),
]);
const RESOLVER: Shape = Block(&[
    ("DefaultSubset", Text),
    ("Subsets", Map(&Block(&[("Filter", Text), ("OnlyPassing", Flag)]))),
    ("Redirect", TARGET),
    ("Failover", Map(&FAILOVER)),
    ("PrioritizeByLocality", MODE),
    ("ConnectTimeout RequestTimeout", Duration),
    ("LoadBalancer", LOAD_BALANCER),
]);

const CLAIM: Shape = Block(&[("Path", TEXTS), ("Value", Text)]);
const JWT: Shape = Block(&[("Providers", List(&Block(&[("Name", Text), ("VerifyClaims", List(&CLAIM))])))]);
const SOURCE: Shape = Block(&[
    ("Name Action Description Peer SamenessGroup", Text),
    ("Type", Filled(&Text, "consul")),
    ("Permissions", List(&Block(&[("Action", Text), ("HTTP", HTTP_MATCH), ("JWT", JWT)]))),
    ("Precedence LegacyID LegacyMeta LegacyCreateTime LegacyUpdateTime", Computed),
]);
const INTENTIONS: Shape = Block(&[("Sources", Unordered(&SOURCE)), ("JWT", JWT)]);

const SDS: Shape = Block(&[("ClusterName CertResource", Text)]);
const INGRESS_TLS: Shape =
    Block(&[("Enabled", Flag), ("SDS", SDS), ("TLSMinVersion TLSMaxVersion", Text), ("CipherSuites", TEXTS)]);
const INGRESS_SERVICE: Shape = Block(&[
    ("Name", Text),
    ("Hosts", TEXTS),
    ("TLS", Block(&[("SDS", SDS)])),
    ("RequestHeaders ResponseHeaders", HEADERS),
    (LIMITS, Number),
    ("PassiveHealthCheck", HEALTH_CHECK),
    ("Meta", Words),
]);
const INGRESS_LISTENER: Shape = Block(&[
    ("Port", Number),
    ("Protocol", Filled(&Lower, "tcp")),
    ("TLS", Optional(&INGRESS_TLS)),
    ("Services", List(&INGRESS_SERVICE)),
]);
const INGRESS_GATEWAY: Shape = Block(&[
    ("TLS", INGRESS_TLS),
    ("Listeners", List(&INGRESS_LISTENER)),
    ("Defaults", Block(&[(LIMITS, Number), ("PassiveHealthCheck", HEALTH_CHECK)])),
]);

const TERMINATING_GATEWAY: Shape = Block(&[("Services", List(&Block(&[("Name CAFile CertFile KeyFile SNI", Text)])))]);

const CONSUMERS: Shape = List(&Block(&[("Peer SamenessGroup", Text)]));
const EXPORTED_SERVICES: Shape = Block(&[("Services", List(&Block(&[("Name", Text), ("Consumers", CONSUMERS)])))]);
const SAMENESS_GROUP: Shape = Block(&[("DefaultForFailover IncludeLocal", Flag), ("Members", CONSUMERS)]);

const JWKS_CERTIFICATES: Shape = Block(&[
    ("CaCertificateProviderInstance", Block(&[("InstanceName CertificateName", Text)])),
    ("TrustedCA", Block(&[("Filename EnvironmentVariable InlineString InlineBytes", Text)])),
]);
const BACK_OFF: Shape = Block(&[("BaseInterval MaxInterval", Duration)]);
const REMOTE_JWKS: Shape = Block(&[
    ("URI", Text),
    ("RequestTimeoutMs", Number),
    ("CacheDuration", Duration),
    ("FetchAsynchronously", Flag),
    ("RetryPolicy", Block(&[("NumRetries", Number), ("RetryPolicyBackOff", BACK_OFF)])),
    (
        "JWKSCluster",
        Block(&[("DiscoveryType", Text), ("TLSCertificates", JWKS_CERTIFICATES), ("ConnectTimeout", Duration)]),
    ),
]);
const JWT_LOCATION: Shape =
    Block(&[("Header", Block(&[("Name ValuePrefix", Text), ("Forward", Flag)])), ("QueryParam Cookie", NAMED)]);
const JWT_PROVIDER: Shape = Block(&[
    ("JSONWebKeySet", Block(&[("Local", Block(&[("JWKS Filename", Text)])), ("Remote", REMOTE_JWKS)])),
    ("Issuer", Text),
    ("Audiences", TEXTS),
    ("Locations", List(&JWT_LOCATION)),
    ("Forwarding", Block(&[("HeaderName", Text), ("PadForwardPayloadHeader", Flag)])),
    ("ClockSkewSeconds", Filled(&Number, "30")),
    ("CacheConfig", Block(&[("Size", Number)])),
]);

const CERTIFICATE: Shape = Block(&[("Certificate PrivateKey", Text)]);
const LISTENER_TLS: Shape = Block(&[
    ("Certificates", List(&Block(&[("Kind", Filled(&Text, "inline-certificate")), ("Name SectionName", Text)]))),
    ("MinVersion MaxVersion", Text),
    ("CipherSuites", TEXTS),
]);
const API_LISTENER: Shape =
    Block(&[("Name Hostname", Text), ("Port", Number), ("Protocol", Lower), ("TLS", LISTENER_TLS)]);
const API_GATEWAY: Shape = Block(&[("Listeners", List(&API_LISTENER))]);

const PARENTS: Shape = List(&Block(&[("Kind", Filled(&Text, "api-gateway")), ("Name SectionName", Text)]));
const FILTERS: Shape = Block(&[
    ("Headers", List(&HEADERS)),
    ("URLRewrite", Block(&[("Path", Text)])),
    ("TimeoutFilter", Block(&[("RequestTimeout IdleTimeout", Duration)])),
    ("JWT", JWT),
]);
const ROUTE_MATCH: Shape = Block(&[
    ("Method", Upper),
    ("Path", Block(&[("Match", Filled(&Text, "prefix")), ("Value", Filled(&Text, "/"))])),
    ("Headers Query", List(&Block(&[("Match Name Value", Text)]))),
]);
const ROUTE_SERVICE: Shape =
    Block(&[("Name", Text), ("Weight", Filled(&Number, "1")), ("Filters ResponseFilters", FILTERS)]);
const RULE: Shape =
    Block(&[("Matches", List(&ROUTE_MATCH)), ("Filters ResponseFilters", FILTERS), ("Services", List(&ROUTE_SERVICE))]);
const HTTP_ROUTE: Shape = Block(&[("Parents", PARENTS), ("Hostnames", TEXTS), ("Rules", List(&RULE))]);
const TCP_ROUTE: Shape = Block(&[("Parents", PARENTS), ("Services", List(&NAMED))]);

/// An entry of any kind may have these, at its top.
pub(super) const COMMON: Shape =
    Block(&[("Kind Name", Text), ("Meta", Words), ("CreateIndex ModifyIndex Hash Status", Computed)]);
/// Any block may have these.
pub(super) const TENANCY: Shape = Block(&[("Namespace Partition", Text)]);

pub(super) fn of(kind: EntryKind) -> &'static Shape {
    match kind {
        EntryKind::Mesh => &MESH,
        EntryKind::JwtProvider => &JWT_PROVIDER,
        EntryKind::SamenessGroup => &SAMENESS_GROUP,
        EntryKind::ProxyDefaults => &PROXY_DEFAULTS,
        EntryKind::ServiceDefaults => &SERVICE_DEFAULTS,
        EntryKind::Resolver => &RESOLVER,
        EntryKind::Splitter => &SPLITTER,
        EntryKind::Router => &ROUTER,
        EntryKind::Intentions => &INTENTIONS,
        EntryKind::ExportedServices => &EXPORTED_SERVICES,
        EntryKind::TerminatingGateway => &TERMINATING_GATEWAY,
        EntryKind::InlineCertificate | EntryKind::FileSystemCertificate => &CERTIFICATE,
        EntryKind::ApiGateway => &API_GATEWAY,
        EntryKind::HttpRoute => &HTTP_ROUTE,
        EntryKind::TcpRoute => &TCP_ROUTE,
        EntryKind::IngressGateway => &INGRESS_GATEWAY,
        EntryKind::BoundApiGateway | EntryKind::RequestLimit | EntryKind::Other => &Block(&[]),
    }
}
