//! When each segment next needs a sweep for expired items.

use crate::base::operation::NEVER;

const GROUP: usize = 256;

/// Every time here is a lower bound: sweeping early finds nothing, and corrects it.
pub struct Calendar {
    by_segment: Vec<u32>,
    by_group: Vec<u32>,
    earliest: u32,
    /// The segment that the pass under way looks at next, or zero between passes.
    cursor: usize,
}

impl Calendar {
    pub fn new() -> Self {
        Self { by_segment: Vec::new(), by_group: Vec::new(), earliest: NEVER, cursor: 0 }
    }

    #[inline]
    pub fn note(&mut self, segment: u32, second: u32) {
        if second == NEVER {
            return;
        }
        let segment = segment as usize;
        if segment >= self.by_segment.len() {
            self.by_group.resize(segment / GROUP + 1, NEVER);
            self.by_segment.resize(self.by_group.len() * GROUP, NEVER);
        }
        for due in [&mut self.by_segment[segment], &mut self.by_group[segment / GROUP], &mut self.earliest] {
            *due = second.min(*due);
        }
    }

    pub fn is_between_passes(&self) -> bool {
        self.cursor == 0
    }

    #[inline]
    pub fn is_due(&self, now: u32) -> bool {
        self.earliest <= now
    }

    /// Takes the next due segment off the calendar. `None` ends a pass over all of them.
    pub fn take_due(&mut self, now: u32) -> Option<u32> {
        while self.cursor < self.by_segment.len() {
            let group = self.cursor / GROUP;
            if self.by_group[group] <= now {
                let members = &mut self.by_segment[group * GROUP..][..GROUP];
                let first = self.cursor % GROUP;
                if let Some(skipped) = members[first..].iter().position(|&due| due <= now) {
                    members[first + skipped] = NEVER;
                    self.by_group[group] = members.iter().copied().fold(NEVER, u32::min);
                    self.cursor += skipped + 1;
                    return Some(self.cursor as u32 - 1);
                }
            }
            self.cursor = (group + 1) * GROUP;
        }
        self.cursor = 0;
        self.earliest = self.by_group.iter().copied().fold(NEVER, u32::min);
        None
    }
}
