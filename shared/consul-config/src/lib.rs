//! What pillion knows about Consul's config entries, whatever their kind.
//!
//! Consul takes one entry in many spellings, and gives it back with more fields than it was sent. Start with
//! [`differences`], which sees through that with the help of `shape`. [`marks`] says whose an entry is, [`Address`] says
//! where it is, and [`Cache`], the only part that does I/O, keeps a current copy. The few rules that are needed to parse
//! a spec, such as `fold_key`, are in `pillion_schemas::kinds`.
#![doc(hidden)]

mod address;
mod cache;
mod compare;
pub mod defaults;
pub mod fields;
pub mod marks;
pub mod secrets;
mod shape;

pub use address::{Address, DEFAULT_TENANCY, EntryId, ImpliedTenancy, list_scope, qualified, without_default};
pub use cache::{Cache, CacheEvent, Coverage, Freshness};
pub use compare::{Difference, differences, essentials, fingerprint, is_same};
pub use shape::respell;
