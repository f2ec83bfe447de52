//! Prefixes of keys, with a quick test of whether a key has any.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

/// None starts with another.
#[derive(Default)]
pub struct PrefixSet(BTreeSet<Arc<[u8]>>);

impl PrefixSet {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn add(&mut self, prefix: Arc<[u8]>) {
        if !self.covers(&prefix) {
            let from_prefix = (Bound::Included(&*prefix), Bound::Unbounded);
            while let Some(longer) =
                self.0.range::<[u8], _>(from_prefix).next().filter(|it| it.starts_with(&prefix))
            {
                self.0.remove(&Arc::clone(longer));
            }
            self.0.insert(prefix);
        }
    }

    #[inline]
    pub fn covers(&self, key: &[u8]) -> bool {
        let up_to_key = (Bound::Unbounded, Bound::Included(key));
        !self.0.is_empty()
            && self.0.range::<[u8], _>(up_to_key).next_back().is_some_and(|prefix| key.starts_with(prefix))
    }
}

impl FromIterator<Arc<[u8]>> for PrefixSet {
    fn from_iter<I: IntoIterator<Item = Arc<[u8]>>>(prefixes: I) -> Self {
        let mut set = Self::default();
        prefixes.into_iter().for_each(|prefix| set.add(prefix));
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_prefix_is_not_hidden_by_a_longer_one() {
        let mut set = PrefixSet::default();
        ["user:1", "user:", "user:2", "x"].into_iter().for_each(|prefix| set.add(prefix.as_bytes().into()));
        let covered = ["user:3", "user:1a", "user", "v", "xy"].map(|key| set.covers(key.as_bytes()));
        assert_eq!(covered, [true, true, false, false, true]);
    }
}
