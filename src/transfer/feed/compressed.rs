//! The compressed items that a step of a feed meets. They are copied out under the latch, and expanded outside.

use crate::base::operation::{Item, Key, ValueForm};
use crate::store::{CompressedValue, Portable, Store};
use crate::transfer::formats::feed;
use crate::transfer::formats::item::record_bytes;

struct CompressedItem {
    is_change: bool,
    key: Vec<u8>,
    /// Without its key and its value.
    record: Portable<'static>,
    value: CompressedValue,
}

#[derive(Default)]
pub struct CompressedItems(Vec<CompressedItem>);

impl CompressedItems {
    /// Returns how many bytes the item will cost the follower, or `None` if it is not for here.
    #[inline]
    pub fn set_aside(&mut self, is_change: bool, record: &Portable) -> Option<usize> {
        (record.item.form == ValueForm::Compressed && record.item.value_len <= feed::VALUE_BYTES_MAX).then(
            || {
                self.0.push(CompressedItem {
                    is_change,
                    key: record.key.into(),
                    record: Portable { key: &[], item: record.item.without_value(), ..*record },
                    value: CompressedValue::default(),
                });
                record_bytes(record)
            },
        )
    }

    /// The partition must not have been left since they were set aside.
    pub fn copy_out(&mut self, store: &mut Store) {
        for CompressedItem { key, value, .. } in &mut self.0 {
            let key = Key { bytes: key, hash: store.pool().hasher().hash(key) };
            store.forms().copy_compressed(key, false, value);
        }
    }

    /// One that cannot be expanded goes by its key, and is then found missing.
    pub fn put_all(&mut self, frames: &mut Vec<u8>, mut expand: impl FnMut(&mut CompressedValue)) {
        for CompressedItem { is_change, key, record, mut value } in self.0.drain(..) {
            expand(&mut value);
            let item = value.plain().map_or(record.item, |inline| Item {
                inline,
                form: ValueForm::Plain,
                ..record.item
            });
            feed::put_item(frames, is_change, &Portable { key: &key, item, ..record }, None);
        }
    }
}
