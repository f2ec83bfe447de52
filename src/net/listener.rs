//! A socket that the server listens on.

use socket2::Socket;

use crate::config::{Protocol, Security};

pub struct Listener {
    /// Listening and non-blocking. Accepted TCP sockets inherit NODELAY and KEEPALIVE from it.
    pub socket: Socket,
    /// As `stats conns` shows it: `tcp:127.0.0.1:11211`, `tcp6:[::1]:11211` or `unix:/path`.
    pub name: String,
    pub protocol: Protocol,
    pub security: Security,
    pub unix_identity: Option<String>,
}

impl Listener {
    /// Its name in a handover, which does not depend on how a path is spelt.
    pub fn identity(&self) -> &str {
        self.unix_identity.as_ref().unwrap_or(&self.name)
    }
}
