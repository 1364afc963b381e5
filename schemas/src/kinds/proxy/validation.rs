//! What a definition must not hold: what Consul would drop or misread without a word, and what is secret.
//!
//! Consul itself refuses a key that it does not know, everywhere but directly under `connect`.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::Service;
use super::registration::PROBES;
use super::spelling::{each_block, spelt};
use crate::Invalid;
use crate::kinds::consul_shape::{Rest, check_meta, check_spelling, field, is_zero};
use crate::kinds::{Tenancy, fold_key};
use crate::secret::INLINE_TOKEN;
use crate::text::{is_printable, quote, unknown};

const DURATIONS: [&str; 4] = ["Interval", "Timeout", "TTL", "DeregisterCriticalServiceAfter"];

impl Service {
    pub fn check(&self) -> Result<(), Invalid> {
        self.check_fields(self.id())?;
        Invalid::unless(self.name.is_some(), || "a service needs a `name`".into())?;
        // Consul registers it, and then refuses every path that holds it.
        Invalid::unless(self.id().chars().all(is_printable), || {
            format!(
                "the id {} holds a character that cannot be seen, so Consul could never deregister it",
                quote(self.id())
            )
        })
        .map_err(|e| e.within(if self.id.is_some() { "id" } else { "name" }))?;
        if !self.is_proxy() && field(&self.rest, "proxy").is_some_and(|proxy| !is_zero(proxy)) {
            let problem = "Consul drops it from a service with no `kind`; put it in `connect.sidecar_service`";
            return Err(Invalid::new(problem).within("proxy"));
        }
        self.check_sidecar().map_err(|e| e.within("Connect.SidecarService"))?;
        each_block(&json!(self), "", &check_block)?;
        let mut ids = BTreeSet::new();
        for check in self.registrations()?.into_iter().flat_map(|registration| registration.checks) {
            Invalid::unless(ids.insert(check.id.clone()), || format!("two checks have the id {}", quote(&check.id)))?;
        }
        Ok(())
    }

    fn check_sidecar(&self) -> Result<(), Invalid> {
        let Some((sidecar, id)) = self.sidecar().zip(self.sidecar_id()) else { return Ok(()) };
        sidecar.check_fields(&id)?;
        Invalid::unless(sidecar.id.is_none() && sidecar.sidecar().is_none(), || {
            "a sidecar can have neither an `id` nor a sidecar of its own".into()
        })?;
        Invalid::unless(sidecar.tenancy().or(&self.tenancy()) == self.tenancy(), || {
            "a sidecar is in its service's `namespace` and `partition`; set them there".into()
        })
    }

    fn check_fields(&self, id: &str) -> Result<(), Invalid> {
        let is_token = |(key, value): (&String, &Value)| fold_key(key) == "token" && !value.is_null() && value != "";
        let checks = self.rest.iter().filter(|(key, _)| matches!(fold_key(key).as_str(), "check" | "checks"));
        let checks = checks.flat_map(|(_, value)| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
        let checks = checks.filter_map(Value::as_object);
        Invalid::unless(!checks.clone().chain([&self.rest]).flatten().any(is_token), || INLINE_TOKEN.into())?;
        let mut owners = checks.filter_map(|check| field(check, "serviceid")).filter(|owner| !is_zero(owner));
        Invalid::unless(owners.all(|owner| owner == id), || {
            "a check's `service_id` names another service, and Consul would ignore it; move the check there".into()
        })?;
        check_spelling(&self.rest, &["ID", "Name", "Kind", "Address", "Port", "Meta", "Connect"])?;
        check_meta(self.meta.keys())?;
        Tenancy::check(&self.rest)?;
        self.connect.as_ref().map_or(Ok(()), |connect| check_connect(&connect.rest).map_err(|e| e.within("Connect")))
    }
}

fn check_connect(rest: &Rest) -> Result<(), Invalid> {
    check_spelling(rest, &["SidecarService"])?;
    let dropped = rest.iter().find(|(key, value)| fold_key(key) != "native" && !value.is_null());
    let Some((key, _)) = dropped else { return Ok(()) };
    let problem = match fold_key(key).as_str() {
        "proxy" => format!("unknown field {}; put it in `sidecar_service`", quote(key)),
        _ => unknown("field", key, &["sidecar_service", "native"]),
    };
    Err(Invalid::new(problem).within(key))
}

fn check_block(name: &str, fields: &Rest) -> Result<(), Invalid> {
    let mut typed = BTreeMap::new();
    for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
        if let Some((twin, _)) = typed.insert(spelt(key, name), (key, value)) {
            return Err(Invalid::new(format!("it is the same field as {}; give one", quote(twin))).within(key));
        }
    }
    typed.retain(|_, (_, value)| !is_zero(value));
    match name {
        "Check" | "Checks" => check_check(&typed),
        "Proxy" => match typed.values().find(|(key, _)| fold_key(key) == "envoyextensions") {
            Some((key, _)) => {
                Err(Invalid::new("Consul takes these only from service-defaults and proxy-defaults").within(key))
            }
            None => Ok(()),
        },
        _ => Ok(()),
    }
}

/// `set` has each field that is set, by Consul's spelling, with its key as it was typed.
fn check_check(set: &BTreeMap<String, (&String, &Value)>) -> Result<(), Invalid> {
    for (key, value) in DURATIONS.iter().filter_map(|name| set.get(*name)) {
        // The API reads a bare number as nanoseconds.
        let has_unit = value.as_str().is_some_and(|text| text == "0" || text.ends_with(['s', 'm', 'h']));
        Invalid::unless(has_unit, || "a duration needs a unit, as in `30s`".into()).map_err(|e| e.within(key))?;
    }
    match Vec::from_iter(PROBES.iter().filter_map(|(name, _)| set.get(*name)))[..] {
        [(first, _), (second, _), ..] => {
            let problem = format!("a check is of one kind, and this one also has {}; make two checks", quote(first));
            Err(Invalid::new(problem).within(second))
        }
        _ => Ok(()),
    }
}
