//! Carries out one step of a volume's state machine, with its checkpoints.

use std::collections::BTreeSet;

use pillion_schemas::kinds::claim::Existing;
use pillion_schemas::kinds::volume::Override;
use pillion_schemas::{Fault, Key, Reason, Warning};
use pillion_sys::{LockGuard, failpoint};
use serde::{Deserialize, Serialize};

use super::Controller;
use super::client::{Executed, Presence};
use crate::machine::{
    Attachment, AttachmentView, Call, Context, Direction, Doubt, Effect, FencedRequest, Layer, MachineId, Operation,
    Step, VolumeRecord, VolumeSettings, overrule,
};
use crate::plugin::{Failure, Outcome};
use crate::protocol::{Remark, Request};

/// A receipt is what a release leaves on record beyond its hold. It goes when the claim does, or is published again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Receipt {
    /// This mount was released and must not be again, since the other program may mount there anew.
    pub(super) existing: Option<Existing>,
    /// The plugin never confirmed a detach from the node with this id.
    pub(super) assumed_detached: Option<String>,
    /// Nor did it confirm these other calls.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) unconfirmed: BTreeSet<String>,
}

impl Receipt {
    pub(super) fn warnings(&self) -> Vec<Warning> {
        let detach = self.assumed_detached.iter().map(|id| format!("a detach from `{id}`"));
        let calls = self.unconfirmed.iter().map(|call| format!("the {call}")).chain(detach);
        calls.map(|call| Warning::new(Reason::DetachAssumed, format!("the plugin never confirmed {call}"))).collect()
    }
}

pub(super) fn receipt_name(claim: &Key) -> String {
    format!("{}.{}", claim.scope, claim.name)
}

/// A claim keeps its volume locked from reading the record until its step has ended.
pub(super) struct LockedVolume {
    pub(super) claim: Key,
    pub(super) name: String,
    pub(super) record: Option<VolumeRecord>,
    pub(super) assume_detached: bool,
    pub(super) _lock: LockGuard,
}

pub(super) type Done = Result<(), Fault>;

#[derive(Default)]
struct Answer {
    /// An attach gives the context for the node's calls.
    context: Option<Context>,
    remark: Remark,
}

pub(super) fn no_hold() -> Fault {
    Fault::passing(Reason::StateUnavailable, "the claim's hold is not on record")
}

impl Controller {
    /// Stores the record and wakes the volume. If the holders have changed, it wakes the claims that wait for them too.
    pub(super) async fn save(&self, name: &str, record: &VolumeRecord) -> Done {
        let (before, was_busy) = self.store.get(name)?.map(|old| (old.summary(), old.busy_with())).unwrap_or_default();
        let stored = self.store.put(name, Some(record).filter(|record| !record.is_empty())).await;
        let after = record.summary();
        if after != before {
            self.volumes.wake(&self.volume_key(name)?);
        }
        if after.claims != before.claims || record.busy_with() != was_busy {
            self.on_volume.wake(name);
        }
        stored
    }

    pub(super) async fn carry_out(&self, locked: &LockedVolume, step: Step) -> Done {
        match (step, locked.record.clone()) {
            (Step::TakeHold(hold), _) => self.take(locked, *hold).await,
            (_, None) => Err(no_hold()),
            (Step::Refresh(volume), Some(record)) => {
                self.save(&locked.name, &VolumeRecord { volume: *volume, ..record }).await
            }
            (Step::WriteOff, Some(record)) => self.write_off(locked, record).await,
            (Step::ReleaseHold, Some(record)) => self.release_hold(locked, record).await,
            (Step::Call { call, goal }, Some(record)) => self.call(locked, record, call, goal).await,
        }
    }

    /// A record may be older than what the node holds, so its report comes before a detach or the end of a hold.
    pub(super) async fn check_reported_or_off(&self, claim: &Key, attachment: &Attachment) -> Done {
        let node = claim.scope.as_str();
        match self.nodes.check_reported(node) {
            Err(_) if attachment.written_off => Ok(()),
            Err(_) if self.declared_off(claim).is_some() => self.confirm_off(node, Some(attachment)).await,
            reported => reported,
        }
    }

    /// Fails if anything answers that shows the node to be up.
    pub(super) async fn confirm_off(&self, node: &str, attachment: Option<&Attachment>) -> Done {
        let is_up = |who| Fault::stalled(Reason::NodeIsUp, format!("`{node}` was declared off, but its {who} answers"));
        match (self.client.presence(node).await?, attachment) {
            (Presence::Service(_), None) => self.nodes.check_reported(node),
            (Presence::Service(now), Some(old)) if now.boot == old.machine.boot => Err(is_up("CSI service")),
            (Presence::Service(now), Some(old)) if now.is_same(&old.machine) => Err(self.other_boot(node, old, &now)),
            (Presence::AgentOnly, _) => Err(is_up("node agent")
                .with_hint("Start the node's CSI service and remove `node_is_off`, or power the machine off")),
            (Presence::Service(_) | Presence::Silent, _) => Ok(()),
        }
    }

    pub(super) fn other_boot(&self, node: &str, attachment: &Attachment, now: &MachineId) -> Fault {
        if now.is_same(&attachment.machine) {
            self.nodes.mark_due(node);
            let message = format!("`{node}` has started again, and is looked over first");
            return Fault::passing(Reason::NodeUnreachable, message);
        }
        let message = format!("another machine answers as `{node}`; the one that has the volume does not");
        let hint = "If the old machine is off for certain, release its claims with `node_is_off`";
        Fault::stalled(Reason::NodeUnreachable, message).with_hint(hint)
    }

    pub(super) async fn update_receipt(&self, claim: &Key, change: impl FnOnce(&mut Receipt)) -> Done {
        let mut receipt = self.receipts.settled(&receipt_name(claim)).await?.unwrap_or_default();
        change(&mut receipt);
        self.receipts.put(&receipt_name(claim), Some(&receipt)).await
    }

    async fn call(&self, locked: &LockedVolume, mut record: VolumeRecord, call: Call, goal: Direction) -> Done {
        let (claim, node) = (&locked.claim, locked.claim.scope.as_str());
        let reported = self.nodes.check_reported(node);
        let last_fence = reported.is_ok().then_some(self.last_fence()?);
        let mut operation = record.checkpoint(claim, call, goal, last_fence).ok_or_else(no_hold)?;
        operation.is_forced = locked.assume_detached && goal == Direction::Down;
        // A tombstone may have come and been replaced since the hold was taken, and a rewind could bring it back.
        if let Some((hold, stamp)) = record.hold_mut(claim).zip(self.claims.stamp_in_force(claim))
            && !hold.releasing
            && hold.claim_stamp.precedes(stamp)
        {
            hold.claim_stamp = stamp;
        }
        self.save(&locked.name, &record).await?;

        let mut outcome = match (call.layer, reported) {
            (Layer::Attach, _) => self.call_controller(locked, &operation, &record).await,
            (_, Err(fault)) => Err(fault.into()),
            (_, Ok(())) => self.call_node(locked, &operation, &record).await,
        };
        failpoint("after a call");
        if operation.is_forced {
            outcome = self.overrule(locked, &mut record, call, outcome).await;
        }

        let attachment = record.nodes.get_mut(node).ok_or_else(no_hold)?;
        let after = attachment.record_outcome(&operation, outcome.as_ref().err().map(|failure| failure.effect));
        attachment.record_remark(&operation, outcome.as_ref().is_ok_and(|answer| answer.remark.is_some()));
        let fault = match outcome {
            Ok(Answer { context: None, .. }) => None,
            Ok(Answer { context: Some(context), .. }) => {
                attachment.publish_context = context;
                None
            }
            Err(failure) if call.direction == goal => Some(failure.fault),
            // For a call that is only being settled, any answer will do.
            Err(_) if !after.is_unsettled() => None,
            Err(failure) => Some(failure.fault.with_prefix(&format!("an earlier {call} must end before it is undone"))),
        };
        record.hold_mut(claim).ok_or_else(no_hold)?.waiting = fault.as_ref().map(Fault::to_string);
        self.save(&locked.name, &record).await?;
        match fault {
            Some(fault) if goal == Direction::Down && !operation.is_forced => Err(self.with_way_out(locked, fault)),
            Some(fault) => Err(fault),
            None if (call.layer, call.direction, goal) == (Layer::Publish, Direction::Up, Direction::Up) => {
                self.after_publish(&locked.name, record, node).await
            }
            None => Ok(()),
        }
    }

    async fn after_publish(&self, name: &str, record: VolumeRecord, node: &str) -> Done {
        let volume_id = record.volume.id.clone();
        // A claim is to find the volume at its full size. But a failure to grow it is the volume's to report and retry.
        let _ = self.expand_if_due(name, record, node).await;
        if self.metadata.get()?.doubts.about(&volume_id).any(|doubt| doubt.node == node) {
            self.metadata.change(|metadata| metadata.doubts.end(&volume_id, node)).await?;
        }
        Ok(())
    }

    pub(super) fn with_way_out(&self, locked: &LockedVolume, fault: Fault) -> Fault {
        if !is_from_the_plugin(&fault) {
            return fault;
        }
        let command =
            format!("pillion volume detach {} {} {} --assume-detached", self.plugin, locked.name, locked.claim.scope);
        let risk = "the volume may stay attached, or be mounted there late";
        let hint = format!("{}. Or go on without the plugin with `{command}`; {risk}", fault.hint());
        fault.with_hint(hint)
    }

    /// Passes over a failure as `assume_detached` says, or takes note that the node has. Either goes on record.
    async fn overrule(
        &self,
        locked: &LockedVolume,
        record: &mut VolumeRecord,
        call: Call,
        outcome: Outcome<Answer>,
    ) -> Outcome<Answer> {
        let (fault, counts_as) = match &outcome {
            Ok(Answer { remark: Some(fault), .. }) if call.direction == Direction::Down => (fault.clone(), None),
            Err(Failure { effect, fault, .. }) if is_from_the_plugin(fault) => match overrule(call, *effect) {
                Some(counts_as) => (fault.clone(), counts_as),
                None => return outcome,
            },
            _ => return outcome,
        };
        let (node, claim) = (locked.claim.scope.to_string(), locked.claim.name.to_string());
        let node_id = record.nodes.get(&node).and_then(|on| on.machine.node_id.as_ref()).map(String::from);
        let doubt = Doubt { volume_id: record.volume.id.clone(), node: node.clone(), node_id: node_id.clone() };
        self.metadata
            .change(|metadata| metadata.doubts.raise(doubt))
            .await
            .map_err(|fault| Effect::Unknown.of(fault))?;
        let note = |receipt: &mut Receipt| match call {
            Call { layer: Layer::Attach, direction: Direction::Down } => receipt.assumed_detached = node_id,
            _ => drop(receipt.unconfirmed.insert(call.to_string())),
        };
        self.update_receipt(&locked.claim, note).await.map_err(|fault| Effect::Unknown.of(fault))?;
        tracing::warn!(volume = record.volume.id, node, "passing over the {call}, as `assume_detached` says: {fault}");
        record.note_override(Override { node, claim, call: call.to_string(), error: fault.to_string() });
        counts_as.map_or(Ok(Answer::default()), |effect| Err(effect.of(fault)))
    }

    async fn call_controller(
        &self,
        locked: &LockedVolume,
        operation: &Operation,
        record: &VolumeRecord,
    ) -> Outcome<Answer> {
        let (attachment, _) = record.of(&locked.claim).ok_or_else(no_hold)?;
        self.check_reported_or_off(&locked.claim, attachment).await?;
        let context =
            self.client.attach(operation.call.direction, &record.volume, attachment, operation.is_forced).await?;
        Ok(Answer { context, remark: None })
    }

    async fn call_node(&self, locked: &LockedVolume, operation: &Operation, record: &VolumeRecord) -> Outcome<Answer> {
        let (node, (attachment, _)) = (locked.claim.scope.as_str(), record.of(&locked.claim).ok_or_else(no_hold)?);
        let view = view(&locked.name, &record.volume, attachment.clone())?;
        let request = FencedRequest { fence: self.fence(&locked.name)?, view, operation: Some(operation.clone()) };
        match self.client.execute(node, Request::Act(request.into())).await? {
            Executed::OtherBoot(machine) => Err(self.other_boot(node, attachment, &machine).into()),
            Executed::Done(remark) => Ok(Answer { context: None, remark }),
        }
    }
}

/// `assume_detached` speaks only of the plugin, and never of a node that cannot be reached or of the records.
fn is_from_the_plugin(fault: &Fault) -> bool {
    use Reason::{MountNotShared, PluginError, PluginUnable, PluginUnreachable, SecretMissing, StillMounted};
    matches!(
        fault.reason,
        PluginError | PluginUnable | PluginUnreachable | SecretMissing | StillMounted | MountNotShared
    )
}

pub(super) fn view(name: &str, volume: &VolumeSettings, attachment: Attachment) -> Result<AttachmentView, Fault> {
    let name =
        name.parse().map_err(|_| Fault::stalled(Reason::StateUnavailable, "the record's name is not a volume's"))?;
    Ok(AttachmentView { name, volume: volume.clone(), attachment })
}
