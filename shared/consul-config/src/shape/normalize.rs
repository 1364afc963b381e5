//! The one form that all entries with the same meaning share: no zeros, nothing that Consul fills in, and each value
//! as Consul stores it.

use pillion_schemas::kinds::{Tenancy, is_zero};
use pillion_schemas::text::duration;
use serde_json::Value;

use super::{Members, Shape, respell};
use crate::fields::Fields;

/// Whether a zero matters in a field that has no shape here cannot be known, so there is a form with such zeros.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// Lists keep their order.
    Readable,
    /// Lists whose order means nothing are sorted.
    Sorted,
    SortedWithUnknownZeros,
}

/// Leaves out the entry's namespace and partition where they are `implied`, and any other's where they are the entry's.
pub(crate) fn normalize(kind: &str, fields: &Fields, implied: &Tenancy, form: Form) -> Fields {
    let own = Tenancy::of(fields).or(implied);
    Normalizer { own: &own, form }.block(Members::of_entry(kind), respell(kind, fields.clone()), implied)
}

struct Normalizer<'a> {
    own: &'a Tenancy,
    form: Form,
}

impl Normalizer<'_> {
    fn block(&self, members: Members, fields: Fields, implied: &Tenancy) -> Fields {
        let place = |name: Value, implied: &Option<String>| {
            let name = name.as_str()?.to_lowercase();
            implied.as_ref().is_none_or(|implied| !implied.eq_ignore_ascii_case(&name)).then(|| name.into())
        };
        let field = |(key, given): (String, Value)| {
            let normal = match members.find(&key) {
                Some(("Namespace", _)) => place(given, &implied.namespace),
                Some(("Partition", _)) => place(given, &implied.partition),
                Some((_, shape)) => self.value(shape, given),
                None => self.unknown(given),
            };
            Some((key, normal?))
        };
        fields.into_iter().filter_map(field).collect()
    }

    /// Returns `None` for what means the same as no value.
    fn value(&self, shape: &'static Shape, given: Value) -> Option<Value> {
        if given.is_null() {
            return None;
        }
        let normal = self.stored(shape, given);
        let is_nothing = match (shape, &normal) {
            (Shape::Optional(_), _) => false,
            (Shape::Filled(_, filled), Value::String(text)) if text == filled => true,
            (Shape::Filled(_, filled), Value::Number(number)) if number.to_string() == *filled => true,
            (Shape::Duration, text) if text == "0s" => true,
            (_, Value::Object(fields)) => fields.is_empty(),
            _ => is_zero(&normal),
        };
        (!is_nothing).then_some(normal)
    }

    fn stored(&self, shape: &'static Shape, given: Value) -> Value {
        use Shape::*;
        match (shape.bare(), given) {
            (own @ Block(_), Value::Object(fields)) => self.block(Members::of_block(own), fields, self.own).into(),
            (List(item), Value::Array(items)) => items.into_iter().map(|one| self.stored(item, one)).collect(),
            (Unordered(item), Value::Array(items)) => {
                let mut items = Vec::from_iter(items.into_iter().map(|one| self.stored(item, one)));
                if self.form != Form::Readable {
                    items.sort_by_cached_key(|one| (one["Name"].to_string(), one.to_string()));
                }
                items.into()
            }
            (Map(item), Value::Object(pairs)) => {
                pairs.into_iter().map(|(key, one)| (key, self.stored(item, one))).collect()
            }
            (Lower, Value::String(text)) => text.to_lowercase().into(),
            (Upper, Value::String(text)) => text.to_uppercase().into(),
            (Percentage, Value::Number(number)) => {
                // Consul does this in single precision.
                let hundredths = (number.as_f64().unwrap_or_default() as f32 * 100.0).round();
                whole_if_possible((f64::from(hundredths) / 100.0).into())
            }
            (Duration, given) => nanoseconds(&given).map_or(given, |time| in_largest_unit(time).into()),
            (_, other) => whole_if_possible(other),
        }
    }

    fn unknown(&self, given: Value) -> Option<Value> {
        match given {
            Value::Null => None,
            Value::Array(items) if items.is_empty() => None,
            Value::Array(items) => Some(items.into_iter().map(|one| self.unknown(one).unwrap_or_default()).collect()),
            Value::Object(pairs) => {
                let kept =
                    Fields::from_iter(pairs.into_iter().filter_map(|(key, one)| Some((key, self.unknown(one)?))));
                (!kept.is_empty()).then(|| kept.into())
            }
            scalar => {
                (self.form == Form::SortedWithUnknownZeros || !is_zero(&scalar)).then(|| whole_if_possible(scalar))
            }
        }
    }
}

/// Go prints `1.0` as `1`.
fn whole_if_possible(given: Value) -> Value {
    match given {
        Value::Number(number) => match number.as_f64().filter(|_| number.is_f64()) {
            Some(float) if float.fract() == 0.0 && float.abs() < 1e15 => (float as i64).into(),
            _ => number.into(),
        },
        Value::Array(items) => items.into_iter().map(whole_if_possible).collect(),
        Value::Object(pairs) => pairs.into_iter().map(|(key, one)| (key, whole_if_possible(one))).collect(),
        other => other,
    }
}

fn nanoseconds(given: &Value) -> Option<u128> {
    given.as_u64().map(u128::from).or_else(|| Some(duration(given.as_str()?)?.as_nanos()))
}

fn in_largest_unit(nanoseconds: u128) -> String {
    let units = [(1_000_000_000, "s"), (1_000_000, "ms"), (1_000, "us")];
    let (size, unit) = units.into_iter().find(|(size, _)| nanoseconds.is_multiple_of(*size)).unwrap_or((1, "ns"));
    format!("{}{unit}", nanoseconds / size)
}
