//! The reads behind an `image`. The answer is the status; nothing in the world changes.

use std::convert::Infallible;
use std::sync::Arc;

use pillion_consul::AgentCache;
use pillion_oci::{Finding, Verdicts};
use pillion_runtime::{Goal, Plan, Reconciler, Resources, Store, Waker};
use pillion_schemas::kinds::image::{Image, ImageResult, ImageSpec};
use pillion_schemas::{Code, Fault, Reason};

use crate::choose::Answer;
use crate::finder::Finder;
use crate::nodes::Nodes;
use crate::question::question;

pub(crate) struct Resolver {
    pub(crate) agent: AgentCache,
    pub(crate) nodes: Arc<Nodes>,
    pub(crate) images: Arc<Resources<Image>>,
    pub(crate) finder: Finder<Kept>,
}

/// Verdicts in the bus, so that restarts and replicas download nothing again.
pub(crate) struct Kept(pub(crate) Store<Finding>);

impl Verdicts for Kept {
    fn get(&self, name: &str) -> Option<Finding> {
        self.0.get(name).ok().flatten()
    }

    async fn put(&self, name: &str, finding: Option<&Finding>) {
        if let Err(fault) = self.0.put(name, finding).await {
            tracing::warn!(%fault, "cannot keep a verdict");
        }
    }
}

impl Reconciler for Resolver {
    type Kind = Image;
    /// Which registries to read depends on what the earlier ones said, so the pure choice runs inside `observe`.
    type Seen = Option<Answer>;
    type Step = Infallible;

    async fn observe(&self, goal: &Goal<ImageSpec>, waker: &Waker) -> Result<Option<Answer>, Fault> {
        let name = goal.key.scope.as_str();
        let Some(spec) = goal.wanted() else {
            self.nodes.unfollow(name, waker);
            return Ok(None);
        };
        let (node, mut own_agent) = (self.nodes.follow(name, waker), None);
        if node.is_none() && spec.versions.is_none() {
            own_agent = Some(self.agent.get().await.map(|agent| agent.facts()));
        }
        let question = question(name, spec, node.as_deref(), own_agent)?;
        let before = question.platform.as_ref().and_then(|_| self.images.last_result(&goal.key));
        let answer = self.finder.answer(&question, before).await?;
        if answer.warnings.iter().any(|warning| warning.reason == Code::Known(Reason::RegistryUnreachable)) {
            waker.look_again_soon();
        }
        Ok(Some(answer))
    }

    fn plan(_: &Goal<ImageSpec>, seen: &Option<Answer>) -> Result<Plan<Infallible, ImageResult>, Fault> {
        Ok(seen.as_ref().map_or(Plan::Gone, |answer| Plan::Ready(answer.result.clone(), answer.warnings.clone())))
    }

    async fn apply(&self, _: &mut Option<Answer>, step: Infallible) -> Result<(), Fault> {
        match step {}
    }
}
