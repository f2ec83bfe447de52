//! What the sockets have received for the coming turn, and the memory in which it lies.

use std::ops::Range;

use crate::base::counters::Event;
use crate::shard::{ConnectionId, Shard};
use crate::sys::mapping::Mapping;
use crate::sys::ring::{Filled, Ring};
use crate::tls::End;

pub const READ_BUFFER_BYTES: usize = 384 << 10;

enum Input {
    /// In a buffer that the ring provided.
    Provided(Filled),
    /// In `read_buffer`. An empty range is the end of the stream.
    Read(Range<usize>),
}

pub struct Inputs {
    list: Vec<(ConnectionId, Input)>,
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

    /// `range` counts from the start of `room`.
    #[inline]
    pub fn push_read(&mut self, id: ConnectionId, range: Range<usize>) {
        let range = self.used_bytes + range.start..self.used_bytes + range.end;
        self.used_bytes = range.end;
        self.list.push((id, Input::Read(range)));
    }

    #[inline]
    pub fn push_provided(&mut self, id: ConnectionId, data: Filled) {
        self.list.push((id, Input::Provided(data)));
    }

    pub fn push_end(&mut self, id: ConnectionId) {
        self.list.push((id, Input::Read(0..0)));
    }

    /// Takes what a TLS session has decrypted into `room`.
    pub fn push_plaintext(&mut self, id: ConnectionId, (len, end): (usize, Option<End>), shard: &mut Shard) {
        if len > 0 {
            self.push_read(id, 0..len);
        }
        if let Some(End::Failed { error, is_handshaking }) = &end {
            log::debug!("{}: {error}", shard.peer(id));
            if *is_handshaking {
                shard.count(Event::HandshakeFailed);
            }
        }
        if end.is_some() {
            self.push_end(id);
        }
    }

    #[inline]
    pub fn iter<'a>(&'a self, ring: Option<&'a Ring>) -> impl Iterator<Item = (ConnectionId, &'a [u8])> {
        self.list.iter().map(move |(id, input)| match input {
            Input::Provided(data) => (*id, ring.expect("only a ring provides buffers").bytes(data)),
            Input::Read(range) => (*id, &self.read_buffer.bytes()[range.clone()]),
        })
    }

    /// Empties the list, and hands over the buffers that must go back to the ring.
    #[inline]
    pub fn clear(&mut self) -> impl Iterator<Item = Filled> {
        self.used_bytes = 0;
        self.list.drain(..).filter_map(|(_, input)| match input {
            Input::Provided(data) => Some(data),
            Input::Read(_) => None,
        })
    }
}
