//! What one connection has asked and been sent, for `stats clients`.

/// A rate is taken over this long, or up to twice that.
pub const WINDOW_MICROS: u64 = 5_000_000;

pub struct Traffic {
    opened_micros: u64,
    pub requests: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
    /// The low bits of `requests` when the last window began, and when this one did.
    marks: [u32; 2],
}

impl Traffic {
    pub fn new(now_micros: u64) -> Self {
        Self { opened_micros: now_micros, requests: 0, bytes_in: 0, bytes_out: 0, marks: [0; 2] }
    }

    pub fn begin_window(&mut self) {
        self.marks = [self.marks[1], self.requests as u32];
    }

    pub fn age_seconds(&self, now_micros: u64) -> u64 {
        (now_micros - self.opened_micros) / 1_000_000
    }

    /// Requests a second since the last window began, which was at `since_micros`.
    pub fn rate(&self, since_micros: u64, now_micros: u64) -> f64 {
        let seconds = (now_micros - since_micros.max(self.opened_micros)) as f64 / 1e6;
        f64::from((self.requests as u32).wrapping_sub(self.marks[0])) / seconds.max(1.0)
    }
}
