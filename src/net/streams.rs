//! A shard's TCP and Unix connections, behind one interface for both drivers.

use std::io;

use mio::Interest;
use mio::event::Event;

use super::driver::Waker;
use super::epoll;
use super::inputs::Inputs;
use super::poller::Poller;
use super::ring::{RingDriver, SendResults};
use super::stream::Stream;
use super::stream_table::{OpenStream, ReadState, StreamTable};
use super::unsent::{SEND_BYTES_MIN, UnsentReplies};
use crate::shard::{ConnectionId, Output, Shard};
use crate::sys::ring::{CHUNKS_MAX, Ring};
use crate::sys::socket::acknowledge;

pub struct Streams {
    table: StreamTable,
    unsent: UnsentReplies,
    /// `None` under epoll.
    driver: Option<RingDriver>,
}

impl Streams {
    pub fn new(driver: Option<RingDriver>, shards: usize) -> Self {
        Self { table: StreamTable::default(), unsent: UnsentReplies::new(shards), driver }
    }

    #[inline]
    pub fn ring(&mut self) -> Option<&mut Ring> {
        self.driver.as_mut().map(|driver| &mut driver.ring)
    }

    pub fn get(&mut self, id: ConnectionId) -> Option<&mut Stream> {
        self.table.open.get_mut(id).map(|open| &mut open.stream)
    }

    pub fn open(&mut self, id: ConnectionId, stream: Stream, poller: &Poller) -> io::Result<()> {
        self.table.to_read.extend(self.driver.as_ref().map(|_| id));
        self.table.insert(id, stream, self.driver.is_none().then_some(Interest::READABLE), poller)
    }

    pub fn close(&mut self, id: ConnectionId, poller: &Poller) {
        self.unsent.forget(id, None);
        let Some(mut open) = self.table.remove(id) else { return };
        if let Some(session) = &mut open.stream.session {
            session.close(&open.stream.socket);
        }
        if let Some(ring) = self.ring() {
            _ = open.set_interest(None, poller);
            ring.close(open.stream.socket.into(), open.tag, open.read_state == ReadState::Receiving);
        }
    }

    /// True once the ring has no receive for it. Call it in each turn until then, because a cancel can miss a
    /// receive that is just completing.
    pub fn stop_receiving(&mut self, id: ConnectionId) -> bool {
        let tag = self.table.open.get(id).filter(|it| it.read_state == ReadState::Receiving).map(|it| it.tag);
        tag.zip(self.ring()).map(|(tag, ring)| ring.cancel_receive(tag)).is_none()
    }

    /// Takes a stream out with the options that it came with. `None` if the ring may still take its input.
    pub fn detach(&mut self, id: ConnectionId, poller: &Poller) -> Option<Stream> {
        let mut open = self.stop_receiving(id).then(|| self.table.remove(id))??;
        self.unsent.forget(id, Some(&open.stream.socket));
        _ = open.set_interest(None, poller);
        Some(open.stream)
    }

    pub fn has_tls(&self) -> bool {
        self.table.has_tls()
    }

    /// Leaves that to a read that is about to take more of a large value, since the rest has usually come.
    pub fn acknowledge(&mut self, id: ConnectionId, shard: &mut Shard) {
        let is_read_next = |open: &OpenStream| match self.driver {
            Some(_) => open.read_state != ReadState::Receiving && !open.is_drained,
            None => open.read_state == ReadState::Readable,
        };
        let open =
            self.table.open.get(id).filter(|open| !(is_read_next(open) && open.fillable_len(shard) > 0));
        open.inspect(|open| acknowledge(&open.stream.socket));
    }

    pub fn resume_reading(&mut self, id: ConnectionId) {
        self.table.to_read.push_back(id);
    }

    #[inline]
    pub fn has_input(&self) -> bool {
        !self.table.to_read.is_empty() || self.driver.as_ref().is_some_and(RingDriver::has_input)
    }

    /// Returns whether the connection has room to write again, after a wait for that.
    #[inline]
    pub fn note_event(&mut self, id: ConnectionId, event: &Event, poller: &Poller) -> bool {
        if self.driver.is_none() {
            epoll::note_input(&mut self.table, id, event);
        }
        let may_have_room = event.is_writable() || event.is_write_closed() || event.is_error();
        may_have_room && self.table.open.get_mut(id).is_some_and(|open| open.note_room(poller))
    }

    #[inline]
    pub fn start_receives(&mut self, shard: &mut Shard, now_micros: u64) {
        self.table.lower_overdue_marks(now_micros);
        if let Some(driver) = &mut self.driver {
            driver.start_receives(&mut self.table, shard);
        }
    }

    #[inline]
    pub fn read(&mut self, shard: &mut Shard, inputs: &mut Inputs, poller: &Poller) {
        let Some(driver) = &mut self.driver else {
            return epoll::read(&mut self.table, shard, inputs, poller);
        };
        driver.read_bulk(&mut self.table, shard, inputs);
        driver.decrypt(&mut self.table, shard, inputs, poller);
    }

    /// Under epoll it also makes the sends, which a ring leaves for `exchange`.
    #[inline]
    pub fn prepare_sends(&mut self, output: &Output, sent: &mut SendResults, now_micros: u64) {
        self.unsent.limit(output.transmits(), now_micros, |id| self.table.socket(id));
        if self.driver.is_none() {
            for (number, transmit) in output.transmits().iter().enumerate() {
                sent.extend(self.get(transmit.connection).map(|it| (number, it.write(output, transmit))));
            }
        }
    }

    /// See [`RingDriver::exchange`]. `None` under epoll.
    #[inline]
    pub fn exchange(
        &mut self,
        sends: (Option<&Output>, &mut SendResults),
        wait_micros: Option<u64>,
        wakers: &[Waker],
        inputs: &mut Inputs,
    ) -> Option<bool> {
        Some(self.driver.as_mut()?.exchange(&mut self.table, sends, wait_micros, wakers, inputs))
    }

    /// Tells the shard what a socket took, and sees to it that the rest is offered again.
    #[inline]
    pub fn report_send(
        &mut self,
        number: usize,
        accepted: Option<usize>,
        shard: &mut Shard,
        poller: &Poller,
    ) {
        let (output, transmit) = (shard.output(), &shard.output().transmits()[number]);
        let (id, len) = (transmit.connection, accepted.unwrap_or(0));
        if len >= SEND_BYTES_MIN {
            self.unsent.note_taken(id, len);
        }
        // A socket that took all it was offered is not full, and may never say that it has room.
        let offered = || output.chunks(transmit).take(CHUNKS_MAX).map(<[u8]>::len).sum::<usize>();
        let is_full = len < transmit.len && len != offered();
        if shard.sent(number, accepted)
            && !(is_full && self.table.open.get_mut(id).is_some_and(|open| open.await_room(poller).is_ok()))
        {
            shard.connection(id).note_writable();
        }
    }
}
