//! Makes calls on one plugin's socket, and classifies how each ended.

use std::collections::HashMap;
use std::error::Error;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_csi_spec::controller_client::ControllerClient;
use pillion_csi_spec::identity_client::IdentityClient;
use pillion_csi_spec::node_client::NodeClient;
use pillion_csi_spec::volume_capability::AccessType;
use pillion_csi_spec::{Access, Mode, Mount, Nothing, VolumeCapability};
use pillion_schemas::kinds::Size;
use pillion_schemas::kinds::volume::{AccessMode, AttachmentMode};
use pillion_schemas::{Fault, Reason, Segment};
use pillion_sys::{Secrets, files};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};

use crate::machine::{Effect, VolumeSettings};
use crate::secrets::PluginSecrets;

pub(crate) const NODE_EXPAND: &str = "NodeExpandVolume";
/// A plugin that is away is probed this often.
const PROBE_PERIOD: Duration = Duration::from_millis(200);

type GrpcResult<T> = Result<Response<T>, Status>;

/// A failed call says what it is known to have done.
pub(crate) type Outcome<T = ()> = Result<T, Failure>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) effect: Effect,
    pub(crate) fault: Fault,
    /// The plugin's own code is known only on the machine that made the call.
    #[serde(skip)]
    pub(crate) code: Option<Code>,
}

/// A fault while a call is being prepared means that the call was not sent.
impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Effect::NotSent.of(fault)
    }
}

impl Failure {
    pub(crate) fn is_unimplemented(&self) -> bool {
        self.code == Some(Code::Unimplemented)
    }
}

impl Effect {
    pub(crate) fn of(self, fault: Fault) -> Failure {
        Failure { effect: self, fault, code: None }
    }
}

#[derive(Clone)]
pub(crate) struct PluginArg {
    pub(crate) id: Segment,
    socket: PathBuf,
}

impl FromStr for PluginArg {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (id, endpoint) = text.split_once('=').ok_or("expected ID=unix:///PATH")?;
        let id = id.parse().map_err(|invalid| format!("the id {invalid}"))?;
        Ok(Self { id, socket: pillion_csi_spec::socket_path(endpoint)? })
    }
}

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Timeouts {
    /// How long a plugin may take over a call that changes a volume, such as an attach
    #[arg(long, env = "PILLION_CALL_TIMEOUT", value_name = "DURATION", default_value = "2m", value_parser = pillion_sys::period)]
    pub(crate) call_timeout: Duration,
    /// How long a plugin may take over a call that changes nothing, such as a probe or a page of its list
    #[arg(long, env = "PILLION_QUERY_TIMEOUT", value_name = "DURATION", default_value = "30s", value_parser = pillion_sys::period)]
    pub(crate) query_timeout: Duration,
}

/// CSI forbids repeating a call after some answers, such as UNIMPLEMENTED. They stand until the plugin has restarted.
#[derive(Default)]
struct Refusals {
    socket: files::Stamp,
    by_call: HashMap<(&'static str, String), Failure>,
}

#[derive(Clone)]
pub(crate) struct Plugin {
    pub(crate) timeouts: Timeouts,
    pub(crate) secrets: Arc<PluginSecrets>,
    refusals: Arc<Mutex<Refusals>>,
    pub(crate) id: Segment,
    socket: PathBuf,
    channel: Channel,
    missed: Arc<Notify>,
}

impl Plugin {
    /// The channel connects at the first call, and again whenever it has to.
    pub(crate) fn new(
        arg: &PluginArg,
        timeouts: Timeouts,
        secrets: Secrets,
        in_memory: Option<Channel>,
    ) -> anyhow::Result<Self> {
        let channel = match in_memory {
            Some(channel) => channel,
            None => Endpoint::from_shared(format!("unix://{}", arg.socket.display()))?.connect_lazy(),
        };
        let (missed, refusals) = Default::default();
        let secrets = PluginSecrets::new(secrets).into();
        Ok(Self { id: arg.id.clone(), socket: arg.socket.clone(), channel, missed, timeouts, secrets, refusals })
    }

    /// Makes a request that tells the plugin its deadline. One whose failure will be overruled gets no longer than a query.
    pub(crate) fn timed<T>(&self, message: T, is_forced: bool) -> Request<T> {
        let (mut request, Timeouts { call_timeout, query_timeout }) = (Request::new(message), self.timeouts);
        request.set_timeout(if is_forced { call_timeout.min(query_timeout) } else { call_timeout });
        request
    }

    pub(crate) fn identity(&self) -> IdentityClient<Channel> {
        IdentityClient::new(self.channel.clone())
    }

    pub(crate) fn controller(&self) -> ControllerClient<Channel> {
        ControllerClient::new(self.channel.clone())
    }

    pub(crate) fn node(&self) -> NodeClient<Channel> {
        NodeClient::new(self.channel.clone())
    }

    /// Makes a call, unless the plugin has given its last word on it for this `subject`, such as a hold.
    pub(crate) async fn send<T>(
        &self,
        name: &'static str,
        subject: impl ToString,
        call: impl Future<Output = GrpcResult<T>>,
    ) -> Outcome<T> {
        self.call((name, subject.to_string()), "--call-timeout", call).await
    }

    /// `flag` sets the time that the call may take.
    async fn call<T>(
        &self,
        key: (&'static str, String),
        flag: &str,
        call: impl Future<Output = GrpcResult<T>>,
    ) -> Outcome<T> {
        let name = key.0;
        if let Some(failure) = self.refusal_of(&key) {
            return Err(failure);
        }
        let answer = call.await;
        let is_final = match answer.as_ref().map_err(Status::code) {
            Err(Code::Unimplemented) => true,
            // The file system cannot grow while it is mounted.
            Err(Code::FailedPrecondition) => name == NODE_EXPAND,
            _ => false,
        };
        self.classify(name, flag, answer).inspect_err(|failure| {
            if is_final {
                let mut refusals = self.refusals.lock();
                refusals.socket = files::stamp(&self.socket);
                refusals.by_call.insert(key, failure.clone());
            }
        })
    }

    fn refusal_of(&self, key: &(&'static str, String)) -> Option<Failure> {
        let mut refusals = self.refusals.lock();
        if !refusals.by_call.is_empty() && refusals.socket != files::stamp(&self.socket) {
            refusals.by_call.clear();
        }
        refusals.by_call.get(key).cloned()
    }

    /// Waits for a call that changes nothing.
    pub(crate) async fn ask<T>(
        &self,
        name: &'static str,
        call: impl Future<Output = GrpcResult<T>>,
    ) -> Result<T, Fault> {
        self.query(name, call).await.map_err(|failure| failure.fault)
    }

    /// Like [`Self::ask`], for a caller that tells failures apart.
    pub(crate) async fn query<T>(&self, name: &'static str, call: impl Future<Output = GrpcResult<T>>) -> Outcome<T> {
        let (limit, flag) = (self.timeouts.query_timeout, "--query-timeout");
        tokio::time::timeout(limit, self.call((name, String::new()), flag, call)).await.unwrap_or_else(|_| {
            let message = format!("the plugin `{}` did not answer {name} within {limit:?}", self.id);
            Err(Effect::Unknown.of(Fault::passing(Reason::PluginError, message).with_hint(if_slow(flag))))
        })
    }

    pub(crate) async fn probe(&self) -> Result<(), Fault> {
        match self.ask("Probe", self.identity().probe(Nothing {})).await?.ready {
            Some(false) => Err(self.absent("is still starting")),
            _ => Ok(()),
        }
    }

    fn absent(&self, problem: &str) -> Fault {
        self.missed.notify_one();
        self.refusals.lock().by_call.clear();
        Fault::passing(Reason::PluginUnreachable, format!("the plugin `{}` {problem}", self.id))
    }

    /// Waits until the plugin answers again, after a call has missed it.
    pub(crate) async fn returned(&self) {
        self.missed.notified().await;
        loop {
            tokio::time::sleep(PROBE_PERIOD).await;
            if self.probe().await.is_ok() {
                // The probes that failed meanwhile are no new absence.
                futures::FutureExt::now_or_never(self.missed.notified());
                return;
            }
        }
    }

    fn classify<T>(&self, name: &str, flag: &str, answer: GrpcResult<T>) -> Outcome<T> {
        let status = match answer {
            Ok(response) => return Ok(response.into_inner()),
            Err(status) => status,
        };
        // A status with a source was made on this side of the socket, so it is not the plugin's word.
        if status.source().is_some() {
            let mut causes = std::iter::successors(status.source(), |&error| error.source());
            if causes.any(|error| error.is::<tonic::ConnectError>()) {
                return Err(Effect::NotSent.of(self.absent(&format!("at {} cannot be reached", self.socket.display()))));
            }
            // A broken call alone is no absence, or a plugin that breaks one each time would be "back" each time.
            let message = format!("the plugin `{}` at {} gave no answer to {name}", self.id, self.socket.display());
            return Err(Effect::Unknown.of(Fault::passing(Reason::PluginUnreachable, message).with_hint(if_slow(flag))));
        }
        let words = self.secrets.hide(status.message());
        let mut failure = answered(status.code(), format!("{name}: {:?}: {words}", status.code()));
        // The plugin knows the deadline too, and may be the first to see it pass.
        if matches!(status.code(), Code::DeadlineExceeded | Code::Cancelled) {
            failure.fault = failure.fault.with_hint(if_slow(flag));
        }
        Err(Failure { code: Some(status.code()), ..failure })
    }
}

fn if_slow(flag: &str) -> String {
    format!("See the plugin's log. If it is only slow, raise `{flag}`")
}

/// A plugin gives 0 if it does not know the size.
pub(crate) fn size_given(bytes: i64, asked: Size) -> Size {
    if bytes > 0 { Size(bytes) } else { asked }
}

/// Fails if an expansion's OK comes with less than was asked for.
pub(crate) fn size_reached(name: &str, bytes: i64, asked: Size) -> Outcome<Size> {
    let given = size_given(bytes, asked);
    if given < asked {
        let message = format!("{name} said OK, but gave {given} for {asked}");
        return Err(Effect::Partial.of(Fault::stalled(Reason::PluginError, message)));
    }
    Ok(given)
}

fn answered(code: Code, message: String) -> Failure {
    let (effect, fault): (_, fn(Reason, String) -> Fault) = match code {
        Code::NotFound => (Effect::NotFound, Fault::stalled),
        Code::InvalidArgument | Code::OutOfRange => (Effect::Refused, Fault::stalled),
        Code::Unimplemented => {
            let hint =
                "Start the plugin with that call switched on. It is made again only once the plugin has restarted";
            return Effect::Refused.of(Fault::stalled(Reason::PluginUnable, message).with_hint(hint));
        }
        Code::PermissionDenied | Code::Unauthenticated => (Effect::Refused, Fault::stalled),
        Code::FailedPrecondition | Code::ResourceExhausted => (Effect::Refused, Fault::awaited),
        Code::AlreadyExists => (Effect::Partial, Fault::stalled),
        // The plugin, or the storage behind it, is still at work.
        Code::Aborted | Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable => {
            (Effect::Unknown, Fault::passing)
        }
        _ => (Effect::Partial, Fault::passing),
    };
    effect.of(fault(Reason::PluginError, message))
}

impl VolumeSettings {
    pub(crate) fn capability(&self) -> Option<VolumeCapability> {
        let mode = match self.access {
            AccessMode::SingleNodeWriter => Mode::SingleNodeWriter,
            AccessMode::SingleNodeReaderOnly => Mode::SingleNodeReaderOnly,
            AccessMode::MultiNodeReaderOnly => Mode::MultiNodeReaderOnly,
            AccessMode::MultiNodeSingleWriter => Mode::MultiNodeSingleWriter,
            AccessMode::MultiNodeMultiWriter => Mode::MultiNodeMultiWriter,
            AccessMode::SingleNodeSingleWriter => Mode::SingleNodeSingleWriter,
            AccessMode::SingleNodeMultiWriter => Mode::SingleNodeMultiWriter,
        };
        let access_type = match self.attachment_mode {
            AttachmentMode::BlockDevice => AccessType::Block(Nothing {}),
            AttachmentMode::FileSystem => AccessType::Mount(Mount {
                fs_type: self.fs_type.clone().unwrap_or_default(),
                mount_flags: self.mount_flags.clone(),
                volume_mount_group: self.mount_group.map(|id| id.to_string()).unwrap_or_default(),
            }),
        };
        Some(VolumeCapability { access_type: Some(access_type), access_mode: Some(Access { mode: mode.into() }) })
    }
}
