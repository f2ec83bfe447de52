//! What a transport keeps for each of its connections.

use crate::shard::ConnectionId;

/// Indexed by the shard's ids, which are small and used again.
pub struct ByConnection<T> {
    slots: Vec<Option<T>>,
    len: usize,
}

impl<T> Default for ByConnection<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), len: 0 }
    }
}

impl<T> ByConnection<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn get(&self, id: ConnectionId) -> Option<&T> {
        self.slots.get(id)?.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, id: ConnectionId) -> Option<&mut T> {
        self.slots.get_mut(id)?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten()
    }

    pub fn insert(&mut self, id: ConnectionId, value: T) {
        if self.slots.len() <= id {
            self.slots.resize_with(id + 1, || None);
        }
        assert!(self.slots[id].replace(value).is_none(), "an id is used again only after its close");
        self.len += 1;
    }

    pub fn remove(&mut self, id: ConnectionId) -> Option<T> {
        self.slots.get_mut(id)?.take().inspect(|_| self.len -= 1)
    }
}
