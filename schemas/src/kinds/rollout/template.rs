//! The resource that a rollout keeps on each node, and the variables in it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::kinds::node::Node;
use crate::kinds::{self, fold_key};
use crate::text::{fill_in, quote};
use crate::{Invalid, Key, Kind, Name, Segment, decode};

const NAME: &str = "node.name";
const META: &str = "node.meta.";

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
    variables: Vec<String>,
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
            let quoted = json!(value).to_string();
            values.insert(variable.as_str(), quoted[1..quoted.len() - 1].to_owned());
        }
        Ok(fill_in(&self.json, |variable| values.get(variable).map(String::as_str)))
    }
}

impl Template {
    pub fn renderer(&self) -> Renderer {
        let json = json!(self.spec).to_string();
        // A variable ends within its string. Any `}` beyond that is the JSON's own.
        let names = json.split("${").skip(1).filter_map(|rest| rest.split('"').next()?.split_once('}'));
        let variables = names.map(|(name, _)| name).filter(|name| name.trim().starts_with("node.")).map(Into::into);
        Renderer { variables: variables.collect(), json }
    }

    pub fn key_on(&self, node: &Segment) -> Key {
        Key { kind: self.kind.clone(), scope: node.clone(), name: self.name.clone() }
    }

    /// Checks the spec as far as that can be done for a node of which only `selected` is known.
    pub(super) fn check(&self, selected: &BTreeMap<String, String>) -> Result<(), Invalid> {
        let kind = kinds::find(self.kind.as_str()).map_err(|e| e.within("kind"))?;
        Invalid::unless(kind.scope == Node::SCOPE && kind.name != Node::NAME, || {
            "it must be a kind that goes on a node: proxy, workload, image or claim".into()
        })
        .map_err(|e| e.within("kind"))?;

        let (renderer, mut meta) = (self.renderer(), selected.clone());
        let mut unknown = Vec::new();
        for variable in renderer.variables.iter().filter(|variable| *variable != NAME) {
            let key = variable.strip_prefix(META).filter(|key| !key.is_empty()).ok_or_else(|| {
                let problem = format!("unknown variable {}; use `${{{NAME}}}` or `${{{META}KEY}}`", quote(variable));
                Invalid::new(problem).within("spec")
            })?;
            if !selected.contains_key(key) {
                // A number will do for most fields. Each is another, since two ports must differ.
                meta.insert(key.into(), (64_000 + unknown.len()).to_string());
                unknown.push(format!("${{{variable}}}"));
            }
        }
        let key = self.key_on(&"node".parse()?);
        let spec = renderer.render(key.scope.as_str(), &meta).map_err(Invalid::new)?;
        let message = decode::tree(format!(r#"{{"spec":{spec}}}"#).as_bytes())?;
        let Err(invalid) = (kind.validate)(&key, &message) else { return Ok(()) };
        // The stand-in for a node's own value may be all that is wrong. Each node's service judges the real one.
        let mut paths = Vec::new();
        paths_with(&unknown, &json!(self.spec), "spec".into(), &mut paths);
        let at_fault = fold_key(invalid.path());
        let is_at_fault = |path: &String| {
            fold_key(path).strip_prefix(&at_fault).is_some_and(|rest| rest.is_empty() || rest.starts_with('['))
        };
        let is_unknown_field = invalid.to_string().contains("unknown field");
        if !is_unknown_field && paths.iter().any(is_at_fault) { Ok(()) } else { Err(invalid) }
    }
}

/// Finds the texts that hold any of `variables`.
fn paths_with(variables: &[String], value: &Value, path: String, found: &mut Vec<String>) {
    match value {
        Value::String(text) if variables.iter().any(|variable| text.contains(variable)) => found.push(path),
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(at, item)| paths_with(variables, item, format!("{path}[{at}]"), found))
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(name, field)| paths_with(variables, field, format!("{path}.{name}"), found))
        }
        _ => {}
    }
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
            ("node", json!({}), "a kind that goes on a node"),
            ("rollout", json!({}), "a kind that goes on a node"),
        ] {
            assert!(problem(kind, spec.clone()).is_some_and(|problem| problem.contains(words)), "{spec}");
        }
    }
}
