//! What `watch` asks for.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    Fetchers,
    Mutations,
    Evictions,
    Expirations,
    Deletions,
    Connections,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Topics(u8);

impl Topics {
    pub fn with(self, topic: Topic) -> Self {
        Self(self.0 | 1 << topic as u8)
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn has(self, topic: Topic) -> bool {
        self.with(topic) == self
    }

    pub fn show_keys(self) -> bool {
        self.0 & !Self::default().with(Topic::Connections).0 != 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watch<'a> {
    pub topics: Topics,
    /// Escaped as in a URI, or not at all.
    pub prefix: &'a [u8],
    /// One line in this many is wanted.
    pub sample: u32,
}
