//! The resource that a rollout keeps on each node, and the variables in it.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::can_roll_out;
use crate::kinds::{self, fold_key};
use crate::text::{fill_in, quote};
use crate::{Invalid, Key, Name, Segment, decode};

const NAME: &str = "node.name";
const META: &str = "node.meta.";
/// The spec is searched once for each key of meta that it uses.
const MOST_KEYS: usize = 64;
/// The spec is checked again for each field that is left to the nodes.
const MOST_LEFT_TO_NODES: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Template {
    /// `proxy`, `workload`, `image` or `claim`.
    pub kind: Segment,
    pub name: Name,
    pub spec: Map<String, Value>,
}

/// A template that is ready to be filled in for many nodes.
pub struct Renderer {
    json: String,
    variables: BTreeSet<String>,
}

impl Renderer {
    /// Gives the spec for a node, as JSON. The error is a key that the node's meta lacks.
    pub fn render(&self, node: &str, meta: &BTreeMap<String, String>) -> Result<String, &str> {
        let mut values = BTreeMap::new();
        for variable in &self.variables {
            let value = match variable.strip_prefix(META) {
                Some(key) => meta.get(key).ok_or(key)?,
                None => node,
            };
            values.insert(variable.as_str(), serde_json::to_string(value).unwrap_or_default());
        }
        Ok(fill_in(&self.json, |variable| values.get(variable)?.strip_prefix('"')?.strip_suffix('"')))
    }
}

impl Template {
    pub fn renderer(&self) -> Renderer {
        let json = json!(self.spec).to_string();
        let names = after_each_opening(&json).filter_map(|text| Some(text.split_once('}')?.0));
        let variables = names.filter(|name| *name == NAME || name.starts_with(META)).map(Into::into);
        Renderer { variables: variables.collect(), json }
    }

    pub fn key_on(&self, node: &Segment) -> Key {
        Key { kind: self.kind.clone(), scope: node.clone(), name: self.name.clone() }
    }

    /// Checks the spec as far as that can be done for a node of which only `selected` is known.
    pub(super) fn check(&self, selected: &BTreeMap<String, String>) -> Result<(), Invalid> {
        let kind = kinds::find(self.kind.as_str()).map_err(|e| e.within("kind"))?;
        Invalid::unless(can_roll_out(kind), || {
            "it must be a kind that goes on a node: proxy, workload, image or claim".into()
        })
        .map_err(|e| e.within("kind"))?;

        self.check_variables().map_err(|e| e.within("spec"))?;

        let (mut meta, mut unknown) = (selected.clone(), Vec::new());
        for key in self.renderer().variables.iter().filter_map(|variable| variable.strip_prefix(META)) {
            if !meta.contains_key(key) {
                // A number will do for most fields. Each is another, since two ports must differ.
                meta.insert(key.into(), (64_000 + unknown.len()).to_string());
                unknown.push(format!("${{{META}{key}}}"));
            }
        }
        Invalid::unless(unknown.len() <= MOST_KEYS, || {
            format!("it uses {} keys of a node's meta, over the limit of {MOST_KEYS}", unknown.len())
        })
        .map_err(|e| e.within("spec"))?;
        // A field that refuses the stand-in is left to each node's service. The rest must still be checked, since an
        // inline secret would otherwise be accepted.
        let (key, mut checked) = (self.key_on(&"node".parse()?), self.clone());
        for _ in 0..=MOST_LEFT_TO_NODES {
            let spec = checked.renderer().render(key.scope.as_str(), &meta).map_err(Invalid::new)?;
            let message = decode::tree(format!(r#"{{"spec":{spec}}}"#).as_bytes())?;
            let Err(invalid) = (kind.validate)(&key, &message) else { return Ok(()) };
            let is_misspelt = invalid.to_string().contains("unknown field");
            let path = fold_key(invalid.path());
            if is_misspelt || !remove_field(&mut checked.spec, path.trim_start_matches("spec"), &unknown) {
                return Err(invalid);
            }
        }
        let problem = format!("over {MOST_LEFT_TO_NODES} fields can be checked only with a node's meta; use fewer");
        Err(Invalid::new(problem).within("spec"))
    }

    /// Refuses what looks like one of our variables and is none. It would stay in the spec as it is typed.
    fn check_variables(&self) -> Result<(), Invalid> {
        for text in after_each_opening(&json!(self.spec).to_string()) {
            let (name, is_closed) = text.split_once('}').map_or((text, false), |(name, _)| (name, true));
            let folded = name.trim().to_lowercase();
            let is_known = name == NAME || name.strip_prefix(META).is_some_and(|key| !key.is_empty());
            if (folded.starts_with("node.") || folded.starts_with("meta.")) && !(is_known && is_closed) {
                let problem = format!("unknown variable {}; use `${{{NAME}}}` or `${{{META}KEY}}`", quote(name));
                return Err(Invalid::new(problem));
            }
        }
        Ok(())
    }
}

/// Gives the rest of the string after each `${`. Any `}` beyond that is the JSON's own.
fn after_each_opening(json: &str) -> impl Iterator<Item = &str> {
    json.split("${").skip(1).filter_map(|rest| rest.split('"').next())
}

/// Removes the field at the folded `path`, such as `.a[0].b`, if its text or one of its list has any of `variables`.
fn remove_field(fields: &mut Map<String, Value>, path: &str, variables: &[String]) -> bool {
    let has_variable =
        |value: &Value| value.as_str().is_some_and(|text| variables.iter().any(|one| text.contains(one)));
    let path_below = |name: &str| path.strip_prefix('.')?.strip_prefix(&fold_key(name));
    let is_it = |name: &str, value: &Value| {
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        path_below(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('[')) && items.iter().any(has_variable)
    };
    if let Some(name) = fields.iter().find(|(name, value)| is_it(name, value)).map(|(name, _)| name.clone()) {
        return fields.remove(&name).is_some();
    }
    fields.iter_mut().any(|(name, value)| {
        let found = path_below(name).and_then(|rest| block_at(value, rest));
        found.is_some_and(|(block, rest)| remove_field(block, rest, variables))
    })
}

/// Gives the block that `value` is, or that it lists at the index with which `path` starts, and the rest of `path`.
fn block_at<'a>(value: &'a mut Value, path: &'a str) -> Option<(&'a mut Map<String, Value>, &'a str)> {
    let Value::Array(items) = value else { return Some((value.as_object_mut()?, path)) };
    let (index, rest) = path.strip_prefix('[')?.split_once(']')?;
    Some((items.get_mut(index.parse::<usize>().ok()?)?.as_object_mut()?, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template(kind: &str, spec: Value) -> Template {
        decode::typed(&json!({"kind": kind, "name": "web", "spec": spec})).unwrap()
    }

    #[test]
    fn a_nodes_text_stays_text_and_other_variables_stay() {
        let renderer = template("proxy", json!({"a": "${node.name}/${node.meta.rack}/${NOMAD_IP_x}"})).renderer();
        let meta = [("rack".into(), r#"7","b":"${node.name}"#.into())].into();
        let spec: Value = serde_json::from_str(&renderer.render("n1", &meta).unwrap()).unwrap();
        assert_eq!(spec, json!({"a": r#"n1/7","b":"${node.name}/${NOMAD_IP_x}"#}));
        assert_eq!(renderer.render("n1", &BTreeMap::new()), Err("rack"));
    }

    #[test]
    fn a_template_is_checked_as_its_kind_but_for_what_only_a_node_knows() {
        let problem = |kind, spec| template(kind, spec).check(&BTreeMap::new()).err().map(|e| e.to_string());
        assert_eq!(problem("image", json!({"platform": "${node.meta.platform}"})), None);
        assert_eq!(problem("image", json!({"versions": ["${node.meta.envoy}"]})), None);
        for (kind, spec, words) in [
            ("image", json!({"platfrom": "${node.name}"}), "did you mean `platform`"),
            ("image", json!({"platfrom": "${node.meta.platform}"}), "did you mean `platform`"),
            ("image", json!({"platform": "${node.nmae}"}), "unknown variable `node.nmae`"),
            ("image", json!({"platform": "${ node.name }"}), "unknown variable"),
            ("image", json!({"image": "a/${meta.rack}"}), "unknown variable `meta.rack`"),
            ("image", json!({"image": "a/${Node.Name}"}), "unknown variable"),
            ("image", json!({"image": "a/${node.name"}), "unknown variable"),
            ("proxy", json!({"admin_bind": "${node.meta.ip}", "servcies": []}), "did you mean `services`"),
            (
                "proxy",
                json!({"admin_bind": "${node.meta.ip}:1", "services": [{"name": "a", "token": "x"}]}),
                "must not cross",
            ),
            ("node", json!({}), "a kind that goes on a node"),
            ("rollout", json!({}), "a kind that goes on a node"),
        ] {
            assert!(problem(kind, spec.clone()).is_some_and(|problem| problem.contains(words)), "{spec}");
        }
    }

    #[test]
    fn only_so_much_can_be_left_to_the_nodes() {
        let check = |kind, spec| template(kind, spec).check(&BTreeMap::new()).map_err(|e| e.to_string());
        let keys = |count| {
            let tags = Value::from_iter((0..count).map(|key| format!("${{node.meta.k{key}}}")));
            check("proxy", json!({"services": [{"name": "a", "tags": tags}]}))
        };
        assert_eq!(keys(64), Ok(()));
        assert_eq!(keys(65).unwrap_err(), "spec: it uses 65 keys of a node's meta, over the limit of 64");
        let fields = |count| {
            let service = |at| json!({"name": format!("s{at}"), "port": "${node.meta.prefix}80"});
            check("proxy", json!({"services": Value::from_iter((0..count).map(service))}))
        };
        assert_eq!(fields(64), Ok(()));
        assert!(fields(65).unwrap_err().starts_with("spec: over 64 fields"));
    }
}
