//! The roles that one NATS user plays, and what they need of NATS.

use pillion_bus::{Grants, NatsArgs, Stream, USUAL_INBOX};
use pillion_schemas::Segment;
use pillion_sys::UsageError;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Role {
    /// pillion-resolver
    Resolver,
    /// pillion-ingress, for --datacenter
    Ingress,
    /// pillion-csi controller, for each --plugin
    CsiController,
    /// pillion-csi node, on --node, for each --plugin
    CsiNode,
    /// pillion-bootstrap, on --node
    Bootstrap,
    /// pillion-node, on --node
    Node,
    /// pillion-workload, on --node
    Workload,
    /// pillion-nomad, for --cluster
    Nomad,
    /// pillion-rollout
    Rollout,
    /// pillion audit, which needs no NATS
    Audit,
    /// pillion-monitor
    Monitor,
    /// Reads everything and changes nothing: status, get, watch, history, diff, export, services
    Subscriber,
    /// Also sends desired state: apply, delete, rollback, node drain, volume detach
    Publisher,
    /// Also makes streams and removes messages: setup, gc, node forget
    Admin,
}

#[derive(clap::Args)]
pub(crate) struct Roles {
    /// With several, one user can play them all
    #[arg(value_name = "ROLE", required = true)]
    pub(crate) roles: Vec<Role>,
    /// The node's name
    #[arg(long, env = "PILLION_NODE", value_name = "NAME")]
    node: Option<Segment>,
    /// The federation's primary datacenter
    #[arg(long, env = "PILLION_DATACENTER", value_name = "NAME")]
    datacenter: Option<Segment>,
    /// A CSI plugin's id. It can be repeated
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    plugin: Vec<Segment>,
    /// What pillion-nomad's --cluster is
    #[arg(long, env = "PILLION_CLUSTER", value_name = "NAME", default_value = "main")]
    cluster: Segment,
}

impl Roles {
    pub(crate) fn grants(&self, nats: &NatsArgs) -> Result<Grants, UsageError> {
        let mut grants = Grants::default();
        self.roles.iter().try_for_each(|role| self.of_nats(*role, &mut grants))?;
        grants.extend_to(nats.domain());
        Ok(grants)
    }

    /// Gives a name by which the user can be told from others.
    pub(crate) fn name(&self) -> String {
        let roles = self.roles.iter().filter_map(clap::ValueEnum::to_possible_value);
        let words = roles.map(|role| role.get_name().to_owned()).chain(self.node.iter().map(ToString::to_string));
        format!("pillion {}", Vec::from_iter(words).join(" "))
    }

    fn of_nats(&self, role: Role, grants: &mut Grants) -> Result<(), UsageError> {
        let missing = |flag: &str| {
            let name = clap::ValueEnum::to_possible_value(&role).unwrap_or_default();
            UsageError(format!("the role {} needs {flag}", name.get_name()))
        };
        let node = || self.node.as_ref().ok_or_else(|| missing("--node"));
        let plugins = || Some(&self.plugin).filter(|all| !all.is_empty()).ok_or_else(|| missing("--plugin"));
        match role {
            Role::Resolver => pillion_resolver::permissions(grants),
            Role::Ingress => {
                pillion_ingress::permissions(grants, self.datacenter.as_ref().ok_or_else(|| missing("--datacenter"))?)
            }
            Role::CsiController => {
                plugins()?.iter().for_each(|plugin| pillion_csi::permissions::controller(grants, plugin))
            }
            Role::CsiNode => {
                let node = node()?;
                plugins()?.iter().for_each(|plugin| pillion_csi::permissions::node(grants, plugin, node));
            }
            Role::Bootstrap => pillion_bootstrap::permissions(grants, node()?),
            Role::Node => pillion_node::permissions(grants, node()?),
            Role::Workload => pillion_workload::permissions(grants, node()?),
            Role::Nomad => pillion_nomad::permissions(grants, &self.cluster),
            Role::Rollout => pillion_rollout::permissions(grants),
            Role::Audit => {}
            Role::Monitor => pillion_monitor::permissions(grants),
            Role::Subscriber => {
                pillion_client::grant_survey(grants, USUAL_INBOX);
                grants.hear_statuses(">");
                grants.read(Stream::Desired, ">");
                grants.read(Stream::Status, ">");
                grants.call(&pillion_ingress::preview::address("*"));
            }
            Role::Publisher => {
                self.of_nats(Role::Subscriber, grants)?;
                grants.write(Stream::Desired, ">");
            }
            Role::Admin => {
                self.of_nats(Role::Publisher, grants)?;
                Stream::REQUIRED.into_iter().chain([Stream::History]).for_each(|stream| grants.administer(stream));
            }
        }
        Ok(())
    }
}
