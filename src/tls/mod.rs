//! TLS, by rustls.

mod authorities;
mod certificates;
mod client;
mod identity;
mod leaf;
mod names;
mod p521;
mod pem;
mod refusals;
mod session;
mod tickets;

pub use authorities::Authorities;
pub use certificates::{AuthorityRemovals, Certificates};
pub use client::client_config;
pub use session::{End, RECORD_BYTES_MAX, Session};
