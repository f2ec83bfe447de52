//! The start of each flash file. `docs/formats.md` specifies the bytes.

use bytes::{Buf, BufMut};

use crate::store::flash::BLOCK_BYTES;

const MAGIC: &[u8; 8] = b"SHRDFLSH";
/// Only a file that has been enlarged gets this version, which adds `blocks` after the sequences.
const VERSION: u32 = 2;
const HEAD_BYTES: usize = 48;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    /// The file's place on the command line, and the number of files there.
    pub device: u32,
    pub devices: u32,
    pub file_bytes: u64,
    pub slot_bytes: u64,
    /// Zero while a server uses the file. Otherwise random, and known only to the items that refer to it.
    pub seal: u64,
    /// By extent: zero for a free one, and otherwise its place in the order of writing.
    pub sequences: Vec<u64>,
    /// Those before the first extent. In version 1 there is one for each extent.
    pub blocks: u32,
}

impl Label {
    pub fn encode(&self) -> Vec<u8> {
        let (mut bytes, is_enlarged) = (MAGIC.to_vec(), self.blocks as usize != self.sequences.len());
        [if is_enlarged { VERSION } else { 1 }, self.device, self.devices, self.sequences.len() as u32]
            .into_iter()
            .for_each(|field| bytes.put_u32_le(field));
        let fields = [self.file_bytes, self.slot_bytes, self.seal];
        fields.iter().chain(&self.sequences).for_each(|&field| bytes.put_u64_le(field));
        if is_enlarged {
            bytes.put_u32_le(self.blocks);
        }
        bytes.put_u32_le(crc32fast::hash(&bytes));
        bytes
    }

    /// Whether its blocks could hold the label of a file with that many extents.
    pub fn has_room_for(&self, extents: usize) -> bool {
        HEAD_BYTES + 8 * extents + 8 <= self.blocks as usize * BLOCK_BYTES
    }

    /// The length of the label that begins with `start`, unless it is none that this release reads.
    pub fn len_of(start: &[u8]) -> Option<usize> {
        let mut fields = start.get(..HEAD_BYTES)?.strip_prefix(MAGIC)?;
        let [version, _, _, extents] = [(); 4].map(|()| fields.get_u32_le());
        let (file_bytes, slot_bytes) = (fields.get_u64_le(), fields.get_u64_le());
        let is_sound =
            (1..=VERSION).contains(&version) && file_bytes.checked_div(slot_bytes) == Some(extents.into());
        is_sound.then(|| HEAD_BYTES + 8 * extents as usize + 4 * version as usize)
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (covered, checksum) = bytes.get(..Self::len_of(bytes)?)?.split_last_chunk()?;
        let mut fields = &covered[MAGIC.len()..];
        let [_, device, devices, extents] = [(); 4].map(|()| fields.get_u32_le());
        let [file_bytes, slot_bytes, seal] = [(); 3].map(|()| fields.get_u64_le());
        let sequences = (0..extents).map(|_| fields.get_u64_le()).collect();
        (crc32fast::hash(covered).to_le_bytes() == *checksum).then_some(Self {
            device,
            devices,
            file_bytes,
            slot_bytes,
            seal,
            sequences,
            blocks: fields.try_get_u32_le().unwrap_or(extents),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_is_read_back_whole_or_not_at_all() {
        let label = Label {
            device: 1,
            devices: 2,
            file_bytes: 3 << 20,
            slot_bytes: 1 << 20,
            seal: 9,
            sequences: vec![4, 0, 7],
            blocks: 2,
        };
        let bytes = label.encode();
        assert_eq!(Label::decode(&bytes), Some(label));
        for at in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[at] ^= 4;
            assert_eq!((Label::decode(&damaged), Label::decode(&bytes[..at])), (None, None), "byte {at}");
        }
    }
}
