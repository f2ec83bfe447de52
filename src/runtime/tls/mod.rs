//! TLS, by rustls.

mod certificates;
mod client;
mod identity;
mod p521_key;
mod refusals;
mod session;

pub use certificates::Certificates;
pub use client::client_config;
pub use session::{End, RECORD_BYTES_MAX, Session};
