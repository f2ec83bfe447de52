//! The memory that `-m` pays for, and the little else that all partitions share.

pub mod arena;
pub mod backlog;
pub mod body;
mod body_heap;
pub mod budget;
pub mod flushed;
pub mod flushes;
pub mod hasher;
mod idle;
mod page;
pub mod page_cache;
mod pages;
pub mod pool;
pub mod tenants;
pub mod transit;
