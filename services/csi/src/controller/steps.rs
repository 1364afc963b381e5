//! Carrying out one step of a volume's state machine, with its checkpoints.

use pillion_csi_spec::{PUBLISH_READONLY, PUBLISH_UNPUBLISH_VOLUME};
use pillion_schemas::kinds::claim::Existing;
use pillion_schemas::{Fault, Key, Reason};
use pillion_sys::{LockGuard, failpoint};
use serde::{Deserialize, Serialize};

use super::Controller;
use super::caller::Presence;
use crate::calls::{Context, Effect, Outcome, Placement, Request, Volume};
use crate::machine::{Call, Direction, Holds, Layer, Machine, OnNode, Order, Step, Task, Tenancy, Terms, in_use};

/// What a release has to leave on record beyond its hold. It goes when the claim does, or is published again.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Receipt {
    /// Released, so never again: the other program may mount there anew.
    pub(super) existing: Option<Existing>,
    /// The plugin's id for the node that it never confirmed a detach from.
    pub(super) assumed_detached: Option<String>,
}

pub(super) fn receipt_name(claim: &Key) -> String {
    format!("{}.{}", claim.scope, claim.name)
}

/// One volume, locked, on behalf of one claim.
pub(super) struct Turn {
    pub(super) claim: Key,
    pub(super) name: String,
    pub(super) holds: Option<Holds>,
    pub(super) assume_detached: bool,
    pub(super) _lock: LockGuard,
}

fn no_hold() -> Fault {
    Fault::passing(Reason::StateUnavailable, "the claim's hold is not on record")
}

impl Controller {
    /// Also tells the volume, and if its holders have changed, the claims that wait for it.
    pub(super) async fn record(&self, name: &str, holds: &Holds) -> Result<(), Fault> {
        let before = self.holds.get(name)?.map(|holds| holds.summary()).unwrap_or_default();
        let stored = self.holds.put(name, Some(holds).filter(|holds| !holds.nodes.is_empty())).await;
        let after = holds.summary();
        if after != before {
            self.volumes.wake(&self.volume_key(name)?);
        }
        if after.claims != before.claims {
            self.on_volume.wake(name);
        }
        stored
    }

    pub(super) async fn carry_out(&self, turn: &Turn, step: Step) -> Result<(), Fault> {
        let holds = match (step, turn.holds.clone()) {
            (Step::Take { volume, read_only, existing }, holds) => {
                self.take(turn, holds.unwrap_or_else(|| Holds::new(volume)), read_only, existing).await?
            }
            (Step::Refresh(volume), Some(holds)) => Holds { volume, ..holds },
            (Step::WriteOff, Some(mut holds)) => {
                let (stay, _) = holds.of(&turn.claim).ok_or_else(no_hold)?;
                if let Err(fault) = self.confirm_off(turn.claim.scope.as_str(), Some(stay)).await {
                    // Whoever deletes the claim after this refusal means an ordinary release.
                    let hold = holds.hold_mut(&turn.claim).filter(|_| fault.reason == Reason::NodeIsUp);
                    hold.into_iter().for_each(|hold| hold.lapsed = hold.lapsed.max(Some(0)));
                    return self.record(&turn.name, &holds).await.and(Err(fault));
                }
                let (stay, _) = holds.of(&turn.claim).ok_or_else(no_hold)?;
                self.written_off.put(&stay.id.to_string(), Some(&true)).await?;
                self.stop_waiting_for(turn.claim.scope.as_str(), Some(&holds.volume.id)).await?;
                holds.write_off(&turn.claim);
                holds
            }
            (Step::LetGo, Some(holds)) => return self.let_go(turn, holds).await,
            (Step::Call { call, goal }, Some(holds)) => return self.call(turn, holds, call, goal).await,
            (_, None) => return Err(no_hold()),
        };
        self.record(&turn.name, &holds).await
    }

    /// A node that does not answer gets no hold.
    async fn take(
        &self,
        turn: &Turn,
        mut holds: Holds,
        read_only: bool,
        existing: Option<Existing>,
    ) -> Result<Holds, Fault> {
        let (claim, node) = (&turn.claim, turn.claim.scope.as_str());
        if let Some(alias) = self.memory.record()?.adopted.get(&holds.volume.id).filter(|alias| **alias != turn.name)
            && let Some(held) = self.holds.get(alias)?.filter(|other| other.volume.id == holds.volume.id)
        {
            in_use(held.all()).map_or(Ok(()), Err)?;
        }
        let can = self.caller.capabilities().await?;
        let attaches = can.has(PUBLISH_UNPUBLISH_VOLUME);
        let request = Request::Describe {
            volume_id: holds.volume.id.clone(),
            claim: claim.name.to_string(),
            needs_id: attaches,
            existing,
        };
        let placement: Placement = self.caller.question(node, &request).await?;
        self.nodes.check_session(node, placement.session)?;
        if let Some(stay) = holds.nodes.get(node).filter(|stay| stay.machine.boot != placement.machine.boot) {
            return Err(self.other_boot(node, stay, &placement.machine));
        }
        let attach_read_only = holds.volume.is_read_only() && can.has(PUBLISH_READONLY);
        holds.take(claim, placement, &Terms { read_only, attaches, attach_read_only, ..self.terms(turn)? });
        Ok(holds)
    }

    fn terms(&self, turn: &Turn) -> Result<Terms, Fault> {
        let asked = self.claims.stamp(&turn.claim).unwrap_or_default();
        let declared = self.volumes.stamp(&self.volume_key(&turn.name)?).unwrap_or_default();
        Ok(Terms { id: fastrand::u64(..), read_only: false, attaches: true, attach_read_only: false, asked, declared })
    }

    /// For a claim with no hold, on a node that is declared off. Gives whether there is now a hold to detach.
    pub(super) async fn pass_over(&self, turn: &Turn, volume: Option<&Volume>) -> Result<bool, Fault> {
        let node = turn.claim.scope.as_str();
        self.confirm_off(node, None).await?;
        let Some(volume) = volume else { return self.stop_waiting_for(node, None).await.map(|()| false) };
        let attached = self.id_to_detach_from(node, &volume.id).await?;
        if let Some(id) = attached.clone() {
            let mut holds = turn.holds.clone().unwrap_or_else(|| Holds::new(volume.clone()));
            holds.take_attachment(&turn.claim, id.try_into().ok(), &self.terms(turn)?);
            self.record(&turn.name, &holds).await?;
        }
        self.stop_waiting_for(node, Some(&volume.id)).await.map(|()| attached.is_some())
    }

    /// A record may be older than what the node holds, so its word comes before a detach or the end of a hold.
    async fn check_heard_or_off(&self, claim: &Key, stay: &OnNode) -> Result<(), Fault> {
        match self.nodes.check_heard(claim.scope.as_str()) {
            Err(_) if stay.written_off => Ok(()),
            Err(_) if self.declared_off(claim).is_some() => self.confirm_off(claim.scope.as_str(), Some(stay)).await,
            heard => heard,
        }
    }

    async fn confirm_off(&self, node: &str, stay: Option<&OnNode>) -> Result<(), Fault> {
        let is_up = |who| Fault::stalled(Reason::NodeIsUp, format!("`{node}` was declared off, but its {who} answers"));
        match (self.caller.presence(node).await?, stay) {
            (Presence::Service(_), None) => self.nodes.check_heard(node),
            (Presence::Service(machine), Some(stay)) if machine.boot == stay.machine.boot => Err(is_up("CSI service")),
            (Presence::Service(machine), Some(stay)) if machine.is_same(&stay.machine) => {
                Err(self.other_boot(node, stay, &machine))
            }
            (Presence::AgentOnly, _) => Err(is_up("node agent")
                .with_hint("Start the node's CSI service and remove `node_is_off`, or power the machine off")),
            (Presence::Service(_) | Presence::Silent, _) => Ok(()),
        }
    }

    fn other_boot(&self, node: &str, stay: &OnNode, now: &Machine) -> Fault {
        if now.is_same(&stay.machine) {
            self.nodes.needs_a_sweep(node);
            return Fault::passing(
                Reason::NodeUnreachable,
                format!("`{node}` has started again, and is looked over first"),
            );
        }
        Fault::stalled(
            Reason::NodeUnreachable,
            format!("another machine answers as `{node}`; the one that has the volume does not"),
        )
        .with_hint("If the old machine is off for certain, release its claims with `node_is_off`")
    }

    async fn let_go(&self, turn: &Turn, mut holds: Holds) -> Result<(), Fault> {
        let (stay, hold) = holds.of(&turn.claim).ok_or_else(no_hold)?;
        self.check_heard_or_off(&turn.claim, stay).await?;
        if stay.foreign.is_some() {
            let existing =
                Some(Existing { target_path: hold.target_path.clone(), staging_path: stay.staging_path.clone() });
            self.note(&turn.claim, |receipt| receipt.existing = existing).await?;
        }
        let ended = holds.let_go(&turn.claim);
        self.record(&turn.name, &holds).await?;
        if let Some(stay) = ended.filter(|_| self.nodes.is_heard(turn.claim.scope.as_str())) {
            let tenancy = tenancy(&turn.name, &holds.volume, stay)?.vacated();
            let order = Order { fence: self.fence(&turn.name)?, tenancy, task: None };
            self.caller.send(turn.claim.scope.as_str(), order).await;
        }
        Ok(())
    }

    /// A damaged one is made anew from the claim's status: to release `existing` a second time could unmount what its
    /// program has mounted there since.
    pub(super) async fn receipt(&self, claim: &Key, existing: Option<&Existing>) -> Result<Receipt, Fault> {
        let name = receipt_name(claim);
        if self.receipts.is_damaged(&name) {
            let existing = existing.filter(|_| self.claims.is_ready(claim)).cloned();
            self.receipts.put(&name, Some(&Receipt { existing, assumed_detached: None })).await?;
        }
        Ok(self.receipts.settled(&name).await?.unwrap_or_default())
    }

    async fn note(&self, claim: &Key, change: impl FnOnce(&mut Receipt)) -> Result<(), Fault> {
        let mut receipt = self.receipts.settled(&receipt_name(claim)).await?.unwrap_or_default();
        change(&mut receipt);
        self.receipts.put(&receipt_name(claim), Some(&receipt)).await
    }

    async fn call(&self, turn: &Turn, mut holds: Holds, call: Call, goal: Direction) -> Result<(), Fault> {
        let claim = &turn.claim;
        let heard = self.nodes.check_heard(claim.scope.as_str());
        let task =
            holds.announce(claim, call, goal, heard.is_ok().then_some(self.last_fence()?)).ok_or_else(no_hold)?;
        self.record(&turn.name, &holds).await?;

        let (stay, _) = holds.of(claim).ok_or_else(no_hold)?;
        let outcome = match (call.layer, heard) {
            (Layer::Attach, _) => self.on_controller(turn, call.direction, &holds.volume, stay).await,
            (_, Err(fault)) => Err(fault.into()),
            (_, Ok(())) => self.on_node(turn, &task, &holds.volume, stay).await.map(|()| None),
        };
        failpoint("after a call");

        let stay = holds.nodes.get_mut(claim.scope.as_str()).ok_or_else(no_hold)?;
        let after = stay.conclude(&task, outcome.as_ref().err().map(|failure| failure.effect));
        // For a call that is only being settled, any answer will do.
        let fault = match outcome {
            Ok(context) => {
                context.into_iter().for_each(|context| stay.publish_context = context);
                None
            }
            Err(failure) => (call.direction == goal || after.is_unsettled()).then_some(failure.fault),
        };
        holds.hold_mut(claim).ok_or_else(no_hold)?.waiting = fault.as_ref().map(Fault::to_string);
        self.record(&turn.name, &holds).await?;
        fault.map_or(Ok(()), Err)
    }

    async fn on_controller(
        &self,
        turn: &Turn,
        direction: Direction,
        volume: &Volume,
        stay: &OnNode,
    ) -> Outcome<Option<Context>> {
        self.check_heard_or_off(&turn.claim, stay).await?;
        match self.caller.attach(direction, volume, stay).await {
            Err(failure) if (direction, failure.effect) != (Direction::Down, Effect::NotFound) => Err(failure),
            Err(failure) if !turn.assume_detached => Err(failure.effect.of(failure.fault.with_hint(format!(
                "It may still be attached. If the machine or the volume no longer exists, run `pillion volume detach {} {} {} --assume-detached`",
                self.plugin, turn.name, turn.claim.scope
            )))),
            Err(failure) => {
                let node_id = stay.machine.node_id.as_ref().map(String::from);
                tracing::warn!(volume = volume.id, node_id, "taking it for detached, as `assume_detached` says: {}", failure.fault);
                self.note(&turn.claim, |receipt| receipt.assumed_detached = node_id).await.map_err(|fault| failure.effect.of(fault))?;
                Ok(None)
            }
            done => done,
        }
    }

    async fn on_node(&self, turn: &Turn, task: &Task, volume: &Volume, stay: &OnNode) -> Outcome {
        let (node, tenancy) = (turn.claim.scope.as_str(), tenancy(&turn.name, volume, stay.clone())?);
        match self
            .caller
            .order(node, Order { fence: self.fence(&turn.name)?, tenancy, task: Some(task.clone()) })
            .await?
        {
            Some(machine) => Err(self.other_boot(node, stay, &machine).into()),
            None => Ok(()),
        }
    }
}

fn tenancy(name: &str, volume: &Volume, node: OnNode) -> Result<Tenancy, Fault> {
    let name =
        name.parse().map_err(|_| Fault::stalled(Reason::StateUnavailable, "the record's name is not a volume's"))?;
    Ok(Tenancy { name, volume: volume.clone(), node })
}
