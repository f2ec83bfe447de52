//! The dictionaries that a partition's compressed values refer to, and how such a value lies in its record.
//!
//! ```text
//! pages:   | the block's whole pages, if it has any |
//! inline:  | slot of the dictionary 1 | plain length - 1, 2 | the rest of the block |
//! ```

use std::sync::Arc;

use slab::Slab;

use super::codec::{CompressedValue, Dictionary, DictionaryHandle, VALUE_BYTES_MAX};
use crate::store::memory::body::Body;

pub const PREFIX_BYTES: usize = 3;
const _: () = assert!(VALUE_BYTES_MAX <= 1 << 16);

#[inline]
pub fn plain_len(inline: &[u8]) -> u32 {
    u32::from(u16::from_le_bytes([inline[1], inline[2]])) + 1
}

/// Each with the number of values that refer to it. It leaves with the last of them.
#[derive(Default)]
pub struct DictionaryTable(Slab<(Arc<DictionaryHandle>, usize)>);

impl DictionaryTable {
    /// What a value's inline bytes start with. That value must then be stored. `None` if no slot is free.
    pub fn prefix(&mut self, dictionary: &Arc<Dictionary>, plain_len: usize) -> Option<[u8; PREFIX_BYTES]> {
        let slot = match self.0.iter().find(|(_, (handle, _))| Arc::ptr_eq(&handle.0, dictionary)) {
            Some((slot, _)) => slot,
            None if self.0.vacant_key() > u8::MAX.into() => return None,
            None => self.0.insert((Arc::new(DictionaryHandle(Arc::clone(dictionary))), 0)),
        };
        let [low, high] = u16::try_from(plain_len - 1).expect("a length that fits").to_le_bytes();
        Some([slot as u8, low, high])
    }

    pub fn add(&mut self, inline: &[u8]) {
        self.0[inline[0].into()].1 += 1;
    }

    pub fn remove(&mut self, inline: &[u8]) {
        let (_, values) = &mut self.0[inline[0].into()];
        *values -= 1;
        if *values == 0 {
            self.0.remove(inline[0].into());
        }
    }

    pub fn copy_out(&self, (body, inline): (Option<&Body>, &[u8]), copy: &mut CompressedValue) {
        copy.set(&self.0[inline[0].into()].0, plain_len(inline) as usize, content(body, inline));
    }

    /// Whether a stored value is the one that was copied out.
    pub fn is_same(&self, (body, inline): (Option<&Body>, &[u8]), copy: &CompressedValue) -> bool {
        let copied = copy.content_with(&self.0[inline[0].into()].0);
        copied.and_then(|copied| content(body, inline).try_fold(copied, <[u8]>::strip_prefix)) == Some(&[])
    }
}

fn content<'a>(body: Option<&'a Body>, inline: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    body.into_iter().flat_map(|body| body.slices(0)).chain([&inline[PREFIX_BYTES..]])
}
