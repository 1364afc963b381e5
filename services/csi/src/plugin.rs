//! One plugin's socket: making a call, and judging how it ended.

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
use tokio::sync::Notify;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};

use crate::calls::{Context, Effect, Failure, Outcome, Volume};

/// For calls that change a volume. Attaching a cloud disk can take most of this.
const WORK_TIMEOUT: Duration = Duration::from_secs(120);
const QUESTION_TIMEOUT: Duration = Duration::from_secs(3);
/// How often a plugin that is away is looked for.
const LOOK_AGAIN: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub(crate) struct PluginArg {
    pub(crate) id: Segment,
    socket: PathBuf,
}

impl FromStr for PluginArg {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (id, endpoint) = text.split_once('=').ok_or("expected ID=unix:///PATH")?;
        Ok(Self {
            id: id.parse().map_err(|e| format!("the id {e}"))?,
            socket: pillion_csi_spec::socket_path(endpoint)?,
        })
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
    /// It connects at the first call, and again whenever it has to.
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
    pub(crate) async fn ask<T>(
        &self,
        name: &str,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, Fault> {
        let Ok(answer) = tokio::time::timeout(QUESTION_TIMEOUT, call).await else {
            self.missed.notify_one();
            return Err(Fault::passing(
                Reason::PluginUnreachable,
                format!("the plugin `{}` did not answer {name}", self.id),
            ));
        };
        self.judge(name, &Context::new(), answer).map_err(|failure| failure.fault)
    }

    pub(crate) async fn probe(&self) -> Result<(), Fault> {
        match self.ask("Probe", self.identity().probe(Nothing {})).await?.ready {
            Some(false) => {
                self.missed.notify_one();
                Err(Fault::passing(Reason::PluginUnreachable, format!("the plugin `{}` is still starting", self.id)))
            }
            _ => Ok(()),
        }
    }

    /// Ends when the plugin answers again, after a call has missed it.
    pub(crate) async fn returned(&self) {
        self.missed.notified().await;
        loop {
            tokio::time::sleep(LOOK_AGAIN).await;
            if self.probe().await.is_ok() {
                // The probes that failed meanwhile are no new absence.
                futures::FutureExt::now_or_never(self.missed.notified());
                return;
            }
        }
    }

    pub(crate) fn judge<T>(&self, name: &str, secrets: &Context, answer: Result<Response<T>, Status>) -> Outcome<T> {
        let status = match answer {
            Ok(response) => return Ok(response.into_inner()),
            Err(status) => status,
        };
        // A status with a source was made on this side of the socket, so it is not the plugin's word.
        if status.source().is_some() {
            let refused = std::iter::successors(status.source(), |&error| error.source())
                .any(|error| error.is::<tonic::ConnectError>());
            // Not for a broken call alone: a plugin that breaks one each time would be "back" each time.
            if refused {
                self.missed.notify_one();
            }
            let (effect, problem) =
                if refused { (Effect::NotSent, "cannot be reached") } else { (Effect::Unknown, "gave no answer") };
            let message = format!("the plugin `{}` at {} {problem}", self.id, self.socket.display());
            return Err(effect.of(Fault::passing(Reason::PluginUnreachable, message)));
        }
        let words = redact(status.message(), secrets.values());
        Err(answered(status.code(), format!("{name}: {:?}: {words}", status.code())))
    }
}

/// The longest goes first, or a user name that starts a password would leave the rest of it.
fn redact<'a>(words: &str, secrets: impl IntoIterator<Item = &'a String>) -> String {
    let mut secrets = Vec::from_iter(secrets.into_iter().filter(|secret| !secret.is_empty()));
    secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    secrets.into_iter().fold(words.to_owned(), |words, secret| words.replace(secret, "<secret>"))
}

fn answered(code: Code, message: String) -> Failure {
    match code {
        Code::NotFound => Effect::NotFound.of(Fault::stalled(Reason::PluginError, message)),
        Code::InvalidArgument | Code::PermissionDenied | Code::Unauthenticated | Code::Unimplemented => {
            Effect::Refused.of(Fault::stalled(Reason::PluginError, message))
        }
        Code::FailedPrecondition | Code::ResourceExhausted => {
            Effect::Refused.of(Fault::awaited(Reason::PluginError, message))
        }
        Code::AlreadyExists => Effect::Partial.of(Fault::stalled(Reason::PluginError, message)),
        // The plugin, or the storage behind it, is still at work.
        Code::Aborted | Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable => {
            Effect::Unknown.of(Fault::passing(Reason::PluginError, message))
        }
        _ => Effect::Partial.of(Fault::passing(Reason::PluginError, message)),
    }
}

/// A request whose deadline the plugin is told of.
pub(crate) fn timed<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.set_timeout(WORK_TIMEOUT);
    request
}

impl Volume {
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
        let access_type = match self.attachment {
            AttachmentMode::BlockDevice => AccessType::Block(Nothing {}),
            AttachmentMode::FileSystem => AccessType::Mount(Mount {
                fs_type: self.fs_type.clone().unwrap_or_default(),
                mount_flags: self.mount_flags.clone(),
            }),
        };
        Some(VolumeCapability { access_type: Some(access_type), access_mode: Some(Access { mode: mode.into() }) })
    }

    /// Read on the machine that makes the call, so that they never cross the bus.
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
