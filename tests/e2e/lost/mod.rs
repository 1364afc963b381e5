//! Nothing is lost, and nothing false is reported, under default settings.

mod bus;
mod commands;
mod entries;
mod nodes;
mod rewinds;
mod storage;
mod volumes;
mod workloads;
