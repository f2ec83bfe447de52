//! TLS, by rustls.

mod certificates;
mod session;

pub use certificates::Certificates;
pub use session::Session;
