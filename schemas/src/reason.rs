//! Reason codes. `pillion explain`, the troubleshooting page and default hints all come from here.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    General,
    Consul,
    Nodes,
    Images,
    Entries,
    Volumes,
    Workloads,
    Rollouts,
    Nomad,
}

macro_rules! reasons {
    ($($area:ident { $($name:ident: $cause:literal => $fix:literal,)* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum Reason { $($($name,)*)* }

        impl Reason {
            pub const ALL: &[Self] = &[$($(Self::$name,)*)*];

            pub fn as_str(self) -> &'static str {
                match self { $($(Self::$name => stringify!($name),)*)* }
            }

            pub fn area(self) -> Area {
                match self { $($(Self::$name => Area::$area,)*)* }
            }

            pub fn cause(self) -> &'static str {
                match self { $($(Self::$name => $cause,)*)* }
            }

            pub fn fix(self) -> &'static str {
                match self { $($(Self::$name => $fix,)*)* }
            }
        }
    };
}

reasons! {
    General {
        NotServed: "From `get --stuck`: no service serves the resource's scope, and none has ever answered it"
            => "Start the service. If the scope is misspelt, take the message back with `pillion delete --withdraw`",
        NotPickedUp: "From `get --stuck`: a service serves the scope, but has not answered the last message"
            => "See that service's `/readyz` and its log; `pillion services` shows where it runs",
        ServiceStopped: "From the command line: the resource has a status, but the service that keeps it true does not answer"
            => "Start the service. If its node is gone for good, run `pillion node forget`",
        SpecLost: "From `get --stuck`: NATS has lost its data. The service goes on with the last spec, which cannot be exported"
            => "Apply the resource again, from its files or from an export",
        Rewound: "NATS has gone back in time, as after a restore or a power cut, and has lost the resource's newest message. Nothing newer is undone"
            => "Apply the resource again as it should be now, or delete it",
        RecordDamaged: "A stored record fails its checksum, and what it could be rebuilt from is not at hand"
            => "Apply the resource again, or delete it. Check the disk under `--state-dir`, or NATS's",
        SpecOutdated: "An earlier version accepted the spec, and this one refuses it. What it made is left as it is"
            => "Correct what the message names and apply it again, or delete it. The changelog lists the upgrade steps",
        InvalidMessage: "The message is malformed, over a limit, or asks for a change that is not allowed. The last accepted message stays in force"
            => "Correct the message and send it again; `pillion validate -f FILE` checks it offline",
        SecretMissing: "The spec names a secret, and the service cannot read a usable file of that name"
            => "Create the file in the service's `--secrets-dir`, readable by the service's user",
        Conflict: "Another resource, or another program, already manages the same entry, service id or volume"
            => "Delete or rename one of the two",
        Unsupported: "The spec asks for something that this version of pillion, or the server behind it, cannot do"
            => "Remove the setting that the message names, or upgrade",
        StateUnavailable: "The service cannot read or write its own record of the resource, so it leaves the world alone"
            => "Check NATS and the disk under `--state-dir`; a record from a newer pillion needs that version",
        NatsDenied: "The service's NATS user lacks a permission that it needs"
            => "Give the user what `pillion permissions ROLE` prints, and reload the NATS servers",
        FileError: "The service cannot read, write or remove a file or directory"
            => "Check the path's owner, mode and free space",
        NotConverging: "Every write succeeds, yet the world still differs from the spec"
            => "Look for another program that changes the same object, or a field that the server rewrites",
    }
    Consul {
        ConsulUnreachable: "The Consul agent does not answer"
            => "Start the agent, or correct `CONSUL_HTTP_ADDR`",
        ConsulNoLeader: "The agent answers, but its cluster has no leader or no reachable server"
            => "Check the servers with `consul operator raft list-peers`",
        ConsulRefused: "Consul refused the request; the message carries its words"
            => "Change the spec as Consul's answer says",
        ConsulOverloaded: "The agent or its servers are turning requests away, because of a limit on their rate or on connections"
            => "Raise `limits.rpc_rate` or `limits.http_max_conns_per_client` on the agent, or find what floods it",
        TokenMissing: "Consul's ACLs are on, and no token was given for the request, or for the proxy's Envoy"
            => "Set `CONSUL_HTTP_TOKEN_FILE` for the service, or name a secret in a proxy's `token`",
        TokenNotFound: "Consul does not know the token: it is mistyped, deleted or expired"
            => "Put a valid token in its file; it is read again at each use. An agent remembers an unknown token for 30 s",
        TokenDenied: "The token is valid, but lacks a permission. As a warning: it may hide some instances of an upstream"
            => "Add the permissions that the message names to the token's policy",
        TokenExpiring: "A warning: the token is in the last tenth of its life (at least an hour, at most two weeks)"
            => "Put a new token in its file, and restart Envoy if the proxy's `sha256` changes",
        LoginRefused: "The auth method gave no token for the bearer token"
            => "Check the bearer token's issuer, audience and expiry against `consul acl auth-method read`",
        CertificateExpiring: "A warning: a certificate is in the last tenth of its life (at least an hour, at most two weeks)"
            => "Renew the certificate that the message names",
        CertificateExpired: "Consul's certificate, or the client's, is outside its validity period"
            => "Renew the agent's certificate, then run `consul reload`",
        CertificateUntrusted: "Consul's certificate is not signed by a CA that the service trusts"
            => "Point `CONSUL_CACERT` at the CA that signed the agent's certificate",
        CertificateNameMismatch: "Consul's certificate does not name the address that the service uses"
            => "Use a name that the certificate holds, or set `CONSUL_TLS_SERVER_NAME`",
        ClientCertificateRequired: "Consul wants a client certificate, and got none that it accepts"
            => "Set `CONSUL_CLIENT_CERT` and `CONSUL_CLIENT_KEY`",
        SchemeMismatch: "One side speaks TLS and the other does not, or the port is not the one of Consul's that was meant"
            => "Correct the scheme and port in `CONSUL_HTTP_ADDR` or `CONSUL_GRPC_ADDR`",
        ConnectDisabled: "The service mesh is switched off in Consul"
            => "Set `connect { enabled = true }` on the servers and restart them",
        GrpcDisabled: "The agent's gRPC port is off, so Envoy cannot get its configuration"
            => "Set `ports { grpc = 8502 }` on the agent and restart it",
        GrpcUnreachable: "The agent's gRPC port does not answer"
            => "Check the agent's `ports` and `addresses`, and `CONSUL_GRPC_ADDR` or the proxy's `xds_address`",
        ProxyNotRegistered: "The agent has no proxy or gateway with this id"
            => "Register it, or correct `proxy_id`",
        NotAProxy: "The id belongs to an ordinary service, which has no bootstrap"
            => "Give the id of its sidecar, which is the service's with `-sidecar-proxy` added",
        PortConflict: "Two listeners of one proxy, or two services on one address, have the same port. As a warning: they may be in different networks"
            => "Give one of the two that the message names another port",
        UpstreamNotServed: "Consul gives the proxy no listener, or no endpoints, for an upstream or a gateway's service"
            => "Give the token that registered the proxy read on that service, on its sidecar and on nodes",
        RegisteredElsewhere: "A warning from `run`: Consul reads the proxy's intentions and upstreams with the token that registered it, which `run` cannot check or replace"
            => "Give `run` the service's file. Or register the service again with a new token before you revoke the old one",
        ConfigRejected: "A relayed Envoy has rejected what Consul sent it; the message carries its words"
            => "Free the port or correct the setting that Envoy names. It is sent its configuration again every 10 s",
        EnvoyNotConnected: "A relayed Envoy has no stream to Consul, has yet to take its listeners, or does not answer"
            => "See Envoy's log. It must run as the owner of the relay's socket, and see it at the path in its bootstrap",
        ServiceUnhealthy: "A check of a running service or of its sidecar is critical, so it may get no requests. For a proxy this is a warning"
            => "Mend what the check's output in Consul names, correct the check, or end the maintenance",
        UpstreamDown: "A running sidecar has an upstream with no healthy instance in the mesh. For a proxy this is a warning"
            => "Start that service with a sidecar, mend its failing check, or end its or its node's maintenance. If the wrong service or datacenter is named, correct the upstream or the config entry that leads there",
        UpstreamDenied: "Consul's intentions deny a running sidecar one of its upstreams. For a proxy this is a warning"
            => "Allow it with an intention, or remove the upstream",
        InvalidProxyConfig: "An `envoy_*` setting in the proxy's `Config`, or in proxy-defaults, cannot go into a bootstrap, or Consul cannot use one of the proxy's settings"
            => "Correct the setting that the message names, in the service's definition or in proxy-defaults",
    }
    Nodes {
        FactUnknown: "The node agent cannot detect something about its machine"
            => "Give it with the flag that the message names",
    }
    Images {
        NodeUnknown: "The node's platform, or the Envoy versions that its Consul supports, are not known, and the resolver never guesses"
            => "Run `pillion-node` on the node, or set `platform` in the spec, such as `linux/arm64`",
        ImageNotFound: "The registry has no image of that name and tag"
            => "Correct the image's name, or push it to the registry",
        WrongArchitecture: "The image holds no Envoy that the node's processor can run"
            => "Name an image that was built for the node's platform",
        RegistryUnreachable: "The registry is down, rate-limited or refusing, so the image cannot be checked"
            => "Check the registry's address and credentials",
    }
    Entries {
        NotOwned: "The entry exists, and was written by hand or by another installation. It is left untouched"
            => "Set `adopt: true` to take it over, or choose another name",
        ProtocolMismatch: "A service's protocol is not the one that a listener, a route, a router, a splitter or an intention needs"
            => "Set the service's protocol in its service-defaults entry, or change the entry that needs another. An `ingress` can set `manage_protocols: true`",
        Contested: "Something else keeps changing the entry back, so repairs are slowed. It is a warning between them"
            => "Stop the other writer, such as a Nomad job that declares the same gateway, or another pillion with `adopt`",
        EntryPending: "The entry has to wait for another one, which the message names"
            => "If this lasts, see the status of the resource that the message names",
        EntryBlocked: "The change does not fit another entry: it needs something that is not declared, or takes away something that is in use"
            => "Declare, change or delete the entry that the message names",
        NotAccepted: "Consul has stored the API gateway or the route, but has not put it to work; the message carries its condition"
            => "Correct what the message names: a route's parent, listener or hostnames, a service's protocol, or a gateway's certificate",
    }
    Volumes {
        VolumeUnknown: "The claim names a volume that is not declared, has not been made yet, or is being deleted"
            => "Apply the `volume` resource, with the plugin's id as its scope, or see that resource's status",
        VolumeMissing: "The plugin says that it has no volume with this id"
            => "Correct `external_id`. If pillion made the volume and something else has deleted it, delete the resource and apply it again",
        VolumeUnchecked: "A warning: the plugin cannot say whether the volume exists"
            => "Claim it to find out",
        VolumeAbnormal: "A warning: the plugin reports that the volume is in a bad condition; the message carries its words"
            => "See the plugin's log, and the storage's own tools",
        ExpansionPending: "The volume can finish growing only on a node. It is a warning if the storage has grown, and only the file system is left"
            => "Claim the volume",
        PluginUnable: "The plugin does not offer what the spec needs, such as expansion, an access mode or a mount group"
            => "Change the spec as the message says, or switch the feature on in the plugin",
        OutsideTopology: "The claim's node is not in a zone, or other place, from which the volume can be reached"
            => "Claim the volume on a node that has the labels in the message",
        NodeFull: "The node has as many of the plugin's volumes as the plugin allows"
            => "Release another claim on that node, or use another node",
        NotReadOnly: "The claim is read-only, and the plugin has published it writable. It is a warning, unless another node may write meanwhile"
            => "Make sure that nothing writes there, or use a plugin that keeps to read-only",
        VolumeInUse: "Other claims hold the volume"
            => "Release or delete the claims that the message names",
        PluginUnreachable: "The CSI plugin's socket does not answer. Nothing is unmounted or detached meanwhile"
            => "Start the plugin, or correct `--plugin`",
        PluginError: "The CSI plugin answered with an error; the message carries its words"
            => "See the plugin's log. The call is repeated until it succeeds",
        NodeUnreachable: "The node's CSI service does not answer. Time alone never takes a volume from a node"
            => "Start `pillion-csi node` on that node. If the machine is off for certain, run `pillion volume detach PLUGIN VOLUME NODE --node-is-off`",
        NodeIsUp: "The claim says that its node is off, but the node answers"
            => "Remove `node_is_off`; the node can release the volume itself",
        StillMounted: "The plugin was asked to unmount the volume, and the mount table still shows it. Nothing is detached meanwhile. From `audit`: Nomad has let go of a volume that its node has not unmounted"
            => "Stop what uses the mount (`fuser -vm PATH`), or unmount it by hand",
        MountNotShared: "The plugin says that it has mounted the volume, and the node does not see the mount"
            => "Give the plugin the node's `--root` with shared mount propagation (`:rshared`, or `Bidirectional`). If it sees that at another path, set `--plugin-path`",
        PathNotAllowed: "The paths in `existing` are not ones that the node may release"
            => "Correct the paths, or add their directory to the node's `--existing-root`",
        UnexplainedMount: "A warning: a node has a mount under its `--root` that no claim explains. It is left alone"
            => "Unmount it by hand, or release it with a claim's `existing`",
        UnexplainedAttachment: "A warning: the plugin says that the volume is attached to a node where no claim holds it. It is left alone"
            => "Release it with a claim's `existing`, or detach it with the storage's own tools",
        DetachAssumed: "A warning: the plugin never confirmed a step of the release, and `assume_detached` let the claim go"
            => "Check in the storage's own tools that the volume is detached, then delete the claim",
    }
    Workloads {
        PartPending: "The group waits for one of its images, proxies or claims, or for its own next step"
            => "See its parts with `pillion get -l pillion-workload=NAME`",
        DriverDisabled: "A task names a driver that the node's runner does not have switched on"
            => "Start the runner with that `--driver`, or use another node",
        DriverError: "Docker or runc does not answer, or cannot start or stop a task; the message carries its words"
            => "Correct the task as the message says. It is tried again",
        TaskFailed: "A task has ended. It is started again after a pause, which doubles"
            => "On the node, run `pillion serve workload logs WORKLOAD TASK`",
        OutOfMemory: "A task reached its memory limit, and the kernel killed it"
            => "Raise the task's `resources.memory`; a proxy's is in its `sidecar_task`",
        NetworkError: "The group's ports or its network cannot be set up or torn down"
            => "Check the runner's `--cni-path` and `--cni-config-dir`, and that it runs as root on the host",
        NodeDraining: "The node is draining, so the group is deregistered and stopped, and its volumes are released"
            => "Declare the workload on another node and delete this one, or run `pillion node undrain`",
        NodeIneligible: "The node takes no new work, so the group is not started"
            => "Declare the workload on another node, or set `eligible: true` in the node's spec",
    }
    Rollouts {
        RollingOut: "The rollout is changing nodes, or changing them back"
            => "Wait, or follow its nodes with `pillion watch -l pillion-rollout=SCOPE.NAME`",
        RolloutReverted: "The change failed on a node, so the nodes were sent the last template that had reached them all"
            => "Correct the spec. Or mend the node, and try the same spec again with `pillion apply --force`",
        RolloutHalted: "The change failed on a node and goes no further, because of `on_failure: halt` or for want of an earlier template"
            => "Correct the spec or run `pillion rollback`. Or mend the node, and the rollout goes on by itself",
        NodeFailed: "A template that works on other nodes fails on this one, or uses meta that the node lacks"
            => "Mend the node, or take it out of the rollout by changing its meta",
        NodeSilent: "The node's agent, or the service of its resource, does not answer. The rollout has gone on without it"
            => "Start its services; `pillion services` lists those that run. If it is gone for good, run `pillion node forget`",
        NoNodes: "No node's meta matches the rollout's `nodes`, or all that the change concerns are draining"
            => "Compare `nodes` with the `meta` that `pillion get node -o json` shows, or undrain a node",
    }
    Nomad {
        NomadUnreachable: "Nomad's agent does not answer, or cannot reach its servers or the node"
            => "Start the agent, or correct `NOMAD_ADDR`",
        NomadDenied: "Nomad's ACLs deny the request: the token is missing, unknown or too weak"
            => "Set `NOMAD_TOKEN` to one with the policy that `pillion permissions ROLE -o nomad` prints",
        NomadRefused: "Nomad refused the request; the message carries its words"
            => "See the log of Nomad's agent",
        EnvoyUnsupported: "From `audit`: a job or a node names an Envoy that the node's Consul does not support"
            => "Name a version that the message lists, or use `${NOMAD_envoy_version}` in the image's name",
        EnvoyOutdated: "From `audit`: a job or a node names an Envoy that works now, and that an upgrade of Consul is about to drop"
            => "Move to a newer Envoy before you upgrade Consul",
        JobNotPlaced: "From `audit`: a mesh job has fewer allocations than it asks for; the message carries the scheduler's words"
            => "See `nomad job status`, and correct the job or give it a node that fits",
        AllocationFailed: "From `audit`: an allocation of a mesh job has failed, keeps restarting or does not start; the message carries Nomad's words"
            => "See `nomad alloc status` and `nomad alloc logs`",
        StillStarting: "From `audit`: an allocation is younger than `--grace` and not yet up, so nothing can be said of it"
            => "Run the audit again in a moment",
        ServiceMissing: "From `audit`: an allocation runs, and Consul's catalog lacks its service or its sidecar"
            => "The Nomad client's log says why, under `consul.sync`. If it is silent, see the log of that node's Consul agent",
        RegistrationLeftOver: "From `audit`: Consul still has services of an allocation that has ended or is gone, and may send them requests"
            => "`pillion audit --fix` removes them, or says what to run. The Nomad client's log says why it left them, under `consul.sync`",
        BootstrapFailed: "From `audit`: Nomad could not make a proxy's bootstrap, for a cause that has no code of its own"
            => "Run `pillion doctor` on that node, with the Consul settings of Nomad's client",
        EntryUndeclared: "From `audit`: neither a job nor pillion declares this ingress entry. Nomad never deletes one"
            => "Delete it with `consul config delete`, or declare it: `pillion export --from consul` prints it as a resource",
        EntryDiffers: "From `audit`: the ingress entry is missing, or is not what its job declares. Nomad writes it only on a submit"
            => "Submit the job again, or change the job to match the entry",
        ClaimStuck: "From `audit`: an allocation has ended, and still holds its volume in Nomad"
            => "Mend the volume's plugin; Nomad keeps trying. Make sure that the node has unmounted the volume before anything detaches it",
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// A reason as a status carries it. A newer service may send one that this version lacks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Code {
    Known(Reason),
    Newer(String),
}

impl From<Reason> for Code {
    fn from(reason: Reason) -> Self {
        Self::Known(reason)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known(reason) => reason.fmt(f),
            Self::Newer(code) => f.pad(code),
        }
    }
}

impl JsonSchema for Code {
    fn schema_name() -> Cow<'static, str> {
        "Reason".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        // Not an `enum`: a validator built today has to pass the codes of later releases.
        json_schema!({
            "description": "A reason code. Later releases may add more.",
            "type": "string",
            "examples": Reason::ALL,
        })
    }
}
