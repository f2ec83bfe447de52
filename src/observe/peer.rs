//! Who is at the other end of a connection.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::net::SocketAddr;
use std::sync::Arc;

use super::escape::escape;
use crate::access::Role;
use crate::base::tenant::Tenant;

/// It displays as the log names it.
#[derive(Clone, Default)]
pub struct Peer {
    pub descriptor: i32,
    /// `None` for a datagram.
    pub listener: Option<usize>,
    /// `None` on a Unix socket.
    pub address: Option<SocketAddr>,
    pub tenant: Tenant,
    pub role: Role,
    /// Whether `user` is an account, rather than a name in its certificate.
    has_logged_in: bool,
    user: Option<Arc<str>>,
    #[allow(clippy::rc_buffer, reason = "a thin pointer keeps a peer small")]
    certified_names: Option<Arc<Vec<String>>>,
}

impl Peer {
    pub fn new(descriptor: i32, listener: Option<usize>, address: Option<SocketAddr>) -> Self {
        Self { descriptor, listener, address, role: Role::Admin, ..Self::default() }
    }

    pub fn log_in(&mut self, user: &[u8]) {
        self.stay_logged_in(&escape(user).to_string());
    }

    pub fn certify(&mut self, names: Vec<String>) {
        self.certified_names = (!names.is_empty()).then(|| Arc::new(names));
    }

    pub fn certified_names(&self) -> &[String] {
        self.certified_names.as_ref().map_or(&[], |names| names)
    }

    /// Shows it by one of those names until it logs in.
    pub fn go_by(&mut self, name: &str) {
        self.user = Some(escape(name.as_bytes()).to_string().into());
    }

    /// `user` is what [`Peer::user`] gave in another process.
    pub fn stay_logged_in(&mut self, user: &str) {
        (self.user, self.has_logged_in) = (Some(user.into()), true);
    }

    /// Escaped.
    pub fn user(&self) -> Option<&str> {
        self.user.as_deref()
    }

    pub fn shared_user(&self) -> Option<Arc<str>> {
        self.user.clone()
    }

    pub fn known_tenant(&self) -> Option<Tenant> {
        (self.role != Role::Stranger).then_some(self.tenant)
    }

    pub fn viewer(&self) -> Viewer {
        Viewer { tenant: self.tenant, sees_all: self.role == Role::Admin }
    }

    /// Its account, as the accounts spell it.
    pub fn login(&self) -> Option<Cow<'_, [u8]>> {
        self.user()
            .filter(|_| self.has_logged_in)
            .map(|user| percent_encoding::percent_decode_str(user).into())
    }

    /// The address as one word.
    pub fn origin(&self) -> impl Display {
        fmt::from_fn(|out| match self.address {
            Some(address) => address.fmt(out),
            None => out.write_str("unix"),
        })
    }
}

impl Display for Peer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.listener {
            Some(_) => write!(out, "connection {} from {}", self.descriptor, self.origin())?,
            None => write!(out, "a datagram from {}", self.origin())?,
        }
        self.user().map_or(Ok(()), |user| write!(out, " (user {user})"))
    }
}

/// Who asks about the server. Keys are only ever those of its own tenant.
#[derive(Clone, Copy)]
pub struct Viewer {
    pub tenant: Tenant,
    /// Whether figures and connections are those of the whole server.
    pub sees_all: bool,
}

impl Viewer {
    pub const OPERATOR: Self = Self { tenant: Tenant::DEFAULT, sees_all: true };

    /// A tenant's users neither see nor close the connections of admins.
    pub fn sees(self, peer: &Peer) -> bool {
        self.sees_all || peer.tenant == self.tenant && matches!(peer.role, Role::Reader | Role::Member)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseReason {
    Normal,
    /// Input that made no sense, or a send that failed.
    Error,
    IdleTimeout,
    /// It was too slow, and held memory that others needed.
    Stalled,
    /// By `close_client`.
    Closed,
    /// Its account, its place in a tenant, or the authority of its certificate has been removed.
    Revoked,
}

impl CloseReason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Normal => "normal",
            Self::Error => "error",
            Self::IdleTimeout => "idle_timeout",
            Self::Stalled => "stalled",
            Self::Closed => "close_client",
            Self::Revoked => "revoked",
        }
    }
}
