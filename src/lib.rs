//! A memcached replacement for Linux hosts with many cores.

#[doc(hidden)]
pub mod config;
