//! The kinds of config entry that pillion knows something about.

macro_rules! entry_kinds {
    ($($variant:ident = $name:literal,)*) => {
        /// The kinds are in an order in which Consul takes them: each needs only earlier ones.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum EntryKind {
            $($variant,)*
            /// Consul alone judges an entry of any other kind.
            Other,
        }

        impl EntryKind {
            pub const KNOWN: &[Self] = &[$(Self::$variant,)*];

            pub fn of(name: &str) -> Self {
                match name {
                    $($name => Self::$variant,)*
                    _ => Self::Other,
                }
            }

            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                    Self::Other => "",
                }
            }
        }
    };
}

entry_kinds! {
    Mesh = "mesh",
    JwtProvider = "jwt-provider",
    SamenessGroup = "sameness-group",
    ProxyDefaults = "proxy-defaults",
    ServiceDefaults = "service-defaults",
    Resolver = "service-resolver",
    Splitter = "service-splitter",
    Router = "service-router",
    Intentions = "service-intentions",
    ExportedServices = "exported-services",
    TerminatingGateway = "terminating-gateway",
    InlineCertificate = "inline-certificate",
    FileSystemCertificate = "file-system-certificate",
    ApiGateway = "api-gateway",
    BoundApiGateway = "bound-api-gateway",
    HttpRoute = "http-route",
    TcpRoute = "tcp-route",
    IngressGateway = "ingress-gateway",
    RequestLimit = "control-plane-request-limit",
}

impl EntryKind {
    /// Gives the name of the one entry that a kind can have.
    pub fn only_name(self) -> Option<&'static str> {
        match self {
            Self::Mesh => Some("mesh"),
            Self::ProxyDefaults => Some("global"),
            _ => None,
        }
    }

    /// Tells whether entries of this kind belong to a whole partition, and so are in its namespace `default`.
    pub fn is_partition_wide(self) -> bool {
        use EntryKind::*;
        matches!(self, Mesh | JwtProvider | SamenessGroup | ProxyDefaults | ExportedServices | RequestLimit)
    }

    pub fn is_route(self) -> bool {
        matches!(self, Self::HttpRoute | Self::TcpRoute)
    }

    /// Tells whether entries of this kind are part of a service's discovery chain, which says where its requests go.
    pub fn is_in_chain(self) -> bool {
        matches!(self, Self::Resolver | Self::Splitter | Self::Router)
    }
}
