//! What the files of `once` and `deregister` declare.

use std::path::PathBuf;

use pillion_files::File;
use pillion_runtime::WrongCall;
use pillion_schemas::kinds::proxy::{Proxy, ProxySpec, Service};
use pillion_schemas::kinds::{field, fold_key};
use pillion_schemas::text::{quote, unknown};
use pillion_schemas::{Change, Desired, Invalid, Key, Kind, decode};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

#[derive(Default)]
pub(super) struct Definitions {
    pub(super) spec: ProxySpec,
    /// From one of Consul's own files, which may hold it since they never cross the bus.
    pub(super) token: Option<SecretString>,
    has_resource: bool,
}

impl Definitions {
    pub(super) fn load(paths: &[PathBuf], inline: Option<&str>) -> Result<Self, WrongCall> {
        let mut all = Self::default();
        let inline = inline.map(|text| File::new("--definition".as_ref(), text.as_bytes()));
        for file in paths.iter().map(|path| File::open(path)).chain(inline) {
            let file = file.map_err(WrongCall)?;
            let before = (all.spec.services.len(), all.has_resource);
            for item in file.items() {
                all.add(item.value).map_err(|invalid| WrongCall(item.origin.place(&invalid)))?;
            }
            if before == (all.spec.services.len(), all.has_resource) {
                return Err(WrongCall(format!(
                    "{}: it holds neither a service nor a proxy resource",
                    file.path.display()
                )));
            }
        }
        all.spec.check_services().map_err(|invalid| WrongCall(invalid.to_string()))?;
        Ok(all)
    }

    fn add(&mut self, item: &Value) -> Result<(), Invalid> {
        let fields = item.as_object().ok_or_else(|| Invalid::new("expected `service { ... }`, or a resource"))?;
        if fields.contains_key("spec") || fields.contains_key("scope") {
            return self.add_resource(item);
        }
        // The body of a call to Consul's API.
        if field(fields, "name").is_some() {
            return self.add_service(item);
        }
        for (key, value) in fields {
            let is_known = matches!(fold_key(key).as_str(), "service" | "services");
            Invalid::unless(is_known, || unknown("field", key, &["service", "services"])).map_err(|e| e.within(key))?;
            match value {
                Value::Array(services) => (0..).zip(services).try_for_each(|(index, service)| {
                    self.add_service(service).map_err(|e| e.within(format_args!("{key}[{index}]")))
                })?,
                service => self.add_service(service).map_err(|e| e.within(key))?,
            }
        }
        Ok(())
    }

    fn add_resource(&mut self, item: &Value) -> Result<(), Invalid> {
        let word = |name: &str, otherwise| item[name].as_str().unwrap_or(otherwise);
        // A file may hold the proxy's image or volumes too, which are not for this program.
        if pillion_schemas::kinds::find(word("kind", Proxy::NAME)).map_err(|e| e.within("kind"))?.name != Proxy::NAME {
            return Ok(());
        }
        let key = Key::new(Proxy::NAME, word("scope", "any"), word("name", "any"))?;
        let Change::Apply(mut spec) = Desired::decode::<Proxy>(&key, item.to_string().as_bytes())?.change else {
            return Err(Invalid::new("it is a tombstone; to remove services, run `deregister`"));
        };
        Invalid::unless(!std::mem::replace(&mut self.has_resource, true), || {
            format!("{} is a second proxy resource; give one for each run", quote(key.name.as_str()))
        })?;
        spec.services.splice(..0, std::mem::take(&mut self.spec.services));
        self.spec = spec;
        Ok(())
    }

    fn add_service(&mut self, definition: &Value) -> Result<(), Invalid> {
        let mut definition = definition.clone();
        self.adapt(&mut definition)?;
        let service: Service = decode::typed(&definition)?;
        service.check()?;
        self.spec.services.push(service);
        Ok(())
    }

    /// Undoes what Consul's files may have and its API may not: tokens, and blocks written as lists of one.
    fn adapt(&mut self, value: &mut Value) -> Result<(), Invalid> {
        const BLOCKS: [&str; 7] = ["connect", "sidecarservice", "proxy", "weights", "meta", "config", "expose"];
        let fields = match value {
            Value::Array(items) => return items.iter_mut().try_for_each(|item| self.adapt(item)),
            Value::Object(fields) => fields,
            _ => return Ok(()),
        };
        let token = fields.keys().find(|key| fold_key(key) == "token").cloned().and_then(|key| fields.remove(&key));
        if let Some(token) = token.as_ref().and_then(Value::as_str).filter(|token| !token.is_empty()) {
            let is_the_same = self.token.get_or_insert_with(|| token.into()).expose_secret() == token;
            Invalid::unless(is_the_same, || "it has several tokens, and one run uses one".into())?;
        }
        for (key, value) in fields.iter_mut().map(|(key, value)| (fold_key(key), value)) {
            if let (true, Some([only])) = (BLOCKS.contains(&key.as_str()), value.as_array_mut().map(Vec::as_mut_slice))
            {
                *value = only.take();
            }
            if matches!(key.as_str(), "connect" | "sidecarservice" | "check" | "checks") {
                self.adapt(value)?;
            }
        }
        Ok(())
    }
}
