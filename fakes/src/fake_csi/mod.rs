//! A fake CSI plugin, for faults. It makes real bind mounts if asked to.
//!
//! It refuses nothing. Whatever a careful caller would never do, it carries out and notes as a violation.

mod grpc;
mod state;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

pub use grpc::Socket;
pub use state::{Call, MadeVolume, State};

#[derive(Clone, Copy)]
pub struct Abilities {
    pub has_controller: bool,
    pub attaches: bool,
    pub stages: bool,
    /// It needs root. Without it, a target is a symbolic link.
    pub mounts: bool,
    /// Without it, the node sees only the bare directories, as when the plugin's container keeps its mounts to itself.
    pub propagates: bool,
    /// It stages at `<staging path>/<volume id>`, as Ceph's plugin does.
    pub stages_below: bool,
    /// How long each call that changes something takes.
    pub delay: Duration,
    /// How long each other call takes.
    pub query_delay: Duration,
    pub growth: Growth,
    /// It knows the two newer single-node modes, attaches read-only and takes mount groups.
    pub has_options: bool,
    pub keeps_read_only: bool,
    /// Each node is a zone of its own, with the label `zone`.
    pub has_zones: bool,
    pub max_volumes: i64,
}

/// When it grows a volume. The nodes always have a part in it.
#[derive(Clone, Copy, PartialEq)]
pub enum Growth {
    Never,
    Online,
    Offline,
    OnNodes,
}

impl Default for Abilities {
    fn default() -> Self {
        Self {
            has_controller: true,
            attaches: true,
            stages: true,
            mounts: true,
            propagates: true,
            stages_below: false,
            delay: Duration::ZERO,
            query_delay: Duration::ZERO,
            growth: Growth::Online,
            has_options: true,
            keeps_read_only: true,
            has_zones: false,
            max_volumes: 0,
        }
    }
}

/// What becomes of one call.
#[derive(Clone)]
pub enum Twist {
    /// It does nothing, and answers so.
    Answer(Code),
    ActThenAnswer(Code),
    /// It times out at once, and lands when the gate opens.
    Late(Gate),
    /// It is answered when the gate opens.
    Slow(Gate),
}

/// Opened with `cancel`.
pub type Gate = CancellationToken;

type Fate = Box<dyn FnMut(&Call) -> Option<Twist> + Send>;

#[derive(Clone)]
pub struct FakeCsi(Arc<Shared>);

struct Shared {
    abilities: Abilities,
    state: Mutex<State>,
    script: Mutex<VecDeque<(&'static str, Twist)>>,
    fate: Mutex<Option<Fate>>,
}

impl FakeCsi {
    /// Volumes are the directories in `data`.
    pub fn new(data: &Path, abilities: Abilities) -> Self {
        let state = State::new(data, abilities).into();
        Self(Arc::new(Shared { abilities, state, script: Mutex::default(), fate: Mutex::default() }))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }

    /// For the next calls of this name, such as `detach`, in turn.
    pub fn script(&self, call: &'static str, twists: impl IntoIterator<Item = Twist>) {
        self.0.script.lock().extend(twists.into_iter().map(|twist| (call, twist)));
    }

    /// For every call that has nothing in the script.
    pub fn set_fate(&self, fate: impl FnMut(&Call) -> Option<Twist> + Send + 'static) {
        *self.0.fate.lock() = Some(Box::new(fate));
    }

    /// The calls since the last time of asking, as in `attach@a stage@a`.
    pub fn take_calls(&self) -> String {
        let calls = std::mem::take(&mut self.state().calls);
        calls.iter().map(|call| format!("{}@{}", call.name, call.node)).collect::<Vec<_>>().join(" ")
    }

    pub fn count(&self, name: &str) -> usize {
        self.state().calls.iter().filter(|call| call.name == name).count()
    }

    /// Also for a test that acts as another program.
    pub async fn handle(&self, call: Call) -> Result<(), Status> {
        if !self.state().begin(&call) {
            return Err(Status::aborted("an earlier call is still running"));
        }
        let scripted = {
            let mut script = self.0.script.lock();
            script.iter().position(|(name, _)| *name == call.name).and_then(|at| script.remove(at))
        };
        let twist = scripted.map(|(_, twist)| twist).or_else(|| self.0.fate.lock().as_mut()?(&call));
        let (plugin, is_late) = (self.clone(), matches!(twist, Some(Twist::Late(_))));
        // A plugin goes on working when its caller hangs up.
        let work = tokio::spawn(async move {
            if !plugin.0.abilities.delay.is_zero() {
                tokio::time::sleep(plugin.0.abilities.delay).await;
            }
            if let Some(Twist::Late(gate) | Twist::Slow(gate)) = &twist {
                gate.cancelled().await;
            }
            plugin.state().end(&call, !matches!(twist, Some(Twist::Answer(_))))?;
            match twist {
                Some(Twist::Answer(code) | Twist::ActThenAnswer(code)) if code != Code::Ok => {
                    Err(Status::new(code, plugin.state().error.clone()))
                }
                _ => Ok(()),
            }
        });
        if is_late { Err(Status::deadline_exceeded("still at it")) } else { work.await.unwrap() }
    }
}
