//! Hit ratios of the real stores, without sockets or a real clock. See `docs/memory.md`.

mod cache;
mod curve;
mod floods;
mod lru;
mod retention;
mod search;
mod tenants;
mod workload;
