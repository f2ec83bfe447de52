//! The bytes in which a cache leaves its process: for a file, a successor or a peer. It does no I/O.

pub mod feed;
pub mod frame;
pub mod handover;
pub mod item;
pub mod saved;
pub mod tenants;
