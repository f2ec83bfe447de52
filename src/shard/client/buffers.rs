//! Buffers for input that has to wait: an unfinished command, or commands that came too soon.
//!
//! An idle connection holds none, so they are passed around.

use std::mem;

use bytes::BytesMut;

const SPARE_BUFFERS_MAX: usize = 32;
const SPARE_BUFFER_BYTES_MAX: usize = 16 << 10;

#[derive(Default)]
pub struct InputBuffers {
    spare: Vec<BytesMut>,
}

impl InputBuffers {
    pub fn append(&mut self, buffer: &mut BytesMut, input: &[u8]) {
        if buffer.capacity() == 0 {
            *buffer = self.spare.pop().unwrap_or_default();
        }
        buffer.extend_from_slice(input);
    }

    /// Takes a buffer back if it is empty.
    pub fn reclaim(&mut self, buffer: &mut BytesMut) {
        if buffer.is_empty() {
            let mut buffer = mem::take(buffer);
            if buffer.try_reclaim(1)
                && self.spare.len() < SPARE_BUFFERS_MAX
                && !buffer.try_reclaim(SPARE_BUFFER_BYTES_MAX + 1)
            {
                self.spare.push(buffer);
            }
        }
    }
}
