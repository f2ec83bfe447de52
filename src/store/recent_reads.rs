//! Finds the values that are read often while they are not plain.

const SLOTS_MAX: usize = 16 << 10;
/// A value is read often if it has this many reads before others take its place among the recent ones.
const READS_MIN: u32 = 3;

/// Each is thirty bits of a hash, and a count.
#[derive(Default)]
pub struct RecentReads(Vec<u32>);

impl RecentReads {
    /// Counts a read, and says whether the value deserves a place among `room` plain values like it.
    pub fn note(&mut self, hash: u64, room: usize) -> bool {
        let slots = (room / 4).clamp(16, SLOTS_MAX).next_power_of_two();
        self.0.resize(self.0.len().max(slots), 0);
        let (entry, tag) = (&mut self.0[hash as usize % slots], (hash >> 16) as u32 & !3);
        let reads = if *entry & !3 == tag { (*entry & 3) + 1 } else { 1 };
        *entry = if reads < READS_MIN { tag | reads } else { 0 };
        reads == READS_MIN
    }
}
