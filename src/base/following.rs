//! What a follower and its source have in common.

/// The key that a source gets once clients have left it for its follower. It is no client's write.
pub const MARK: &str = "shardcached:superseded";

/// How a follower opens its feed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opening {
    /// The follower's id, or zero in version 1.
    pub server: u64,
    pub from: Start,
}

/// Which changes it wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// Those from now on, and a copy.
    Now,
    /// Those since the source was started, and a copy.
    Launch,
    /// What comes after the replies that it has stored.
    Place { ticket: u64, replies: u64 },
}
