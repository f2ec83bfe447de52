//! Generates CAS values.

/// Partitions step by their count from different starts, so no two generate the same value.
pub struct CasSequence {
    last: u64,
    start: u32,
    /// Zero if CAS values are turned off.
    step: u32,
}

impl CasSequence {
    pub fn new(partition: usize, partitions: usize, is_on: bool) -> Self {
        Self {
            last: partition as u64,
            start: partition as u32,
            step: if is_on { partitions as u32 } else { 0 },
        }
    }

    pub fn last(&self) -> u64 {
        self.last
    }

    /// Generates only values above `floor` from now on.
    pub fn raise(&mut self, floor: u64) {
        self.last = floor + u64::from(self.start);
    }

    /// The value that a client has chosen, or else a new one.
    #[inline]
    pub fn next(&mut self, chosen: Option<u64>) -> u64 {
        if self.step == 0 {
            return 0;
        }
        chosen.filter(|&cas| cas != 0).unwrap_or_else(|| {
            self.last += u64::from(self.step);
            self.last
        })
    }
}
