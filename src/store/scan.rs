//! Visiting every item, in slices, while serving.

use super::index::position;
use super::items::{Found, Items};
use crate::base::operation::Now;

pub enum Verdict {
    Keep,
    Remove,
    /// Keep it, and end the slice.
    Enough,
}

pub fn walk(
    items: &mut Items,
    now: Now,
    cursor: u64,
    mut visit: impl FnMut(&Items, &Found) -> Verdict,
    mut on_removal: impl FnMut(u64),
) -> Option<u64> {
    let mut listed = Vec::new();
    let next_table = items.index().list_at(cursor, items.log(), &mut listed);
    listed.retain(|&(hash, _)| position(hash) >= cursor);
    listed.sort_unstable_by_key(|&(hash, _)| position(hash));
    let mut last = None;
    for (hash, address) in listed {
        if last.is_some_and(|last| position(hash) > last) {
            return Some(position(hash));
        }
        let found = items.at(hash, address);
        if found.header.expiry > now.seconds {
            match visit(items, &found) {
                Verdict::Keep => {}
                Verdict::Remove => {
                    on_removal(hash);
                    items.remove(&found);
                }
                Verdict::Enough => last = Some(position(hash)),
            }
        }
    }
    next_table
}
