//! Reads a tree as a type. serde_json can too, but its errors repeat the offending value, which
//! may be a secret, and bury the known field names in text.

use std::fmt::Display;

use serde::de::value::{MapDeserializer, SeqDeserializer, StrDeserializer};
use serde::de::{DeserializeOwned, Deserializer, Error, Expected, IntoDeserializer, Unexpected, Visitor};
use serde_json::Value;

use super::Invalid;
use crate::text::unknown;

pub fn typed<T: DeserializeOwned>(value: &Value) -> Result<T, Invalid> {
    serde_path_to_error::deserialize(Node(value)).map_err(|error| {
        let path = error.path().iter().next().map(|_| error.path().to_string());
        let invalid = error.into_inner();
        match path {
            Some(path) => invalid.within(path),
            None => invalid,
        }
    })
}

impl Error for Invalid {
    fn custom<T: Display>(problem: T) -> Self {
        Self::new(problem.to_string())
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Bool(_) => "a boolean",
            Unexpected::Unsigned(_) | Unexpected::Signed(_) => "a number",
            Unexpected::Float(_) => "a fraction",
            Unexpected::Str(_) => "text",
            Unexpected::Seq => "a list",
            Unexpected::Map => "a map",
            _ => "nothing",
        };
        Self::new(format!("expected {}, found {found}", plain_words(expected)))
    }

    fn invalid_value(_: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::new(format!("expected {}", plain_words(expected)))
    }

    fn unknown_variant(given: &str, known: &'static [&'static str]) -> Self {
        Self::new(unknown("value", given, known))
    }

    fn unknown_field(given: &str, known: &'static [&'static str]) -> Self {
        Self::new(unknown("field", given, known))
    }
}

/// Rust's names for types mean nothing to whoever wrote the message.
fn plain_words(expected: &dyn Expected) -> String {
    match expected.to_string().as_str() {
        "u16" => "a whole number from 0 to 65535".into(),
        "u32" | "u64" => "a whole number, not negative".into(),
        "i64" => "a whole number".into(),
        "a string" => "text (put numbers in quotes)".into(),
        "a sequence" => "a list".into(),
        "a boolean" => "true or false".into(),
        name if name.starts_with("struct ") => "a map".into(),
        other => other.into(),
    }
}

#[derive(Clone, Copy)]
struct Node<'a>(&'a Value);

impl<'de> IntoDeserializer<'de, Invalid> for Node<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// Templates put numbers in quotes, and Consul takes them so.
macro_rules! whole_numbers {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Invalid> {
            match self.0.as_str().and_then(|text| text.parse().ok()) {
                Some(number) => visitor.visit_i64(number),
                None => self.deserialize_any(visitor),
            }
        }
    )*};
}

impl<'de> Deserializer<'de> for Node<'de> {
    type Error = Invalid;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Invalid> {
        match self.0 {
            Value::Null => visitor.visit_unit(),
            Value::Bool(value) => visitor.visit_bool(*value),
            Value::Number(number) => match (number.as_u64(), number.as_i64()) {
                (Some(number), _) => visitor.visit_u64(number),
                (_, Some(number)) => visitor.visit_i64(number),
                _ => visitor.visit_f64(number.as_f64().unwrap_or_default()),
            },
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Array(items) => visitor.visit_seq(SeqDeserializer::new(items.iter().map(Node))),
            Value::Object(map) => {
                visitor.visit_map(MapDeserializer::new(map.iter().map(|(k, v)| (k.as_str(), Node(v)))))
            }
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Invalid> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Invalid> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, fields: &[&str], visitor: V) -> Result<V::Value, Invalid> {
        match self.0 {
            // Many encoders write null for a field that is not set.
            Value::Object(map) => {
                let set = map.iter().filter(|(key, value)| !(value.is_null() && fields.contains(&key.as_str())));
                visitor.visit_map(MapDeserializer::new(set.map(|(k, v)| (k.as_str(), Node(v)))))
            }
            // A derived struct would fill its fields from a list, by position.
            Value::Array(_) => Err(Invalid::invalid_type(Unexpected::Seq, &visitor)),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, known: &[&str], visitor: V) -> Result<V::Value, Invalid> {
        let text = self.0.as_str().ok_or_else(|| Invalid::new(format!("expected one of: {}", known.join(", "))))?;
        let variant = known.iter().copied().find(|name| name.eq_ignore_ascii_case(text));
        visitor.visit_enum(StrDeserializer::new(variant.unwrap_or(text)))
    }

    whole_numbers!(deserialize_u16 deserialize_u32 deserialize_u64 deserialize_i64);

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 u8 f32 f64 char str string bytes byte_buf unit unit_struct
        seq tuple tuple_struct map identifier ignored_any
    }
}
