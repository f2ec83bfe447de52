//! The connections of the epoll driver.

use std::collections::VecDeque;
use std::io;

use socket2::Socket;

use super::stream::{PolledStream, ReadOutcome};
use crate::net::by_connection::ByConnection;
use crate::net::direct_reads::DirectReads;
use crate::net::inputs::Inputs;
use crate::net::low_water::LowWaterMarks;
use crate::net::poller::Poller;
use crate::shard::{ConnectionId, Shard};
use crate::tls::Session;

/// With less room than this left for input, the other connections wait for the next turn.
const READ_ROOM_BYTES_MIN: usize = 64 << 10;

#[derive(Default)]
pub struct PolledStreams {
    streams: ByConnection<PolledStream>,
    /// Connections that may be readable.
    to_read: VecDeque<ConnectionId>,
    marks: LowWaterMarks,
}

impl PolledStreams {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.streams.len() == 0
    }

    #[inline]
    pub fn get_mut(&mut self, id: ConnectionId) -> Option<&mut PolledStream> {
        self.streams.get_mut(id)
    }

    pub fn socket(&self, id: ConnectionId) -> Option<&Socket> {
        self.streams.get(id).map(PolledStream::socket)
    }

    pub fn open(
        &mut self,
        id: ConnectionId,
        socket: Socket,
        tls: Option<Session>,
        poller: &Poller,
    ) -> io::Result<()> {
        PolledStream::new(id, socket, tls, poller).map(|stream| self.streams.insert(id, stream))
    }

    pub fn close(&mut self, id: ConnectionId) {
        let stream = self.streams.remove(id).expect("a connection closes once");
        stream.plain_socket().inspect(|socket| self.marks.lower(id, socket));
        stream.close();
    }

    pub fn detach(&mut self, id: ConnectionId) -> Option<Socket> {
        self.streams.remove(id).map(PolledStream::into_socket).inspect(|socket| self.marks.lower(id, socket))
    }

    pub fn resume_reading(&mut self, id: ConnectionId) {
        if self.streams.get(id).is_some() {
            self.to_read.push_back(id);
        }
    }

    /// Returns whether the connection has room to write again, after a wait for that.
    #[inline]
    pub fn note(&mut self, id: ConnectionId, event: &mio::event::Event, poller: &Poller) -> bool {
        let Some(stream) = self.streams.get_mut(id) else { return false };
        let was_readable = stream.is_readable();
        let has_room = stream.note(event, poller);
        if stream.is_readable() && !was_readable {
            self.to_read.push_back(id);
        }
        has_room
    }

    #[inline]
    pub fn can_read(&self) -> bool {
        !self.to_read.is_empty()
    }

    /// Reads once from each socket that is ready, for as long as `inputs` has room.
    #[inline]
    pub fn read(&mut self, shard: &mut Shard, inputs: &mut Inputs, poller: &Poller, now_micros: u64) {
        self.marks.lower_overdue(now_micros, |id| self.streams.get(id)?.plain_socket());
        // These come first, because they must not overtake a connection's bytes in `inputs`.
        let mut direct_reads = DirectReads::default();
        for &id in &self.to_read {
            if let Some(socket) = self.streams.get(id).and_then(PolledStream::plain_socket)
                && shard.can_fill_upload(id)
                && !direct_reads.is_full()
            {
                direct_reads.read(id, socket, shard);
            }
        }
        for _ in 0..self.to_read.len() {
            let room = inputs.room();
            let Some(id) = self.to_read.pop_front_if(|_| room.len() >= READ_ROOM_BYTES_MIN) else { return };
            let Some(stream) = self.streams.get_mut(id).filter(|stream| stream.is_readable()) else {
                continue;
            };
            let bytes_max @ 1.. = shard.read_limit(id) else { continue };
            let mut coming = shard.upload_unread_len(id);
            match stream.read(room, bytes_max, poller) {
                ReadOutcome::Data(len) => {
                    inputs.push_read(id, 0..len);
                    coming = coming.saturating_sub(len);
                }
                ReadOutcome::Nothing => {}
                ReadOutcome::Ended => inputs.push_end(id),
                ReadOutcome::Plaintext(len, end) => inputs.push_plaintext(id, (len, end), shard),
            }
            if stream.is_readable() {
                self.to_read.push_back(id);
            } else if let Some(socket) = stream.plain_socket() {
                self.marks.set(id, socket, coming);
            }
        }
    }
}
