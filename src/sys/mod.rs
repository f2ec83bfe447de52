//! Safe wrappers over the kernel and over atomics, with nearly all of the crate's `unsafe`.
//!
//! They import no other module.

pub mod heap;
pub mod inbox;
pub mod mapping;
mod receive_buffers;
pub mod region;
pub mod ring;
