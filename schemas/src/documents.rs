//! The documents that are generated from the types: JSON Schemas, AsyncAPI, and manual pages.

use std::fmt::Write;

use schemars::Schema;
use schemars::generate::{SchemaGenerator, SchemaSettings};
use serde_json::{Map, Value, json};

use crate::kinds::{self, AnyKind};
use crate::{Reason, Status};

/// Gives each generated file's path in the repository, and its text.
pub fn all() -> Vec<(String, String)> {
    let pretty = |value: Value| format!("{value:#}\n");
    let mut files = vec![
        ("schemas/asyncapi.json".into(), pretty(async_api())),
        ("docs/troubleshooting.md".into(), troubleshooting()),
        ("docs/kinds.md".into(), kinds_page()),
    ];
    for kind in kinds::ALL {
        files.push((format!("schemas/json/{}.desired.json", kind.name), pretty(desired(kind))));
        files.push((format!("schemas/json/{}.status.json", kind.name), pretty(status(kind))));
    }
    files
}

/// Draft 7 with nothing shared, so that each file stands alone, as AsyncAPI and editors want.
fn generator() -> SchemaGenerator {
    SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true).into_generator()
}

fn desired(kind: &AnyKind) -> Value {
    let mut schema = (kind.desired_schema)(generator()).to_value();
    schema["title"] = format!("Desired state of one {}", kind.name).into();
    schema["properties"]["kind"]["enum"] = json!([kind.name, null]);
    schema["oneOf"] = json!([
        {"required": ["spec"], "properties": {"spec": {"type": "object"}}},
        {"required": ["deleted"], "properties": {"deleted": {"const": true}}},
    ]);
    schema
}

fn status(kind: &AnyKind) -> Value {
    let mut schema = generator().into_root_schema_for::<Status>().to_value();
    let result = (kind.result_schema)(generator());
    schema["title"] = format!("Status of one {}", kind.name).into();
    schema["properties"]["kind"]["const"] = kind.name.into();
    // None of its fields is required: `result` is empty until the resource has been ready.
    schema["properties"]["result"]["properties"] = result.get("properties").cloned().unwrap_or_default();
    schema
}

fn async_api() -> Value {
    let (mut channels, mut operations) = (Map::new(), Map::new());
    for kind in kinds::ALL {
        let parameters = json!({
            "scope": {"description": format!("The {}: 1 to 63 of a-z, 0-9, _ and -.", kind.scope)},
            "name": {"description": "Such tokens, upper case too, joined by dots; 128 bytes at most."},
        });
        let sides = [
            (
                "desired",
                "receive",
                desired(kind),
                "JSON or MessagePack. Send it as a request: the reply's seq is the generation.",
            ),
            (
                "status",
                "send",
                status(kind),
                "Published when it changes. The latest is in the KV bucket pillion_status.",
            ),
        ];
        for (side, action, payload, description) in sides {
            let id = format!("{}_{side}", kind.name);
            let channel = json!({
                "address": format!("pillion.{side}.{}.{{scope}}.{{name}}", kind.name),
                "description": description,
                "parameters": parameters,
                "messages": {side: {"payload": payload}},
            });
            let operation =
                json!({"action": action, "summary": kind.summary, "channel": {"$ref": format!("#/channels/{id}")}});
            channels.insert(id.clone(), channel);
            operations.insert(format!("{action}_{id}"), operation);
        }
    }
    json!({
        "asyncapi": "3.0.0",
        "info": {
            "title": "pillion",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "pillion's services receive desired state and send statuses.",
            "license": {"name": "Apache-2.0"},
        },
        "defaultContentType": "application/json",
        "servers": {"local": {"host": "127.0.0.1:4222", "protocol": "nats"}},
        "channels": channels,
        "operations": operations,
    })
}

/// One field of a spec or a result.
pub struct Field {
    pub name: String,
    pub required: bool,
    /// Its description, and its choices if it has any.
    pub meaning: String,
}

impl AnyKind {
    pub fn spec_fields(&self) -> Vec<Field> {
        fields(&(self.spec_schema)(generator()))
    }

    pub fn result_fields(&self) -> Vec<Field> {
        fields(&(self.result_schema)(generator()))
    }
}

fn fields(schema: &Schema) -> Vec<Field> {
    let required =
        |name: &str| schema.get("required").and_then(Value::as_array).is_some_and(|all| all.contains(&name.into()));
    let properties = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
    let field = |(name, property): (&String, &Value)| {
        let mut meaning = property["description"].as_str().unwrap_or_default().replace('\n', " ");
        let choices = property["enum"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let choices: Vec<_> = choices.map(|choice| format!("`{choice}`")).collect();
        if !choices.is_empty() {
            let _ = write!(meaning, " One of {}.", choices.join(", "));
        }
        Field { name: name.clone(), required: required(name), meaning }
    };
    properties.map(field).collect()
}

const GENERATED: &str = "<!-- Generated from the types in schemas/src by `just generate`. -->";

fn kinds_page() -> String {
    let mut page = format!(
        "{GENERATED}\n# Kinds\n\n`pillion explain KIND` prints the same. `?` marks an optional field. \
         Where an optional field lists choices and names no default, the first is the default.\n"
    );
    for kind in kinds::ALL {
        let _ = write!(page, "\n## `{}`\n\n{} Its scope is the {}.\n", kind.name, kind.summary, kind.scope);
        for (part, fields) in [("spec", kind.spec_fields()), ("result", kind.result_fields())] {
            let _ = write!(page, "\n| `{part}` | Meaning |\n|---|---|\n");
            for Field { name, required, meaning } in fields {
                let _ = writeln!(page, "| `{name}{}` | {meaning} |", if required { "" } else { "?" });
            }
        }
    }
    page
}

fn troubleshooting() -> String {
    let mut page = format!(
        "{GENERATED}\n# Troubleshooting\n\nA status that is not `ready` carries one of these reasons. Read its `message` \
         and `hint` first: they name the very file, permission or service. `pillion explain REASON` prints a row.\n"
    );
    for reasons in Reason::ALL.chunk_by(|a, b| a.area() == b.area()) {
        let _ = write!(page, "\n## {:?}\n\n| Reason | Cause | Fix |\n|---|---|---|\n", reasons[0].area());
        for reason in reasons {
            let _ = writeln!(page, "| `{reason}` | {}. | {}. |", reason.cause(), reason.fix());
        }
    }
    page
}
