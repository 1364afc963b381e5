//! What each kind of resource says about itself. The kinds are in [`crate::kinds`].

use std::fmt::Debug;

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Invalid, Key, Warning};

pub trait Kind: 'static {
    const NAME: &'static str;
    const SUMMARY: &'static str;
    /// This says what a resource's scope names. The commands for nodes act on the kinds that have `node` here.
    const SCOPE: &'static str;
    /// This command serves a scope, with `{scope}` standing for it.
    const SERVED_BY: &'static str;

    /// A tombstone only resets the spec, so the result is not another resource's after it.
    const OUTLIVES_DELETION: bool = false;

    type Spec: Clone + Debug + PartialEq + Serialize + DeserializeOwned + JsonSchema + Send + Sync;
    type Result: Debug + Serialize + JsonSchema + Send;

    /// Checks the resource's name. These rules hold for tombstones too.
    fn check_key(_key: &Key) -> Result<(), Invalid> {
        Ok(())
    }

    /// Checks the rules that span fields. They are no part of decoding, so a stored spec always opens.
    fn check(key: &Key, spec: &Self::Spec) -> Result<(), Invalid>;

    /// Lists what is valid, and probably not what was meant.
    fn warnings(_spec: &Self::Spec) -> Vec<Warning> {
        Vec::new()
    }
}
