//! Notices a flood: a run of new values of which next to none is read.
//!
//! Memory that goes to a flood earns nothing, so the policy then keeps what has been read.

/// It is a flood once the unread bytes are this part of the cache. Twice as many are remembered.
const UNREAD_PART: u64 = 16;
/// Reads make up in advance for this many values, so that a single huge one is no flood.
const CREDIT_VALUES: f32 = 4.0;
/// Reading a new value makes up for this many times its size.
const READ_WEIGHT: f32 = 16.0;
/// A miss on a ghost makes up for this many values. It is less than a read, since a ghost may be mistaken.
const GHOST_HIT_WEIGHT: f32 = 2.0;
/// Means are over about this many of the newest values.
const RECENT_VALUES: f32 = 256.0;
/// Misses that were not followed by a write are forgotten beyond this many.
const MISSES_MAX: u32 = 1024;

/// An item is small if it has at most three quarters of the size of the flood's values, or of this.
const LARGE_BYTES_MIN: f32 = 2048.0;
/// Of the unused items that are as large as the flood's values, one in this many leaves with each pass.
const ATTRITION_PART: f32 = 32.0;
/// Tinier values wear them down no faster than these.
const ATTRITION_BYTES_MIN: f32 = 256.0;

#[derive(Default)]
pub struct Flood {
    /// Negative while reads are ahead.
    unread_bytes: i64,
    /// Reads are as far ahead as they can be, so that more of them change nothing.
    is_made_up: bool,
    /// What may still be added before the last flood counts as long past.
    aftermath_bytes: u64,
    /// Of the newest values: the mean size, the mean of its square, and the part of it that followed a miss.
    mean_bytes: f32,
    mean_square: f32,
    mean_refill_bytes: f32,
    misses: u32,
    draws: u32,
}

impl Flood {
    /// `capacity` is that of the cache, here and below.
    #[inline]
    pub fn is_on(&self, capacity: u64) -> bool {
        self.unread_bytes > (capacity / UNREAD_PART) as i64
    }

    /// Whether one is on whose values are so large that some partitions may get none.
    pub fn is_sparse(&self, capacity: u64) -> bool {
        self.is_on(capacity) && self.value_bytes() as u64 > capacity / UNREAD_PART
    }

    /// Whether one was on less than a turnover ago.
    pub fn is_recent(&self) -> bool {
        self.aftermath_bytes > 0
    }

    /// Whether clients looked for the values before they stored them, and so may look again.
    pub fn is_of_refills(&self) -> bool {
        2.0 * self.mean_refill_bytes > self.mean_bytes
    }

    /// The size of the value to which a typical new byte belongs.
    #[inline]
    fn value_bytes(&self) -> f32 {
        self.mean_square / self.mean_bytes.max(1.0)
    }

    /// Whether a value is not much smaller than those that make up the new bytes.
    #[inline]
    pub fn is_typical(&self, bytes: u32) -> bool {
        4.0 * bytes as f32 >= self.value_bytes()
    }

    /// Until the cache is full, `capacity` is zero.
    #[inline]
    pub fn note_value(&mut self, bytes: u32, capacity: u64) {
        let blend = |mean: &mut f32, new: f32| *mean += (new - *mean) * (1.0 / RECENT_VALUES);
        // Never zero, which a mean would approach through the slow subnormal numbers.
        blend(&mut self.mean_refill_bytes, if self.misses > 0 { bytes as f32 } else { f32::EPSILON });
        blend(&mut self.mean_bytes, bytes as f32);
        blend(&mut self.mean_square, bytes as f32 * bytes as f32);
        self.misses = self.misses.saturating_sub(1);
        (self.unread_bytes, self.is_made_up) = (self.unread_bytes + i64::from(bytes), false);
        if capacity > 0 {
            self.unread_bytes = self.unread_bytes.min(2 * (capacity / UNREAD_PART).max(bytes.into()) as i64);
            self.aftermath_bytes = if self.is_on(capacity) {
                capacity
            } else {
                self.aftermath_bytes.saturating_sub(bytes.into())
            };
        }
    }

    #[inline(always)]
    pub fn counts_reads(&self) -> bool {
        !self.is_made_up
    }

    /// A new value has been read for the first time.
    #[inline]
    pub fn note_read(&mut self, bytes: u32) {
        // That small values are read says nothing about the large ones between them.
        let weight = if self.is_typical(bytes) { READ_WEIGHT } else { 1.0 };
        self.make_up(weight * bytes as f32);
    }

    #[inline]
    fn make_up(&mut self, bytes: f32) {
        let floor = -(CREDIT_VALUES * self.value_bytes()) as i64;
        self.unread_bytes = (self.unread_bytes - bytes as i64).max(floor);
        self.is_made_up = self.unread_bytes == floor;
    }

    #[inline]
    pub fn note_miss(&mut self) {
        self.misses = MISSES_MAX.min(self.misses + 1);
    }

    pub fn note_ghost_hit(&mut self, was_typical: bool) {
        self.make_up(GHOST_HIT_WEIGHT * if was_typical { self.value_bytes() } else { self.mean_bytes });
    }

    pub fn small_bytes_max(&self) -> u32 {
        (0.75 * self.value_bytes().max(LARGE_BYTES_MIN)) as u32
    }

    /// The size up to which the next unused items get another pass. It is drawn, so that all leave in the end.
    pub fn draw_spared_bytes(&mut self) -> u32 {
        // Steps of the golden ratio spread evenly.
        self.draws = self.draws.wrapping_add(0x9e37_79b9);
        let draw = self.draws as f32 / u32::MAX as f32;
        let bytes = draw * ATTRITION_PART * self.value_bytes().max(ATTRITION_BYTES_MIN);
        self.small_bytes_max().min(bytes as u32)
    }
}
