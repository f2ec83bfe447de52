//! How the files are divided into extents, and where an address lies in them.
//!
//! Each extent has a *slot* of the address space, whose size is a power of two. An extent is one block
//! shorter than its slot, and the blocks that this saves make up the label at the start of each file.
//! A file that has been enlarged keeps its shorter label, so that its extents stay where they are.

use std::ops::Range;

use super::locator::Locator;

/// Direct I/O is aligned to this, which suits any device.
pub const BLOCK_BYTES: usize = 4096;

const SLOT_BYTES_MIN: u64 = 256 << 10;
const SLOT_BYTES_USUAL_MAX: u64 = 64 << 20;
const SLOT_BYTES_MAX: u64 = 1 << 30;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    shift: u32,
    /// By device, the numbers of its extents.
    devices: Vec<Range<u32>>,
    /// By device.
    label_blocks: Vec<u32>,
}

impl Layout {
    /// Many extents, so that little lies unused in the free ones, yet each for several of the largest items.
    pub fn plan(file_sizes: &[u64], item_bytes_max: usize) -> Option<Self> {
        let (total, item) = (file_sizes.iter().sum::<u64>(), item_bytes_max as u64);
        let part = |count: u64| 1u64 << (total / count).max(1).ilog2();
        let slot = part(256)
            .clamp(SLOT_BYTES_MIN, SLOT_BYTES_USUAL_MAX)
            .max((4 * item).next_power_of_two().min(part(32)))
            .max((item + BLOCK_BYTES as u64).next_power_of_two().min(part(8)));
        Self::new(file_sizes, slot.min(1 << file_sizes.iter().min()?.checked_ilog2()?).min(SLOT_BYTES_MAX))
    }

    /// `None` if the files cannot be divided in this way.
    pub fn new(file_sizes: &[u64], slot_bytes: u64) -> Option<Self> {
        let is_sound = slot_bytes.is_power_of_two()
            && (2 * BLOCK_BYTES as u64..=SLOT_BYTES_MAX).contains(&slot_bytes)
            && file_sizes.iter().all(|&size| size >= slot_bytes)
            && (4 * slot_bytes..=1 << Locator::ADDRESS_BITS).contains(&file_sizes.iter().sum())
            && file_sizes.iter().sum::<u64>() / slot_bytes < u64::from(u32::MAX);
        let mut end = 0;
        let numbers = |size: &u64| {
            let start = end;
            end += (size / slot_bytes) as u32;
            start..end
        };
        let devices: Vec<_> = is_sound.then(|| file_sizes.iter().map(numbers).collect())?;
        let label_blocks = devices.iter().map(|numbers| numbers.end - numbers.start).collect();
        Some(Self { shift: slot_bytes.ilog2(), devices, label_blocks })
    }

    pub fn label_blocks(&self, device: usize) -> u32 {
        self.label_blocks[device]
    }

    pub fn shorten_label(&mut self, device: usize, blocks: u32) {
        self.label_blocks[device] = self.label_blocks[device].min(blocks);
    }

    pub fn slot_bytes(&self) -> u64 {
        1 << self.shift
    }

    /// Also the length of the longest value.
    pub fn extent_bytes(&self) -> usize {
        (1 << self.shift) - BLOCK_BYTES
    }

    pub fn extents(&self) -> usize {
        self.devices.last().map_or(0, |numbers| numbers.end as usize)
    }

    pub fn devices(&self) -> &[Range<u32>] {
        &self.devices
    }

    pub fn device_of(&self, extent: u32) -> usize {
        self.devices.partition_point(|numbers| numbers.end <= extent)
    }

    pub fn address(&self, extent: u32, offset: usize) -> u64 {
        u64::from(extent) << self.shift | offset as u64
    }

    #[inline]
    pub fn extent_of(&self, address: u64) -> u32 {
        (address >> self.shift) as u32
    }

    pub fn offset_in_extent(&self, address: u64) -> usize {
        (address % self.slot_bytes()) as usize
    }

    /// The device, and the offset in its file.
    pub fn place(&self, address: u64) -> (usize, u64) {
        let extent = self.extent_of(address);
        let device = self.device_of(extent);
        let numbers = &self.devices[device];
        let before = self.label_blocks[device] as usize * BLOCK_BYTES
            + (extent - numbers.start) as usize * self.extent_bytes();
        (device, (before + self.offset_in_extent(address)) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extents_suit_the_files_and_the_largest_item() {
        // File sizes and -I in MiB, and then the slot in KiB.
        let cases: [(&[u64], usize, u64); 6] = [
            (&[2048], 1, 8 << 10),
            (&[256], 5, 8 << 10),
            (&[64], 1, 2 << 10),
            (&[4], 1, 512),
            (&[4 << 20], 1, 64 << 10),
            (&[1 << 20, 16], 1, 16 << 10),
        ];
        for (sizes, item, slot) in cases {
            let sizes: Vec<_> = sizes.iter().map(|size| size << 20).collect();
            let layout = Layout::plan(&sizes, item << 20).unwrap();
            assert_eq!(layout.slot_bytes(), slot << 10, "{sizes:?}");
            for (device, numbers) in layout.devices().iter().enumerate() {
                let last = layout.address(numbers.end - 1, layout.extent_bytes() - 1);
                assert_eq!(layout.place(last), (device, sizes[device] - 1));
            }
        }
    }
}
