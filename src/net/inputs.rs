//! What the sockets have received for the coming turn, and the memory in which it lies.

use std::ops::Range;

use crate::shard::ConnectionId;
use crate::sys::mapping::Mapping;
use crate::sys::ring::{Filled, Ring};

pub const READ_BUFFER_BYTES: usize = 384 << 10;

enum InputPlace {
    /// In a buffer that the ring provided.
    Provided(Filled),
    /// In `read_buffer`. An empty range is the end of the stream.
    Read(Range<usize>),
}

pub struct Inputs {
    list: Vec<(ConnectionId, InputPlace)>,
    read_buffer: Mapping,
    used_bytes: usize,
}

impl Inputs {
    pub fn new() -> Self {
        Self { list: Vec::new(), read_buffer: Mapping::new(READ_BUFFER_BYTES), used_bytes: 0 }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Where the next read goes, to be followed by `push_read`.
    #[inline]
    pub fn room(&mut self) -> &mut [u8] {
        &mut self.read_buffer.bytes_mut()[self.used_bytes..]
    }

    /// `range` counts from the start of `room`, and may be empty.
    #[inline]
    pub fn push_read(&mut self, id: ConnectionId, range: Range<usize>, has_ended: bool) {
        let range = self.used_bytes + range.start..self.used_bytes + range.end;
        self.used_bytes = range.end;
        self.list.extend((!range.is_empty()).then_some((id, InputPlace::Read(range))));
        self.list.extend(has_ended.then_some((id, InputPlace::Read(0..0))));
    }

    #[inline]
    pub fn push_provided(&mut self, id: ConnectionId, data: Filled) {
        self.list.push((id, InputPlace::Provided(data)));
    }

    #[inline]
    pub fn iter<'a>(&'a self, ring: Option<&'a Ring>) -> impl Iterator<Item = (ConnectionId, &'a [u8])> {
        self.list.iter().map(move |(id, input)| match input {
            InputPlace::Provided(data) => (*id, ring.expect("only a ring provides buffers").bytes(data)),
            InputPlace::Read(range) => (*id, &self.read_buffer.bytes()[range.clone()]),
        })
    }

    #[inline]
    pub fn clear(&mut self, mut ring: Option<&mut Ring>) {
        self.used_bytes = 0;
        for (_, place) in self.list.drain(..) {
            if let (InputPlace::Provided(data), Some(ring)) = (place, &mut ring) {
                ring.give_back(data);
            }
        }
    }
}
