//! A connection between two shards.

use super::connection::Connection;
use crate::base::operation::Now;
use crate::observe::peer::Peer;

pub struct Migrant {
    pub(super) connection: Connection,
    pub(super) peer: Peer,
    /// Time must not go back for it.
    pub(super) now: Now,
}
