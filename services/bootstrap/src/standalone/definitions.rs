//! Reads the files of `once`, `run` and `deregister`, which hold Consul's service definitions or a `proxy` resource.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use pillion_files::File;
use pillion_schemas::kinds::proxy::{Proxy, ProxySpec, Service};
use pillion_schemas::kinds::{field, fold_key};
use pillion_schemas::text::{nearest, quote, unknown};
use pillion_schemas::{Change, Desired, Invalid, Key, Kind, decode};
use pillion_sys::UsageError;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use super::note;

const SERVICE_KEYS: [&str; 2] = ["service", "services"];

#[derive(Default)]
pub(super) struct Definitions {
    pub(super) spec: ProxySpec,
    /// Consul's own files may hold a token, since they never cross the bus.
    pub(super) token: Option<SecretString>,
    /// The token stands in the definitions of the proxies with these ids, and not only in a check.
    pub(super) token_holders: Vec<String>,
    /// This list matches the spec's services one for one.
    origins: Vec<Origin>,
    has_resource: bool,
}

/// Where a service was written, so that an error can name the line.
struct Origin {
    file: Rc<File>,
    item: usize,
    /// This path leads from the item to the service.
    path: String,
}

impl Definitions {
    pub(super) fn load(paths: &[PathBuf], inline: Option<&str>) -> Result<Self, UsageError> {
        let mut all = Self::default();
        for path in paths {
            all.add_files(path, files_at(path)?.iter().map(|path| File::open(path)))?;
        }
        if let Some(text) = inline {
            let name = Path::new("--definition");
            all.add_files(name, [File::new(name, text.as_bytes())].into_iter())?;
        }
        all.spec.check_services().map_err(|invalid| UsageError(invalid.to_string()))?;
        Ok(all)
    }

    /// Adds the files that one argument stands for. Together they must hold something.
    fn add_files(&mut self, given: &Path, files: impl Iterator<Item = Result<File, String>>) -> Result<(), UsageError> {
        let before = (self.spec.services.len(), self.has_resource);
        for file in files {
            let file = Rc::new(file.map_err(UsageError)?);
            for (index, item) in file.items().enumerate() {
                let paths = self.add(&file.path, item.value).map_err(|invalid| UsageError(item.locate(&invalid)))?;
                self.origins.extend(paths.into_iter().map(|path| Origin { file: file.clone(), item: index, path }));
            }
        }
        if before == (self.spec.services.len(), self.has_resource) {
            let given = if given == "-" { "<stdin>".as_ref() } else { given };
            return Err(UsageError(format!("{}: it holds neither a service nor a proxy resource", given.display())));
        }
        Ok(())
    }

    /// Adds its file and line to a problem of the service at `index`.
    pub(super) fn locate(&self, index: usize, invalid: Invalid) -> UsageError {
        let Some(Origin { file, item, path }) = self.origins.get(index) else { return UsageError(invalid.to_string()) };
        let invalid = if path.is_empty() { invalid } else { invalid.within(path) };
        UsageError(file.items().nth(*item).map_or_else(|| invalid.to_string(), |item| item.locate(&invalid)))
    }

    /// Adds the services of one item of a file, and returns the path of each.
    fn add(&mut self, file: &Path, item: &Value) -> Result<Vec<String>, Invalid> {
        let fields = item.as_object().ok_or_else(|| Invalid::new("expected `service { ... }`, or a resource"))?;
        if fields.contains_key("spec") || fields.contains_key("scope") {
            return self.add_resource(item);
        }
        // An item with a name is the body of a call to Consul's API.
        if field(fields, "name").is_some() {
            let mut body = item.clone();
            put_check_first(&mut body);
            return self.add_service(body).map(|()| vec![String::new()]);
        }
        let mut paths = Vec::new();
        for (key, value) in fields {
            if !SERVICE_KEYS.contains(&fold_key(key).as_str()) {
                pass_over(file, key).map_err(|e| e.within(key))?;
                continue;
            }
            // Each service keeps a copy, and a key may have any number of underscores.
            let key = key.replace('_', "");
            let services = match value {
                Value::Array(services) => (0..).map(|index| format!("{key}[{index}]")).zip(services).collect(),
                service => vec![(key, service)],
            };
            for (path, service) in services {
                self.add_service(service.clone()).map_err(|e| e.within(&path))?;
                paths.push(path);
            }
        }
        Ok(paths)
    }

    fn add_resource(&mut self, item: &Value) -> Result<Vec<String>, Invalid> {
        let word = |name: &str, otherwise| item[name].as_str().unwrap_or(otherwise);
        let kind = word("kind", Proxy::NAME);
        pillion_schemas::kinds::position(kind).map_err(|e| e.within("kind"))?;
        // A file may hold the proxy's image or volumes too, which are not for this program.
        if kind != Proxy::NAME {
            return Ok(Vec::new());
        }
        let key = Key::new(Proxy::NAME, word("scope", "any"), word("name", "any"))?;
        let Change::Apply(mut spec) = Desired::decode::<Proxy>(&key, item.to_string().as_bytes())?.change else {
            return Err(Invalid::new("it is a tombstone; to remove services, run `deregister`"));
        };
        Invalid::unless(!std::mem::replace(&mut self.has_resource, true), || {
            format!("{} is a second proxy resource; give one for each run", quote(key.name.as_str()))
        })?;
        let paths = (0..spec.services.len()).map(|index| format!("spec.services[{index}]")).collect();
        spec.services.splice(..0, std::mem::take(&mut self.spec.services));
        self.spec = spec;
        Ok(paths)
    }

    fn add_service(&mut self, mut definition: Value) -> Result<(), Invalid> {
        let has_token = self.normalize(&mut definition)?;
        let service: Service = decode::typed(&definition)?;
        service.check()?;
        self.token_holders.extend(service.proxy_id().filter(|_| has_token));
        self.spec.services.push(service);
        Ok(())
    }

    /// Undoes what Consul's files may have and its API may not: tokens, and blocks written as lists of one.
    /// Returns whether there was a token outside the checks.
    fn normalize(&mut self, value: &mut Value) -> Result<bool, Invalid> {
        const BLOCKS: [&str; 7] = ["connect", "sidecarservice", "proxy", "weights", "meta", "config", "expose"];
        let fields = match value {
            Value::Array(items) => {
                return items.iter_mut().try_for_each(|item| self.normalize(item).map(drop)).map(|()| false);
            }
            Value::Object(fields) => fields,
            _ => return Ok(false),
        };
        // To Consul, an empty id is none.
        fields.retain(|key, value| fold_key(key) != "id" || value != "");
        let mut has_token = false;
        let key = fields.keys().find(|key| fold_key(key) == "token" && fields[*key].is_string()).cloned();
        if let Some(Value::String(token)) = key.and_then(|key| fields.remove(&key)).filter(|token| token != "") {
            let is_the_same = self.token.get_or_insert_with(|| token.as_str().into()).expose_secret() == token;
            Invalid::unless(is_the_same, || "it has several tokens, and one run uses one".into())?;
            has_token = true;
        }
        for (key, value) in fields.iter_mut().map(|(key, value)| (fold_key(key), value)) {
            if BLOCKS.contains(&key.as_str())
                && let Some([only]) = value.as_array_mut().map(Vec::as_mut_slice)
            {
                *value = only.take();
            }
            match key.as_str() {
                "connect" | "sidecarservice" => has_token |= self.normalize(value)?,
                "check" | "checks" => drop(self.normalize(value)?),
                _ => {}
            }
        }
        Ok(has_token)
    }
}

/// A directory stands for its `.hcl` and `.json` files, in the order of their names, as it does for Consul.
fn files_at(path: &Path) -> Result<Vec<PathBuf>, UsageError> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let listed = path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut all: Vec<_> = listed.map_err(|error| UsageError(format!("{}: {error}", path.display())))?;
    all.retain(|path| !path.is_dir() && path.extension().is_some_and(|format| format == "hcl" || format == "json"));
    all.sort();
    Ok(all)
}

/// An agent's own settings may stand beside its services. What looks like a slip in a service is not one of them.
fn pass_over(file: &Path, key: &str) -> Result<(), Invalid> {
    const OF_A_SERVICE: [&str; 10] =
        ["id", "kind", "address", "port", "tags", "meta", "proxy", "weights", "token", "sidecarservice"];
    let folded = fold_key(key);
    Invalid::unless(!OF_A_SERVICE.contains(&folded.as_str()), || format!("{} belongs inside a `service`", quote(key)))?;
    let is_misspelt = folded != "server" && nearest(key, SERVICE_KEYS).is_some();
    Invalid::unless(!is_misspelt, || unknown("field", key, &SERVICE_KEYS))?;
    if matches!(folded.as_str(), "check" | "checks" | "connect") {
        note(format_args!(
            "warning: {}: {} is outside any `service`, so it is passed over",
            file.display(),
            quote(key)
        ));
    }
    Ok(())
}

/// Checks with no id are numbered in order. The API counts `Check` before `Checks`, and a file the other way round.
fn put_check_first(body: &mut Value) {
    let Some(fields) = body.as_object_mut() else { return };
    let key_of = |folded: &str| fields.keys().find(|key| fold_key(key) == folded).cloned();
    if let (Some(one), Some(many)) = (key_of("check"), key_of("checks"))
        && fields[&one].is_object()
        && fields[&many].is_array()
        && let (Some(first), Value::Array(rest)) = (fields.remove(&one), &mut fields[&many])
    {
        rest.insert(0, first);
    }
    let inner = fields.iter_mut().filter(|(key, _)| matches!(fold_key(key).as_str(), "connect" | "sidecarservice"));
    inner.for_each(|(_, inner)| put_check_first(inner));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_spelling_of_a_key_is_not_kept_for_each_service() {
        let text = format!(r#"{{"services{}": [{{"name": "a"}}]}}"#, "_".repeat(1000));
        assert_eq!(Definitions::load(&[], Some(&text)).ok().unwrap().origins[0].path, "services[0]");
    }
}
