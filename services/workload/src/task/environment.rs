//! The variables that a task is given.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use pillion_consul::Endpoint;
use pillion_schemas::kinds::workload::{Mapping, Service, variable};
use pillion_schemas::text::fill_in;

use super::{TOKEN, TaskSpec};
use crate::group::{HTTP_SOCKET, SOCKETS};
use crate::registration::Placement;

type Variables = BTreeMap<String, String>;

fn set(env: &mut Variables, name: &str, value: &dyn ToString) {
    env.insert(format!("NOMAD_{}", variable(name)), value.to_string());
}

impl Placement<'_> {
    /// Returns the variables that need no task. `is_isolated` says whether the ports are seen from another network than the host's.
    pub(crate) fn variables(&self, is_isolated: bool) -> Variables {
        let mut env = Variables::new();
        set(&mut env, "ALLOC_ID", &self.group.id);
        set(&mut env, "JOB_NAME", &self.group.name);
        set(&mut env, "GROUP_NAME", &self.group.name);
        for (label, Mapping { ip, port, to }) in self.ports {
            // In the host's network nothing is mapped.
            let inner = if is_isolated { to } else { port };
            let address = SocketAddr::new(*ip, *port);
            set(&mut env, &format!("PORT_{label}"), inner);
            set(&mut env, &format!("ALLOC_PORT_{label}"), inner);
            set(&mut env, &format!("HOST_PORT_{label}"), port);
            set(&mut env, &format!("IP_{label}"), ip);
            set(&mut env, &format!("HOST_IP_{label}"), ip);
            set(&mut env, &format!("ADDR_{label}"), &address);
            set(&mut env, &format!("HOST_ADDR_{label}"), &address);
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

impl TaskSpec<'_> {
    /// Returns the variables that start with `NOMAD_`.
    pub(crate) fn variables(&self, place: &Placement<'_>) -> Variables {
        let mut env = place.variables(self.is_isolated);
        set(&mut env, "TASK_NAME", &self.name);
        set(&mut env, "ALLOC_DIR", &"/alloc");
        set(&mut env, "TASK_DIR", &"/local");
        set(&mut env, "SECRETS_DIR", &"/secrets");
        set(&mut env, "CPU_LIMIT", &self.cpu_mhz());
        set(&mut env, "MEMORY_LIMIT", &self.memory_mib());
        if let Some(service) = self.proxy_of
            && let Some([admin, ready]) = place.listeners(service)
        {
            set(&mut env, &format!("ENVOY_ADMIN_ADDR_{}", service.name), &admin);
            if service.connect.gateway.is_some() {
                set(&mut env, &format!("ENVOY_READY_ADDR_{}", service.name), &ready);
            }
        }
        env
    }

    pub(crate) fn environment(&self, place: &Placement<'_>) -> Variables {
        let mut env = self.variables(place);
        if let Some(service) = self.native_of {
            env.extend(self.consul_variables(service, place.consul));
        }
        // The task's own variables win.
        let own = self.settings.env.iter().map(|(name, value)| (name.clone(), interpolate(value, &env)));
        env.extend(Vec::from_iter(own));
        env
    }

    fn consul_variables(&self, service: &Service, consul: &Endpoint) -> Vec<(String, String)> {
        let address =
            if self.has_http_socket(consul) { format!("unix://{SOCKETS}/{HTTP_SOCKET}") } else { consul.authority() };
        let mut all = vec![("CONSUL_HTTP_ADDR", address)];
        // The token goes in a file, since variables show in `docker inspect`.
        all.extend(service.token.as_ref().map(|_| ("CONSUL_HTTP_TOKEN_FILE", format!("/secrets/{TOKEN}"))));
        all.extend(consul.tenancy.namespace.clone().map(|name| ("CONSUL_NAMESPACE", name)));
        all.extend(consul.tenancy.partition.clone().map(|name| ("CONSUL_PARTITION", name)));
        if let Some(tls) = &consul.tls {
            all.extend([("CONSUL_HTTP_SSL", "true".into()), ("CONSUL_HTTP_SSL_VERIFY", tls.verify.to_string())]);
            all.push(("CONSUL_TLS_SERVER_NAME", tls.server_name.clone().unwrap_or_else(|| consul.host.clone())));
            all.extend(tls_files(consul).map(|(variable, name, _)| (variable, format!("/secrets/{name}"))));
        }
        all.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }
}

/// Lists the files that a native task gets a copy of: the variable, the copy's name, and the original.
pub(super) fn tls_files(consul: &Endpoint) -> impl Iterator<Item = (&'static str, &'static str, &PathBuf)> {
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
