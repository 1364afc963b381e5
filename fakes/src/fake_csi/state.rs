//! What the fake plugin has done, and its own judgement of its callers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use pillion_csi_spec::volume_capability::AccessType;
use pillion_csi_spec::{Mode, VolumeCapability};
use pillion_sys::mounts;
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};
use tonic::Status;

use super::{Abilities, Growth};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    pub name: &'static str,
    /// The plugin's id for it.
    pub node: String,
    pub volume: String,
    pub path: String,
    pub read_only: bool,
    pub capability: Option<VolumeCapability>,
    pub publish_context: BTreeMap<String, String>,
    pub secrets: BTreeMap<String, String>,
    pub size: i64,
    pub zone: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MadeVolume {
    pub size: i64,
    /// What the file system has been grown to.
    pub usable: i64,
    pub zone: Option<String>,
}

pub struct State {
    pub calls: Vec<Call>,
    pub violations: Vec<String>,
    /// By volume and node.
    pub attached: BTreeSet<(String, String)>,
    /// By path, the call that staged or published it.
    pub mounted: BTreeMap<String, Call>,
    /// By id, which is the name that it was asked for under. Any other volume is taken to exist too.
    pub made: BTreeMap<String, MadeVolume>,
    /// But for these.
    pub missing: BTreeSet<String>,
    /// What the controller and the nodes say of the volumes in a bad condition.
    pub abnormal: BTreeMap<String, String>,
    /// What it says with an error that a twist calls for.
    pub error: String,
    /// It sees this directory as `/local/csi`, and nothing else.
    pub jail: Option<PathBuf>,
    /// Clear it for a plugin that is upgraded to one which neither attaches nor stages.
    pub is_announcing: bool,
    running: Vec<Call>,
    data: PathBuf,
    abilities: Abilities,
}

impl State {
    pub(super) fn new(data: &Path, abilities: Abilities) -> Self {
        let (calls, violations, attached, mounted, running) = Default::default();
        let (made, missing, abnormal, jail) = Default::default();
        let (data, is_announcing) = (data.into(), true);
        Self {
            calls,
            violations,
            attached,
            mounted,
            made,
            missing,
            abnormal,
            error: "as scripted".into(),
            jail,
            is_announcing,
            running,
            data,
            abilities,
        }
    }

    /// Where a path in a request really leads.
    pub(super) fn resolve(&self, path: String) -> String {
        let Some(jail) = &self.jail else { return path };
        let real = match path.strip_prefix("/local/csi/") {
            Some(inside) => jail.join(inside),
            None => self.data.join("elsewhere").join(path.trim_start_matches('/')),
        };
        real.display().to_string()
    }

    /// Whether nothing is attached, mounted or under way.
    pub fn is_empty(&self) -> bool {
        self.attached.is_empty() && self.mounted.is_empty() && self.running.is_empty()
    }

    /// The machine stops, and its mounts with it. Its attachments stay.
    pub fn power_off(&mut self, node: &str) {
        self.running.retain(|call| call.node != node || call.path.is_empty());
        for (path, _) in self.mounted.extract_if(.., |_, call| call.node == node) {
            mounts::detach_all(Path::new(&path)).unwrap();
        }
    }

    /// It takes the next call as if none were under way.
    pub fn forget_running(&mut self) {
        self.running.clear();
    }

    /// Whether the call may start, which it may not beside another on its volume and node.
    pub(super) fn begin(&mut self, call: &Call) -> bool {
        self.calls.push(call.clone());
        let Some(running) =
            self.running.iter().find(|other| (&other.volume, &other.node) == (&call.volume, &call.node))
        else {
            self.running.push(call.clone());
            return true;
        };
        let is_opposite =
            |a: &Call, b: &Call| b.name == if a.name == "attach" { "detach".into() } else { format!("un{}", a.name) };
        if running.path == call.path && (is_opposite(running, call) || is_opposite(call, running)) {
            self.violations.push(format!("{} could overtake {} of {}", call.name, running.name, call.volume));
        }
        false
    }

    pub(super) fn end(&mut self, call: &Call, acts: bool) -> Result<(), Status> {
        let Some(at) = self.running.iter().position(|running| running == call) else {
            return Err(Status::unavailable("the machine was switched off"));
        };
        self.running.remove(at);
        if !acts {
            return Ok(());
        }
        let breach =
            self.breach(call).map(|problem| format!("{} of {} on {}: {problem}", call.name, call.volume, call.node));
        self.violations.extend(breach);
        let place = (call.volume.clone(), call.node.clone());
        match call.name {
            "attach" => drop(self.attached.insert(place)),
            "detach" => drop(self.attached.remove(&place)),
            "create" => {
                let new = MadeVolume { size: call.size, usable: call.size, zone: call.zone.clone() };
                if self.made.entry(call.volume.clone()).or_insert(new).size < call.size {
                    return Err(Status::already_exists("it is smaller"));
                }
            }
            "expand" | "node-expand" => {
                let made = self.made.get_mut(&call.volume).ok_or_else(|| Status::not_found("it was never made"))?;
                if call.name == "expand" || self.abilities.growth == Growth::OnNodes {
                    made.size = made.size.max(call.size);
                }
                if call.name == "node-expand" {
                    made.usable = made.size;
                }
            }
            "delete" => {
                self.made.remove(&call.volume);
                let _ = fs::remove_dir_all(self.data.join(&call.volume));
            }
            "stage" | "publish" => {
                self.mount(call).map_err(|error| Status::internal(error.to_string()))?;
                self.mounted.insert(call.path.clone(), call.clone());
            }
            // Like the hostpath driver, it says OK about a path that it has no record of.
            _ if !self.mounted.contains_key(&call.path) => {}
            _ => {
                self.unmount(call).map_err(|error| Status::internal(error.to_string()))?;
                self.mounted.remove(&call.path);
            }
        }
        Ok(())
    }

    fn breach(&self, call: &Call) -> Option<&'static str> {
        let others = || self.mounted.values().filter(|other| other.volume == call.volume && other.path != call.path);
        let is_here = |name| others().any(|other| other.node == call.node && other.name == name);
        let is_attached = !self.abilities.attaches || self.attached.contains(&(call.volume.clone(), call.node.clone()));
        let mode = call.capability.as_ref().and_then(|capability| capability.access_mode).map(|access| access.mode());
        let is_rival = |other: &Call| match mode {
            _ if other.name != "publish" => false,
            Some(Mode::MultiNodeMultiWriter | Mode::MultiNodeReaderOnly) => false,
            Some(Mode::MultiNodeSingleWriter) => other.node != call.node && !other.read_only && !call.read_only,
            Some(Mode::SingleNodeMultiWriter) => other.node != call.node,
            _ => true,
        };
        let spans_nodes =
            matches!(mode, Some(Mode::MultiNodeMultiWriter | Mode::MultiNodeReaderOnly | Mode::MultiNodeSingleWriter));
        let is_elsewhere = || self.attached.iter().any(|(volume, node)| *volume == call.volume && *node != call.node);
        match call.name {
            "expand" if self.abilities.growth != Growth::Offline => None,
            "expand" | "delete" => (is_elsewhere() || others().next().is_some()).then_some("it is in use"),
            "create" => None,
            "node-expand" if !self.mounted.contains_key(&call.path) => Some("it is not published"),
            _ if call.node.is_empty() => Some("the node id is empty"),
            "attach" if !spans_nodes && is_elsewhere() => Some("it is attached elsewhere"),
            "stage" | "publish" if !is_attached => Some("it is not attached"),
            "publish" if self.abilities.stages && !is_here("stage") => Some("it is not staged"),
            "publish" if others().any(is_rival) => Some("two writers"),
            "unstage" | "detach" if is_here("publish") => Some("it is still published"),
            "detach" if is_here("stage") => Some("it is still staged"),
            _ => None,
        }
    }

    fn is_mount_point(&self, path: &Path) -> bool {
        self.abilities.mounts && mounts::is_point(path).unwrap()
    }

    fn point(&self, call: &Call) -> PathBuf {
        let is_below = self.abilities.stages_below && call.name.ends_with("stage");
        if is_below { Path::new(&call.path).join(&call.volume) } else { call.path.clone().into() }
    }

    fn mount(&self, call: &Call) -> std::io::Result<()> {
        let (mut source, path) = (self.data.join(call.volume.replace('/', "_")), &self.point(call));
        if self.is_mount_point(path) || path.is_symlink() {
            return Ok(());
        }
        fs::create_dir_all(&source)?;
        let is_block =
            matches!(call.capability, Some(VolumeCapability { access_type: Some(AccessType::Block(_)), .. }));
        match (is_block, call.name) {
            (true, "stage") => return Ok(()),
            (_, "publish") if !self.abilities.mounts => {
                fs::create_dir_all(path.parent().unwrap())?;
                return std::os::unix::fs::symlink(source, path);
            }
            // A file stands for the device.
            (true, _) => {
                source.push("device");
                [&source, path]
                    .into_iter()
                    .try_for_each(|file| fs::File::options().create(true).append(true).open(file).map(drop))?;
            }
            (false, name) => {
                fs::create_dir_all(path)?;
                // It publishes whatever is at the staging path.
                let is_its_stage =
                    |stage: &&Call| (stage.name, &stage.volume, &stage.node) == ("stage", &call.volume, &call.node);
                source = self
                    .mounted
                    .values()
                    .find(is_its_stage)
                    .filter(|_| name == "publish")
                    .map_or(source, |stage| self.point(stage));
            }
        }
        if self.abilities.mounts && self.abilities.propagates {
            mount_bind(&source, path)?;
            if call.read_only && self.abilities.keeps_read_only {
                mount_remount(path, MountFlags::BIND | MountFlags::RDONLY, "")?;
            }
        }
        Ok(())
    }

    fn unmount(&self, call: &Call) -> std::io::Result<()> {
        let path = &self.point(call);
        if self.is_mount_point(path) {
            unmount(path, UnmountFlags::empty())?;
        }
        let _ = match call.name {
            // Like the hostpath driver, it removes a target with all that is in it.
            "unpublish" if !self.abilities.propagates => fs::remove_dir_all(path),
            "unstage" if !self.abilities.stages_below => Ok(()),
            _ => fs::remove_dir(path).or_else(|_| fs::remove_file(path)),
        };
        Ok(())
    }
}
