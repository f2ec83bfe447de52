//! The streams of a shard, and what both drivers keep about them.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSliceMut, Read};

use mio::Interest;
use socket2::Socket;

use super::by_connection::ByConnection;
use super::low_water::LowWaterMarks;
use super::poller::{EventSource, Poller};
use super::stream::Stream;
use crate::shard::{BULK_READ_BYTES, ConnectionId, SEGMENT_BYTES_MAX, Shard};
use crate::sys::ring::Tag;
use crate::sys::socket::{acknowledge, unread_len};

/// The small requests of other clients wait while this much is read straight into pages.
pub const DIRECT_BYTES_PER_TURN: usize = 1 << 20;
/// Such a read goes on for the value's inline part and the next command. Only a bulk read takes more.
const AFTER_PAGES_BYTES: usize = 8 << 10;

pub struct Received {
    pub len: usize,
    pub has_ended: bool,
    pub would_block: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadState {
    Idle,
    /// The ring has a receive for it, or one whose records are still to be decrypted.
    Receiving,
    /// A read would find something. No new event says so until one has found the socket empty.
    Readable,
}

pub struct OpenStream {
    pub stream: Stream,
    pub read_state: ReadState,
    /// Its last receive was into the ring's wide buffer, and has not ended by reaching its bound.
    pub is_wide: bool,
    /// Its last `read` took all that the socket had, and no receive has followed.
    pub is_drained: bool,
    /// Under epoll, the end of the stream waits behind the data, and will bring no event of its own.
    pub peer_has_closed: bool,
    /// Ids and descriptors are used again; this tells a late completion from a current one.
    pub tag: Tag,
    interest: Option<Interest>,
}

impl OpenStream {
    pub fn id(&self) -> ConnectionId {
        self.tag as u32 as ConnectionId
    }

    pub fn set_interest(&mut self, interest: Option<Interest>, poller: &Poller) -> io::Result<()> {
        let (socket, source) = (&self.stream.socket, EventSource::Connection(self.id()));
        match (self.interest, interest) {
            (before, after) if before == after => {}
            (None, Some(interest)) => poller.register(socket, source, interest)?,
            (Some(_), Some(interest)) => poller.reregister(socket, source, interest),
            (_, None) => poller.deregister(socket),
        }
        self.interest = interest;
        Ok(())
    }

    /// Also a ring asks epoll, because its own poll ends at once and every time if the client has half-closed.
    pub fn await_room(&mut self, poller: &Poller) -> io::Result<()> {
        self.set_interest(Some(self.interest.unwrap_or(Interest::WRITABLE) | Interest::WRITABLE), poller)
    }

    /// False if it was not waiting for room.
    pub fn note_room(&mut self, poller: &Poller) -> bool {
        let Some(interest) = self.interest.filter(|interest| interest.is_writable()) else { return false };
        if self.stream.flush() {
            _ = self.set_interest(interest.remove(Interest::WRITABLE), poller);
        }
        true
    }

    /// How much of a large value is still to come, or 0 unless that can be read straight into its pages.
    #[inline]
    pub fn fillable_len(&self, shard: &mut Shard) -> usize {
        if self.stream.session.is_none() { shard.connection(self.id()).fillable_len() } else { 0 }
    }

    /// Reads the socket once, and returns how much has come into `room`. The middle of a large value goes straight
    /// into its pages instead, which is taken from the `budget`. The shard must have had all earlier input.
    #[inline]
    pub fn read(&mut self, shard: &mut Shard, room: &mut [u8], budget: &mut usize) -> Received {
        let (mut socket, mut has_ended, mut would_block) = (&self.stream.socket, false, false);
        // A call that does not wait is never interrupted.
        let mut len_of = |result: io::Result<usize>| {
            would_block = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
            has_ended = !would_block && !matches!(result, Ok(1..));
            result.unwrap_or(0)
        };
        if self.fillable_len(shard) == 0 {
            let len = len_of(socket.read(room));
            self.is_drained = len < room.len();
            return Received { len, has_ended, would_block };
        }
        let after_len =
            if room.len() < BULK_READ_BYTES { room.len().min(AFTER_PAGES_BYTES) } else { room.len() };
        let (arrived, after) = (unread_len(socket), &mut room[..after_len]);
        let read = |parts: &mut [IoSliceMut]| len_of(socket.read_vectored(parts));
        let (paged_len, len) = shard.connection(self.id()).fill_upload(arrived, after, read);
        (*budget, self.is_drained) = (budget.saturating_sub(paged_len), len < after_len);
        // No turn follows, and the client may be holding the end of the value back.
        if len == 0 && self.fillable_len(shard) <= SEGMENT_BYTES_MAX {
            acknowledge(socket);
        }
        Received { len, has_ended, would_block }
    }
}

#[derive(Default)]
pub struct StreamTable {
    pub open: ByConnection<OpenStream>,
    /// Those that may need a read, or a receive to be started.
    pub to_read: VecDeque<ConnectionId>,
    pub marks: LowWaterMarks,
    /// How many of them have TLS.
    sessions: usize,
    opened: u32,
}

impl StreamTable {
    /// After an error the stream is there too, and must be closed.
    pub fn insert(
        &mut self,
        id: ConnectionId,
        stream: Stream,
        interest: Option<Interest>,
        poller: &Poller,
    ) -> io::Result<()> {
        self.sessions += usize::from(stream.session.is_some());
        self.opened = (self.opened + 1) % (1 << 24);
        let (tag, read_state) = (u64::from(self.opened) << 32 | id as u64, ReadState::Idle);
        let mut open = OpenStream {
            stream,
            read_state,
            is_wide: false,
            is_drained: false,
            peer_has_closed: false,
            tag,
            interest: None,
        };
        let mut watched = open.set_interest(interest, poller);
        if open.stream.wants_write() {
            watched = watched.and_then(|()| open.await_room(poller));
        }
        self.open.insert(id, open);
        watched
    }

    pub fn remove(&mut self, id: ConnectionId) -> Option<OpenStream> {
        let open = self.open.remove(id)?;
        self.sessions -= usize::from(open.stream.session.is_some());
        self.marks.lower(id, &open.stream.socket);
        Some(open)
    }

    pub fn has_tls(&self) -> bool {
        self.sessions > 0
    }

    pub fn socket(&self, id: ConnectionId) -> Option<&Socket> {
        self.open.get(id).map(|open| &open.stream.socket)
    }

    #[inline]
    pub fn find(&mut self, tag: Tag) -> Option<&mut OpenStream> {
        self.open.get_mut(tag as u32 as ConnectionId).filter(|open| open.tag == tag)
    }

    #[inline]
    pub fn lower_overdue_marks(&mut self, now_micros: u64) {
        self.marks.lower_overdue(now_micros, |id| self.open.get(id).map(|open| &open.stream.socket));
    }
}
