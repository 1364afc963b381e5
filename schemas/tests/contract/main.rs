//! The wire contract: what decodes, what is refused and in which words, and the generated files.

mod generated;
mod messages;
mod properties;
