//! `pillion permissions`: the least that each role needs of NATS, Consul and Nomad.

use std::collections::BTreeSet;

use pillion_bus::NatsArgs;
use pillion_consul::{Permission, is_older};
use pillion_schemas::kinds::ConsulName;
use pillion_sys::UsageError;
use serde_json::json;

use crate::args::{Role, Roles};
use crate::output;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// Every part, with headings
    Text,
    /// A user's `permissions`, for nats-server's configuration
    Nats,
    /// The rules of a Consul policy
    Consul,
    /// The rules of a Nomad policy
    Nomad,
    Json,
}

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  pillion permissions publisher\n  pillion permissions node bootstrap csi-node --node pi4 --plugin disk -o nats"
)]
pub(crate) struct Permissions {
    #[command(flatten)]
    user: Roles,
    /// Limit bootstrap and workload to this service and its sidecar. It can be repeated [default: any service]
    #[arg(long, value_name = "NAME")]
    service: Vec<ConsulName>,
    /// Let ingress write service-defaults, for `manage_protocols`
    #[arg(long, env = "PILLION_MANAGE_PROTOCOLS", value_parser = pillion_sys::boolean)]
    manage_protocols: bool,
    /// Let ingress write every kind of entry, for `entry` resources
    #[arg(long, env = "PILLION_ENTRIES", value_parser = pillion_sys::boolean)]
    entries: bool,
    /// The oldest Consul that the policy is for. Before 1.11, ingress and --fix need wider rules [default: a current one]
    #[arg(long, env = "PILLION_CONSUL_VERSION", value_name = "VERSION", value_parser = version)]
    consul_version: Option<String>,
    /// Let pillion-nomad pin and undo
    #[arg(long, env = "PILLION_PIN", value_parser = pillion_sys::boolean)]
    pin: bool,
    /// Let the audit repair
    #[arg(long, env = "PILLION_FIX", value_parser = pillion_sys::boolean)]
    fix: bool,
    /// What is printed
    #[arg(short = 'o', long = "output", value_name = "FORMAT", default_value = "text")]
    format: Format,
}

/// Takes `1.8` for `1.8.0`.
fn version(text: &str) -> Result<String, &'static str> {
    let numbers: Result<Vec<u32>, _> = text
        .trim_start_matches('v')
        .split(['+', '-'])
        .take(1)
        .flat_map(|bare| bare.split('.'))
        .map(str::parse)
        .collect();
    match numbers.as_deref() {
        Ok([major, minor] | [major, minor, _]) => Ok(format!("{major}.{minor}.0")),
        _ => Err("expected a version such as 1.8.7"),
    }
}

impl Permissions {
    pub(crate) fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let grants = self.user.grants(nats)?;
        let mut rules: BTreeSet<_> =
            self.user.roles.iter().flat_map(|role| self.of_consul(*role)).map(|permission| permission.rule()).collect();
        // A policy may have only one rule for the prefix "", and each of these includes those after it.
        let for_all_services = [Permission::WriteIntentions, Permission::WriteServices, Permission::ReadServices];
        let present = Vec::from_iter(for_all_services.iter().map(Permission::rule).filter(|rule| rules.contains(rule)));
        rules.retain(|rule| !present.iter().skip(1).any(|narrower| narrower == rule));
        if rules.contains(&Permission::WriteMesh.rule()) && self.consul_version.is_none() {
            output::note("note: Consul has `mesh` rules from 1.11; for an older one, give --consul-version");
        }
        let policy = Vec::from_iter(rules).join("\n");
        let [publish, subscribe] = [&grants.publish, &grants.subscribe]
            .map(|subjects| String::from_iter(subjects.iter().map(|subject| format!("    {}\n", json!(subject)))));
        let nats = format!("permissions {{\n  publish: [\n{publish}  ]\n  subscribe: [\n{subscribe}  ]\n}}");
        let consul = if policy.is_empty() { "# No token is needed." } else { &policy };
        let nomad = self.of_nomad().join("\n");
        // A user whose lists are empty may do anything.
        let needs_nats = !grants.publish.is_empty();
        let parts = [
            needs_nats.then(|| format!("# NATS: in the user's entry\n{nats}")),
            Some(format!("# Consul: the token's policy\n{consul}")),
            (!nomad.is_empty()).then(|| format!("# Nomad: the token's policy\n{nomad}")),
        ];
        output::print(match self.format {
            Format::Text => Vec::from_iter(parts.into_iter().flatten()).join("\n\n"),
            Format::Nats if !needs_nats => return Err(UsageError("an audit needs no NATS user".into()).into()),
            Format::Nomad if nomad.is_empty() => "# No token is needed.".into(),
            Format::Nomad => nomad,
            Format::Nats => nats,
            Format::Consul => consul.into(),
            Format::Json => {
                format!("{:#}", json!({"nats": needs_nats.then_some(grants), "consul": policy, "nomad": nomad}))
            }
        })
    }

    fn of_nomad(&self) -> Vec<String> {
        use pillion_nomad_api::Permission::{ReadAgent, ReadNodes, WriteNodes};
        let [bridges, audits] = [Role::Nomad, Role::Audit].map(|role| self.user.roles.contains(&role));
        let nodes = (bridges || audits).then_some(if (bridges && self.pin) || (audits && self.fix) {
            WriteNodes
        } else {
            ReadNodes
        });
        let mut rules = Vec::from_iter(nodes.map(|permission| permission.rule()));
        if audits {
            let mut capabilities = vec!["list-jobs", "read-job", "read-fs", "csi-list-volume", "csi-read-volume"];
            capabilities.extend(["submit-job", "csi-register-plugin"].into_iter().filter(|_| self.fix));
            let capabilities = json!(capabilities);
            rules.extend([ReadAgent.rule(), format!(r#"namespace "*" {{ capabilities = {capabilities} }}"#)]);
        }
        rules
    }

    fn of_consul(&self, role: Role) -> Vec<Permission> {
        use Permission::*;
        let is_old = self.consul_version.as_deref().is_some_and(|version| is_older(version, [1, 11, 0]));
        let for_gateways = if is_old { WriteOperator } else { WriteMesh };
        match role {
            Role::Resolver | Role::Node => vec![ReadAgent],
            Role::Nomad => vec![ReadAgent, ReadNodes],
            // The runner's token reports the script checks of services that name no token.
            Role::Workload if self.service.is_empty() => vec![ReadAgent, WriteServices],
            Role::Workload => {
                self.service.iter().map(|name| WriteService(name.to_string())).chain([ReadAgent]).collect()
            }
            Role::Audit if self.fix => vec![ReadAgent, ReadNodes, Permission::read_acls(), WriteServices, for_gateways],
            Role::Audit => vec![ReadAgent, ReadNodes, Permission::read_acls(), ReadServices],
            Role::Ingress => {
                let services = if self.manage_protocols { WriteServices } else { ReadServices };
                vec![ReadAgent, for_gateways, if self.entries { WriteIntentions } else { services }]
            }
            // The runner reads services to see who shares a port. With `--share-token`, Envoy finds its upstreams with it too.
            Role::Bootstrap if self.service.is_empty() => vec![ReadAgent, ReadNodes, WriteServices],
            Role::Bootstrap => {
                let names = self.service.iter().flat_map(|name| [name.to_string(), format!("{name}-sidecar-proxy")]);
                names.map(WriteService).chain([ReadAgent, ReadNodes, ReadServices]).collect()
            }
            _ => Vec::new(),
        }
    }
}
