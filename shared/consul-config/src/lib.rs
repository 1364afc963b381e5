//! What pillion knows about Consul's config entries, whatever their kind.
//!
//! Consul takes one entry in many spellings, and gives it back with more fields than it was sent. Start with
//! [`differences`], which sees through that. [`marks`] says whose an entry is, [`Address`] says where it is, and
//! [`Cache`], the only part that does I/O, keeps a current copy. The few rules that are needed to parse a spec, such as
//! `fold_key`, are in `pillion_schemas::kinds`.
#![doc(hidden)]

mod address;
mod cache;
mod compare;
pub mod defaults;
pub mod fields;
pub mod marks;

pub use address::{Address, DEFAULT_TENANCY, ImpliedTenancy, entry_id, list_scope, qualified, service_id};
pub use cache::{Cache, CacheEvent};
pub use compare::{Difference, differences, is_same};
