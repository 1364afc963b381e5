//! The calls between the controller and its nodes, over NATS. Old and new programs run side by side, so the serde names
//! of these types, and of all that they hold, must not change.

use std::collections::BTreeMap;
use std::time::Duration;

use pillion_schemas::kinds::Size;
use pillion_schemas::kinds::claim::Existing;
use pillion_schemas::{Fault, Segment};
use serde::{Deserialize, Serialize};

use crate::machine::{FencedRequest, MachineId, VolumeReport};
use crate::plugin::Outcome;

/// A node answers within this, if only to say that it is still at work. So a node that dies during
/// a slow call is missed in seconds, not at the call's deadline.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(2);

pub(crate) fn node_address(plugin: &Segment, node: &str) -> String {
    format!("csi.{plugin}.node.{node}")
}

/// A node says here that it is back.
pub(crate) fn return_address(plugin: &Segment, node: &str) -> String {
    format!("csi.{plugin}.up.{node}")
}

/// Every node of a plugin answers here with its name.
pub(crate) fn roll_call_address(plugin: &Segment) -> String {
    format!("csi.{plugin}.roll-call")
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// The node answers with `Result<Placement, Fault>`, and changes nothing.
    Describe { volume_id: String, claim: String, needs_id: bool, existing: Option<Existing> },
    /// The node answers with a [`Reply`].
    Act(Box<FencedRequest>),
    /// The node answers with a [`Reply`], once it has grown the volume at the claim's target.
    Expand { request: Box<FencedRequest>, claim: String, size: Size },
    /// The node answers with `Result<Survey, Fault>`, for the volumes after this one. It keeps a copy of the prefix of
    /// the installation's volumes.
    Survey {
        after: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        prefix: Option<String>,
    },
    /// The node answers with a [`MachineId`].
    Identify,
}

/// A call that counts as done may still have something wrong: a failure that was overruled, or a target that should be
/// read-only and is not.
pub(crate) type Remark = Option<Fault>;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reply {
    /// The request is to be sent again.
    Working,
    Ended(Outcome<Remark>),
    /// The request was meant for another boot, and nothing was done.
    #[serde(rename = "not_for_me")]
    OtherBoot(MachineId),
}

/// A survey is one page of what a node holds.
#[derive(Serialize, Deserialize)]
pub(crate) struct Survey {
    pub(crate) machine: MachineId,
    /// The session changes whenever the node has been out of touch.
    pub(crate) session: u64,
    pub(crate) reports: Vec<VolumeReport>,
    pub(crate) next: Option<String>,
    /// Strays are mounts under the node's root that it has no record of.
    pub(crate) strays: Vec<String>,
    /// The node remembers having had these volumes. Each goes by its short hash, and has the fence of its last request.
    #[serde(default)]
    pub(crate) departed: BTreeMap<String, u64>,
    /// This is the fence of the newest request that the node has accepted, for any volume.
    #[serde(default)]
    pub(crate) last_fence: u64,
    /// The node's connection to NATS has been up for this long.
    #[serde(default)]
    pub(crate) connected_for: Duration,
    /// The plugin says these words of the volumes that are in a bad condition. Each goes by its short hash.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) abnormal: BTreeMap<String, String>,
    /// The node was last told of this prefix.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) prefix: Option<String>,
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;
    use serde_json::{Value, json};

    use super::*;
    use crate::machine::{NodeRecord, VolumeRecord};

    fn round_trip<T: Serialize + DeserializeOwned>(wire: Value) {
        assert_eq!(serde_json::to_value(serde_json::from_value::<T>(wire.clone()).unwrap()).unwrap(), wire);
    }

    #[test]
    fn records_and_calls_keep_their_wire_names() {
        let stamp = pillion_schemas::Stamp::default();
        let machine = json!({"boot": "b", "state_id": 1, "node_id": "i-1"});
        let volume = json!({"id": "v", "access": "single-node-writer", "attachment": "file-system", "fs_type": null,
            "mount_flags": [], "context": {}, "secret": null});
        let hold = json!({"id": 2, "read_only": false, "target_path": "/t", "publish": "raising", "releasing": false,
            "lapsed": null, "waiting": null, "asked": stamp});
        let node = json!({"id": 2, "machine": machine, "attaches": true, "attach_read_only": false, "attach": "up",
            "publish_context": {}, "staging_path": "/s", "stage": "unsure", "claims": {"p.c": hold}, "written_off": false,
            "foreign": null, "is_idle": false, "declared": stamp, "ordered_after": 3});
        let tenancy = json!({"name": "db", "volume": volume, "node": node});
        let task = json!({"claim": "p.c", "call": {"layer": "publish", "direction": "up"}, "before": "down"});

        round_trip::<VolumeRecord>(json!({"volume": volume, "calls": 1, "nodes": {"a": node}}));
        round_trip::<NodeRecord>(json!({"fence": 4, "tenancy": tenancy, "mounted": ["/s"]}));
        round_trip::<Request>(json!({"act": {"fence": 4, "tenancy": tenancy, "task": task}}));
        round_trip::<Reply>(json!({"not_for_me": machine}));
        round_trip::<Reply>(json!({"ended": {"Ok": null}}));
        round_trip::<Survey>(
            json!({"machine": machine, "session": 1, "next": null, "strays": [], "departed": {"h": 1},
            "reports": [{"fence": 4, "tenancy": tenancy, "lost": []}], "last_fence": 4, "connected_for": Duration::ZERO}),
        );
    }
}
