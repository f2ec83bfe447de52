//! `--metrics`: the HTTP endpoint for Prometheus and for health checks.

mod endpoint;
mod http;

pub use endpoint::{Ports, start};
