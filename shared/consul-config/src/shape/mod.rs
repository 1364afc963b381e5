//! The shapes of entries' fields, and the two things that they are used for.
//!
//! [`respell`] gives an entry Consul's own spelling, in which it is sent. [`normalize`] goes on to the one form that all
//! entries with one meaning share, in which it is compared.

mod kinds;
mod normalize;
mod respell;

use pillion_schemas::kinds::entry::EntryKind;

pub(crate) use normalize::{Form, normalize};
pub use respell::respell;
pub(crate) use respell::respell_path;

enum Shape {
    Text,
    /// Consul stores this text in lower case.
    Lower,
    /// Consul stores this text in upper case.
    Upper,
    Flag,
    Number,
    /// Consul rounds this number to hundredths.
    Percentage,
    /// This is a text such as `90s`, or nanoseconds.
    Duration,
    /// Consul works this out by itself.
    Computed,
    /// The user's own keys, each with a text.
    Words,
    /// The user's own keys, with values that Consul keeps as they are.
    Opaque,
    /// The user's own keys, each with a block.
    Map(&'static Shape),
    List(&'static Shape),
    /// Consul sorts this list.
    Unordered(&'static Shape),
    Block(&'static [(&'static str, Shape)]),
    /// A zero here means something else than leaving the field out does.
    Optional(&'static Shape),
    /// Consul puts this value in if the field is left out.
    Filled(&'static Shape, &'static str),
}

/// A block's fields, together with those that it has because of where it is.
#[derive(Clone, Copy)]
struct Members {
    own: &'static Shape,
    is_top: bool,
}

impl Members {
    fn of_entry(kind: &str) -> Self {
        Self { own: kinds::of(EntryKind::of(kind)), is_top: true }
    }

    fn of_block(own: &'static Shape) -> Self {
        Self { own, is_top: false }
    }

    /// Finds the field that `key` is some spelling of, and gives Consul's.
    fn find(self, key: &str) -> Option<(&'static str, &'static Shape)> {
        // This is the one alias that is more than a spelling.
        let key = if is_spelling_of(key, "PeerName") { "Peer" } else { key };
        let blocks = [Some(self.own), Some(&kinds::TENANCY), self.is_top.then_some(&kinds::COMMON)];
        let groups = blocks.into_iter().flatten().flat_map(|block| match block {
            Shape::Block(groups) => *groups,
            _ => &[],
        });
        let mut fields = groups.flat_map(|(names, shape)| names.split(' ').map(move |name| (name, shape)));
        fields.find(|(name, _)| is_spelling_of(key, name))
    }
}

fn is_spelling_of(key: &str, name: &str) -> bool {
    let letters = key.bytes().filter(|b| *b != b'_');
    letters.map(|b| b.to_ascii_lowercase()).eq(name.bytes().map(|b| b.to_ascii_lowercase()))
}

impl Shape {
    fn bare(&'static self) -> &'static Self {
        match self {
            Self::Optional(inner) | Self::Filled(inner, _) => inner,
            bare => bare,
        }
    }
}
