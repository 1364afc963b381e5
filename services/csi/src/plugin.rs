//! Makes calls on one plugin's socket, and classifies how each ended.

use std::error::Error;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use pillion_csi_spec::controller_client::ControllerClient;
use pillion_csi_spec::identity_client::IdentityClient;
use pillion_csi_spec::node_client::NodeClient;
use pillion_csi_spec::volume_capability::AccessType;
use pillion_csi_spec::{Access, Mode, Mount, Nothing, VolumeCapability};
use pillion_schemas::kinds::volume::{AccessMode, AttachmentMode};
use pillion_schemas::{Fault, Reason, Segment};
use pillion_sys::Secrets;
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};

use crate::machine::{Context, Effect, VolumeSettings};

/// A call that changes a volume gets this long. Attaching a cloud disk can take most of it.
const WORK_TIMEOUT: Duration = Duration::from_secs(120);
const QUERY_TIMEOUT: Duration = Duration::from_secs(3);
/// A plugin that is away is probed this often.
const PROBE_PERIOD: Duration = Duration::from_millis(200);

type GrpcResult<T> = Result<Response<T>, Status>;

/// A failed call says what it is known to have done.
pub(crate) type Outcome<T = ()> = Result<T, Failure>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) effect: Effect,
    pub(crate) fault: Fault,
}

/// A fault while a call is being prepared means that the call was not sent.
impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Effect::NotSent.of(fault)
    }
}

impl Effect {
    pub(crate) fn of(self, fault: Fault) -> Failure {
        Failure { effect: self, fault }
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

#[derive(Clone)]
pub(crate) struct Plugin {
    pub(crate) id: Segment,
    socket: PathBuf,
    channel: Channel,
    missed: Arc<Notify>,
}

impl Plugin {
    /// The channel connects at the first call, and again whenever it has to.
    pub(crate) fn new(arg: &PluginArg) -> anyhow::Result<Self> {
        let channel = Endpoint::from_shared(format!("unix://{}", arg.socket.display()))?.connect_lazy();
        Ok(Self { id: arg.id.clone(), socket: arg.socket.clone(), channel, missed: Arc::default() })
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

    /// Waits for a call that changes nothing.
    pub(crate) async fn ask<T>(&self, name: &str, call: impl Future<Output = GrpcResult<T>>) -> Result<T, Fault> {
        let Ok(answer) = tokio::time::timeout(QUERY_TIMEOUT, call).await else {
            return Err(self.absent(&format!("did not answer {name}")));
        };
        self.classify(name, &Context::new(), answer).map_err(|failure| failure.fault)
    }

    pub(crate) async fn probe(&self) -> Result<(), Fault> {
        match self.ask("Probe", self.identity().probe(Nothing {})).await?.ready {
            Some(false) => Err(self.absent("is still starting")),
            _ => Ok(()),
        }
    }

    fn absent(&self, problem: &str) -> Fault {
        self.missed.notify_one();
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

    pub(crate) fn classify<T>(&self, name: &str, secrets: &Context, answer: GrpcResult<T>) -> Outcome<T> {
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
            let message = format!("the plugin `{}` at {} gave no answer", self.id, self.socket.display());
            return Err(Effect::Unknown.of(Fault::passing(Reason::PluginUnreachable, message)));
        }
        let words = redact(status.message(), secrets.values());
        Err(answered(status.code(), format!("{name}: {:?}: {words}", status.code())))
    }
}

/// The longest secret goes first, or a user name that starts a password would leave the rest of it.
fn redact<'a>(words: &str, secrets: impl IntoIterator<Item = &'a String>) -> String {
    let mut secrets = Vec::from_iter(secrets.into_iter().filter(|secret| !secret.is_empty()));
    secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    secrets.into_iter().fold(words.to_owned(), |words, secret| words.replace(secret, "<secret>"))
}

fn answered(code: Code, message: String) -> Failure {
    let (effect, fault): (_, fn(Reason, String) -> Fault) = match code {
        Code::NotFound => (Effect::NotFound, Fault::stalled),
        Code::InvalidArgument | Code::Unimplemented => (Effect::Refused, Fault::stalled),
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

/// Makes a request that tells the plugin its deadline.
pub(crate) fn timed<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.set_timeout(WORK_TIMEOUT);
    request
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
            }),
        };
        Some(VolumeCapability { access_type: Some(access_type), access_mode: Some(Access { mode: mode.into() }) })
    }

    /// Secrets are read on the machine that makes the call, so that they never cross the bus.
    pub(crate) async fn secrets(&self, secrets: &Secrets) -> Result<Context, Fault> {
        let Some(name) = &self.secret else { return Ok(Context::new()) };
        serde_json::from_str(secrets.read(name).await?.expose_secret()).map_err(|_| {
            Fault::stalled(Reason::SecretMissing, format!("the secret `{name}` is not a JSON object of strings"))
                .with_hint(r#"Write the file as {"key": "value"}"#)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_that_holds_another_is_hidden_whole() {
        let secrets = ["admin", "", "admin-Xy9"].map(String::from);
        assert_eq!(redact("admin:admin-Xy9 is refused", &secrets), "<secret>:<secret> is refused");
    }
}
