//! Asks the plugin whether a volume exists, and can be used as its spec says.

use pillion_csi_spec::plugin_can;
use pillion_schemas::{Fault, Reason, Warning};
use tonic::Code;

use super::Controller;
use crate::machine::{Effect, VolumeSettings};

fn unchecked(why: &str) -> Result<Option<Warning>, Fault> {
    Ok(Some(Warning::new(Reason::VolumeUnchecked, why)))
}

impl Controller {
    /// Fails if the plugin says no, and warns if it cannot tell. A new spec waits for a plugin that is away.
    pub(super) async fn validate(&self, volume: &VolumeSettings, is_new: bool) -> Result<Option<Warning>, Fault> {
        let cannot_tell = |fault: Fault| match fault.reason {
            Reason::PluginUnreachable if is_new => Err(fault),
            _ => unchecked(fault.message()),
        };
        match self.client.announced().await {
            Ok(can) if can.plugin.has(plugin_can::CONTROLLER_SERVICE) => {}
            Ok(_) => return unchecked("the plugin has no controller to ask"),
            Err(fault) => return cannot_tell(fault),
        }
        match self.client.validate(volume).await {
            Ok(answer) if answer.confirmed.is_some() => Ok(None),
            // Some plugins answer with nothing at all, whatever they are asked.
            Ok(answer) if answer.message.is_empty() => unchecked("ValidateVolumeCapabilities confirmed nothing"),
            Ok(answer) => {
                let message = format!("the volume cannot be used as its spec says: {}", answer.message);
                Err(Fault::stalled(Reason::PluginUnable, message))
            }
            // A volume that has just been made can take a moment to show.
            Err(failure) if failure.effect == Effect::NotFound => {
                Err(Fault::awaited(Reason::VolumeMissing, failure.fault.message()))
            }
            Err(failure) if failure.code == Some(Code::InvalidArgument) => Err(failure.fault),
            Err(failure) => cannot_tell(failure.fault),
        }
    }
}
