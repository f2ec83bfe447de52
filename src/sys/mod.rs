//! Safe wrappers over the kernel and over atomics, with nearly all of the crate's `unsafe`.
//!
//! They import no other module.

pub mod descriptors;
pub mod file_reads;
pub mod heap;
pub mod inbox;
pub mod latch;
pub mod mapping;
pub mod preemption;
pub mod program;
mod receive_buffers;
pub mod region;
pub mod ring;
pub mod slot;
pub mod socket;
pub mod test_clock;
mod wide_buffer;
pub mod zstd;
