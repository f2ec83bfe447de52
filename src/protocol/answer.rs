//! Replies that need no item.

use super::dialect::Dialect;
use super::packet::Status;

/// The protocol level. Clients parse it, so it is memcached's and has no suffix.
pub const VERSION: &str = "1.6.45";

/// A line for the text protocols, a status and a body for binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    pub(super) line: &'static str,
    pub(super) status: Status,
    pub(super) body: &'static str,
}

impl Answer {
    pub const OK: Self = Self::line("OK");
    pub const VERSION: Self = Self::line("VERSION 1.6.45").with_body(VERSION);
    pub const READ_ONLY: Self = Self::denial(
        "CLIENT_ERROR permission denied: this user is read-only",
        "Permission denied: read-only user",
    );
    pub const ADMINS_ONLY: Self =
        Self::denial("CLIENT_ERROR permission denied: only for admins", "Permission denied: only for admins");

    const fn denial(line: &'static str, body: &'static str) -> Self {
        Self { line, status: Status::AuthFailure, body }
    }

    pub const fn line(line: &'static str) -> Self {
        Self { line, status: Status::Success, body: "" }
    }

    pub const fn status(status: Status) -> Self {
        Self::line("ERROR").with_status(status)
    }

    pub const fn with_status(self, status: Status) -> Self {
        Self { status, body: status.message(), ..self }
    }

    pub const fn with_body(self, body: &'static str) -> Self {
        Self { body, ..self }
    }

    /// For a value that is not followed by its terminator, and the dialect to say it in.
    pub fn bad_terminator(dialect: Dialect) -> (Self, Dialect) {
        let dialect = if matches!(dialect, Dialect::Meta(_)) { Dialect::TEXT } else { dialect };
        (Self::line("CLIENT_ERROR bad data chunk"), dialect)
    }
}
