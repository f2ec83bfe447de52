//! What a client may do.

/// Each may do all that those before it may.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    /// It is in no tenant yet: it has to log in, or to finish its handshake.
    #[default]
    Stranger,
    /// It changes nothing.
    Reader,
    /// It changes what is its tenant's.
    Member,
    /// It changes and sees the whole server. Without tenants every client is one.
    Admin,
}
