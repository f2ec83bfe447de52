//! Where a value lies on flash, and what it must add up to.
//!
//! ```text
//! | address 6 | length 4 | CRC-32 of the key and the value 4 |
//! ```
//!
//! The checksum stays in RAM, so whatever else is found at the address is refused: damage, another
//! key's value, or an older value of this key.

use bytes::{Buf, BufMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Locator {
    pub address: u64,
    pub len: u32,
    pub checksum: u32,
}

impl Locator {
    pub const BYTES: usize = 14;
    pub const ADDRESS_BITS: u32 = 48;

    pub fn encode(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        let mut rest = &mut bytes[..];
        rest.put_uint_le(self.address, 6);
        rest.put_u32_le(self.len);
        rest.put_u32_le(self.checksum);
        bytes
    }

    #[inline]
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut rest = Some(bytes).filter(|bytes| bytes.len() == Self::BYTES)?;
        Some(Self { address: rest.get_uint_le(6), len: rest.get_u32_le(), checksum: rest.get_u32_le() })
    }

    /// That of a stub in a partition, which was checked on its way in.
    #[inline]
    pub fn of_stub(inline: &[u8]) -> Self {
        Self::decode(inline).expect("a stub holds a locator")
    }

    pub fn checksum<'a>(key: &[u8], value: impl Iterator<Item = &'a [u8]>) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(key);
        value.for_each(|part| hasher.update(part));
        hasher.finalize()
    }
}
