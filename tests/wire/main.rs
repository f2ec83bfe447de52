//! Black-box tests: the real binary, driven over its sockets as clients and operators drive it.

#[path = "../support/mod.rs"]
mod support;
