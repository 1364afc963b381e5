//! The variables that a task is given. No I/O.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pillion_consul::Endpoint;
use pillion_schemas::kinds::workload::{Mapping, Service};
use pillion_schemas::text::fill_in;

use crate::launch::{HTTP_SOCKET, Member, TOKEN};
use crate::registration::Place;

impl Member<'_> {
    pub(crate) fn environment(&self, place: &Place<'_>, consul: &Endpoint) -> BTreeMap<String, String> {
        let mut env = BTreeMap::new();
        let mut set =
            |name: &str, value: &dyn ToString| env.insert(format!("NOMAD_{}", variable(name)), value.to_string());
        let (cpu, memory) = self.resources();
        let fixed: [(_, &dyn ToString); 9] = [
            ("ALLOC_ID", &place.group.id),
            ("JOB_NAME", &place.group.name),
            ("GROUP_NAME", &place.group.name),
            ("TASK_NAME", &self.name),
            ("ALLOC_DIR", &"/alloc"),
            ("TASK_DIR", &"/local"),
            ("SECRETS_DIR", &"/secrets"),
            ("CPU_LIMIT", &cpu),
            ("MEMORY_LIMIT", &memory),
        ];
        for (name, value) in fixed {
            set(name, value);
        }
        for (label, Mapping { ip, port, to }) in place.ports {
            // In the host's network nothing is mapped.
            let (inner, address) = (if self.is_isolated { to } else { port }, std::net::SocketAddr::new(*ip, *port));
            let all: [(_, &dyn ToString); 7] = [
                ("PORT", inner),
                ("ALLOC_PORT", inner),
                ("HOST_PORT", port),
                ("IP", ip),
                ("HOST_IP", ip),
                ("ADDR", &address),
                ("HOST_ADDR", &address),
            ];
            for (name, value) in all {
                set(&format!("{name}_{label}"), value);
            }
        }
        for upstream in place.spec.services.iter().flat_map(Service::upstreams) {
            let (name, address) = (&upstream.destination_name, upstream.address());
            set(&format!("UPSTREAM_ADDR_{name}"), &address);
            set(&format!("UPSTREAM_IP_{name}"), &address.ip());
            set(&format!("UPSTREAM_PORT_{name}"), &address.port());
        }
        if let Some((service, [admin, ready])) =
            self.proxy_of.and_then(|service| Some((service, place.listeners(service)?)))
        {
            set(&format!("ENVOY_ADMIN_ADDR_{}", service.name), &admin);
            service.connect.gateway.as_ref().map(|_| set(&format!("ENVOY_READY_ADDR_{}", service.name), &ready));
        }
        env.extend(self.native_of.into_iter().flat_map(|service| self.consul_variables(service, consul)));
        // The task's own win.
        let own =
            Vec::from_iter(self.settings.env.iter().map(|(name, value)| (name.clone(), interpolate(value, &env))));
        env.extend(own);
        env
    }

    fn consul_variables(&self, service: &Service, consul: &Endpoint) -> Vec<(String, String)> {
        let address = if self.has_http_socket(consul) { format!("unix://{HTTP_SOCKET}") } else { consul.authority() };
        let mut all = vec![("CONSUL_HTTP_ADDR", address)];
        // A file, since variables show in `docker inspect`.
        all.extend(service.token.as_ref().map(|_| ("CONSUL_HTTP_TOKEN_FILE", format!("/secrets/{TOKEN}"))));
        let tenancy =
            [("CONSUL_NAMESPACE", &consul.tenancy.namespace), ("CONSUL_PARTITION", &consul.tenancy.partition)];
        all.extend(tenancy.into_iter().filter_map(|(variable, name)| Some((variable, name.clone()?))));
        if let Some(tls) = &consul.tls {
            all.extend([("CONSUL_HTTP_SSL", "true".into()), ("CONSUL_HTTP_SSL_VERIFY", tls.verify.to_string())]);
            all.push(("CONSUL_TLS_SERVER_NAME", tls.server_name.clone().unwrap_or_else(|| consul.host.clone())));
            all.extend(tls_files(consul).map(|(variable, name, _)| (variable, format!("/secrets/{name}"))));
        }
        all.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }
}

/// What a native task gets a copy of: the variable, the copy's name, and the original.
pub(crate) fn tls_files(consul: &Endpoint) -> impl Iterator<Item = (&'static str, &'static str, &PathBuf)> {
    let files = consul.tls.iter().flat_map(|tls| {
        [
            ("CONSUL_CACERT", "consul_ca_file.pem", &tls.ca_file),
            ("CONSUL_CLIENT_CERT", "consul_cert_file.pem", &tls.client_cert),
            ("CONSUL_CLIENT_KEY", "consul_key_file.pem", &tls.client_key),
        ]
    });
    files.filter_map(|(variable, name, path)| Some((variable, name, path.as_ref()?)))
}

fn variable(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

/// Fills in `${NAME}`. What is not in `env` is left for the task's own shell.
pub(crate) fn interpolate(text: &str, env: &BTreeMap<String, String>) -> String {
    fill_in(text, |name| env.get(name).or_else(|| env.get(&name.replace('-', "_"))).map(String::as_str))
}
