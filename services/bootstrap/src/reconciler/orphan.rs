//! Takes the marks off an orphan's registrations, so that they stay and no longer belong to the resource.

use pillion_consul::Consul;
use pillion_runtime::Goal;
use pillion_schemas::Fault;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::{ProxySpec, Registration};
use serde_json::{Value, json};

use super::ProxyReconciler;
use super::seen::Registrations;
use crate::registration::desired::{is_owned_by, secret_of, tenancy_of};

impl ProxyReconciler {
    pub(super) async fn remove_marks(&self, goal: &Goal<ProxySpec>) -> Result<(), Fault> {
        let resource = goal.key.name.as_str();
        // The services have the mark until this is done, so the guard must let go of them first.
        self.guard.cancel(resource, &self.guard.identities(resource).await).await?;
        self.forget(resource);
        match goal.last_spec() {
            Some(_) if goal.stale.is_empty() => {}
            Some(spec) => self.register_unmarked(goal, spec).await?,
            None => self.amend_unmarked(goal).await?,
        }
        self.assignments.put(resource, None).await
    }

    /// Registers the services as the spec declared them, which is without the marks.
    async fn register_unmarked(&self, goal: &Goal<ProxySpec>, spec: &ProxySpec) -> Result<(), Fault> {
        let consul = self.client(goal).await?;
        let registered = self.read_registrations(goal, &consul).await?;
        for service in &spec.services {
            let tenancy = tenancy_of(service, spec, &self.tenancy);
            let mut found = service.ids().filter_map(|id| registered.get(&tenancy.qualify(&id)));
            if found.any(|found| is_owned_by(goal.key.name.as_str(), found)) {
                let register = |consul: Consul| async move { self.register(&consul, service).await };
                self.tokens.with_fallback(&consul.within(&tenancy), None, register).await?;
            }
        }
        Ok(())
    }

    /// Rebuilds the definitions from what the agent shows, for an orphan whose spec is lost.
    async fn amend_unmarked(&self, goal: &Goal<ProxySpec>) -> Result<(), Fault> {
        let consul = self.client(goal).await?;
        // What is found by its mark is read again by its id, since only that shows the checks.
        let stale = self.read_registrations(goal, &consul).await?.into_keys().collect();
        let mut marked = self.read_registrations(&Goal { stale, ..goal.clone() }, &consul).await?;
        marked.retain(|_, found| is_owned_by(goal.key.name.as_str(), found));
        for (tenancy, found, definition) in &definitions(&marked) {
            let amend = |consul: Consul| async move { consul.amend(&found.name, definition).await };
            self.tokens.with_fallback(&consul.within(tenancy), secret_of(found).as_ref(), amend).await?;
        }
        Ok(())
    }
}

/// The agent shows these fields of a service, and also takes them in a definition.
const FIELDS: [&str; 13] = [
    "ID",
    "Kind",
    "Tags",
    "Meta",
    "Port",
    "Address",
    "SocketPath",
    "TaggedAddresses",
    "Weights",
    "EnableTagOverride",
    "Locality",
    "Proxy",
    "Connect",
];

fn definition(found: &Registration) -> Value {
    let kept = found.fields.iter().filter(|(key, value)| FIELDS.contains(&key.as_str()) && !value.is_null());
    let mut definition = Value::Object(kept.map(|(key, value)| (key.clone(), value.clone())).collect());
    definition["Name"] = found.name.as_str().into();
    for (field, prefix) in [("Meta", "pillion-"), ("TaggedAddresses", "consul-")] {
        if let Some(Value::Object(all)) = definition.get_mut(field) {
            all.retain(|key, _| !key.starts_with(prefix));
        }
    }
    if let Some(Value::Array(upstreams)) = definition.pointer_mut("/Proxy/Upstreams") {
        upstreams.retain(|upstream| upstream["CentrallyConfigured"] != true);
    }
    definition
}

/// The agent never shows a check's definition, so these definitions have none, and must be sent so that checks stay.
///
/// A sidecar that is nested in its service later goes with it. But Consul then gives it the usual checks, so one that
/// has others is registered by itself.
fn definitions(marked: &Registrations) -> Vec<(Tenancy, &Registration, Value)> {
    let sidecar_of = |identity: &str| {
        let (tenancy, id) = Tenancy::split(identity);
        let has_usual_checks =
            |sidecar: &&Registration| sidecar.checks.iter().any(|check| check.name == "Connect Sidecar Listening");
        marked.get(&tenancy.qualify(&format!("{id}-sidecar-proxy"))).filter(has_usual_checks)
    };
    let nested = Vec::from_iter(marked.keys().filter_map(|identity| sidecar_of(identity)));
    let whole = marked.iter().filter(|(_, found)| !nested.contains(found)).map(|(identity, found)| {
        let mut service = definition(found);
        if let Some(mut sidecar) = sidecar_of(identity).map(definition) {
            sidecar["ID"] = "".into();
            service["Connect"] = json!({"SidecarService": sidecar});
        }
        (Tenancy::split(identity).0, found, service)
    });
    whole.collect()
}
