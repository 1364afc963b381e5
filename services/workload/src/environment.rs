//! The variables that a task is given. No I/O.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pillion_consul::Endpoint;
use pillion_schemas::kinds::workload::{Mapping, Service, variable};
use pillion_schemas::text::fill_in;

use crate::launch::{HTTP_SOCKET, Member, TOKEN};
use crate::registration::Place;

type Variables = BTreeMap<String, String>;

fn set(env: &mut Variables, name: &str, value: &dyn ToString) {
    env.insert(format!("NOMAD_{}", variable(name)), value.to_string());
}

impl Place<'_> {
    /// Those that need no task. `is_isolated` says whether the ports are seen from another network than the host's.
    pub(crate) fn variables(&self, is_isolated: bool) -> Variables {
        let mut env = Variables::new();
        set(&mut env, "ALLOC_ID", &self.group.id);
        set(&mut env, "JOB_NAME", &self.group.name);
        set(&mut env, "GROUP_NAME", &self.group.name);
        for (label, Mapping { ip, port, to }) in self.ports {
            // In the host's network nothing is mapped.
            let (inner, address) = (if is_isolated { to } else { port }, std::net::SocketAddr::new(*ip, *port));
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
                set(&mut env, &format!("{name}_{label}"), value);
            }
        }
        for upstream in self.spec.services.iter().flat_map(Service::upstreams) {
            let (name, address) = (interpolate(upstream.destination_name.as_str(), &env), upstream.address());
            set(&mut env, &format!("UPSTREAM_ADDR_{name}"), &address);
            set(&mut env, &format!("UPSTREAM_IP_{name}"), &address.ip());
            set(&mut env, &format!("UPSTREAM_PORT_{name}"), &address.port());
        }
        env
    }
}

impl Member<'_> {
    /// Those that start with `NOMAD_`.
    pub(crate) fn variables(&self, place: &Place<'_>) -> Variables {
        let (mut env, (cpu, memory)) = (place.variables(self.is_isolated), self.resources());
        let fixed: [(_, &dyn ToString); 6] = [
            ("TASK_NAME", &self.name),
            ("ALLOC_DIR", &"/alloc"),
            ("TASK_DIR", &"/local"),
            ("SECRETS_DIR", &"/secrets"),
            ("CPU_LIMIT", &cpu),
            ("MEMORY_LIMIT", &memory),
        ];
        for (name, value) in fixed {
            set(&mut env, name, value);
        }
        if let Some((service, [admin, ready])) =
            self.proxy_of.and_then(|service| Some((service, place.listeners(service)?)))
        {
            set(&mut env, &format!("ENVOY_ADMIN_ADDR_{}", service.name), &admin);
            if service.connect.gateway.is_some() {
                set(&mut env, &format!("ENVOY_READY_ADDR_{}", service.name), &ready);
            }
        }
        env
    }

    pub(crate) fn environment(&self, place: &Place<'_>, consul: &Endpoint) -> Variables {
        let mut env = self.variables(place);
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

/// Fills in `${NAME}`. What is not in `env` is left for the task's own shell.
pub(crate) fn interpolate(text: &str, env: &Variables) -> String {
    fill_in(text, |name| env.get(name).or_else(|| env.get(&name.replace('-', "_"))).map(String::as_str))
}
