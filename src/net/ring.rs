//! The io_uring driver: it starts receives, sends a turn's replies, and sorts what has completed.

use std::collections::VecDeque;
use std::mem;
use std::os::fd::{AsRawFd, RawFd};

use super::ciphertext::Ciphertext;
use super::driver::Waker;
use super::inputs::Inputs;
use super::poller::Poller;
use super::stream_table::{DIRECT_BYTES_PER_TURN, ReadState, Received, StreamTable};
use crate::host::system::System;
use crate::shard::{BULK_READ_BYTES, ConnectionId, Output, Shard, WIDE_READ_BYTES};
use crate::sys::ring::{BUFFER_BYTES, Completion, Filled, Ring, Sends, Tag};
use crate::tls::RECORD_BYTES_MAX;

const POLLER_TAG: Tag = u32::MAX as Tag;
/// Enough for several values, so that a receive is not started anew for each.
const WIDE_RECEIVE_BYTES: usize = 160 << 10;

/// The numbers of the transmits that have been tried, and how much each one's socket took.
pub type SendResults = Vec<(usize, Option<usize>)>;

/// What a receive has brought.
enum ReceiveOutcome {
    Data { data: Filled, goes_on: bool },
    Nothing,
    End,
}

pub struct RingDriver {
    pub ring: Ring,
    poller_descriptor: RawFd,
    completions: Vec<Completion>,
    /// Those of TLS connections, in order. Each keeps its buffer until there is room for the plaintext.
    to_decrypt: VecDeque<(Tag, ReceiveOutcome)>,
    ciphertext: Ciphertext,
    /// Connections in the middle of a large value, and those for which one large read beats many of the ring's buffers.
    readable: VecDeque<ConnectionId>,
    may_have_wide_receives: bool,
}

impl RingDriver {
    pub fn new(mut ring: Ring, output: &Output, poller: &Poller, system: &System) -> Self {
        let ((memory, len), poller_descriptor) = (output.memory_to_register(), poller.as_raw_fd());
        let (mut completions, to_decrypt, ciphertext, readable, may_have_wide_receives) = Default::default();
        system.add_registered_bytes(ring.register(memory, len, &mut completions));
        ring.poll(poller_descriptor, POLLER_TAG, libc::POLLIN);
        Self {
            ring,
            poller_descriptor,
            completions,
            to_decrypt,
            ciphertext,
            readable,
            may_have_wide_receives,
        }
    }

    #[inline]
    pub fn has_input(&self) -> bool {
        !self.readable.is_empty() || !self.to_decrypt.is_empty()
    }

    /// Starts only as many as there are buffers, or many connections would use them up again at once.
    #[inline]
    pub fn start_receives(&mut self, table: &mut StreamTable, shard: &mut Shard) {
        if self.may_have_wide_receives && !shard.has_buffer_room() {
            self.cancel_wide_receives(table);
        }
        for _ in 0..self.ring.buffers() / 2 {
            let Some(id) = table.to_read.pop_front() else { return };
            let Some(open) = table.open.get_mut(id).filter(|it| it.read_state == ReadState::Idle) else {
                continue;
            };
            let (mut bytes_max, coming) = (shard.connection(id).read_limit(), open.fillable_len(shard));
            let (is_large, was_interrupted) = (bytes_max >= WIDE_READ_BYTES, mem::take(&mut open.is_wide));
            if is_large && open.stream.session.is_some()
                || bytes_max == WIDE_READ_BYTES && !self.ring.receives_wide()
            {
                bytes_max = 2 * BUFFER_BYTES;
            } else if is_large && was_interrupted {
                // Others have used the wide buffer up. Reads take turns, so none is left out each time.
                bytes_max = BULK_READ_BYTES;
            }
            if coming > 0 && bytes_max > 0 && !open.is_drained {
                // More has probably come, so a wait would be two calls for nothing.
                open.read_state = ReadState::Readable;
                self.readable.push_back(id);
                continue;
            }
            let socket = &open.stream.socket;
            table.marks.set(id, socket, coming);
            open.is_drained = false;
            match (bytes_max, coming) {
                (0, _) => continue,
                (BULK_READ_BYTES, _) | (_, 1..) => self.ring.await_input(socket.as_raw_fd(), open.tag),
                (WIDE_READ_BYTES, _) => {
                    self.ring.receive_wide(socket.as_raw_fd(), open.tag, bytes_max, WIDE_RECEIVE_BYTES);
                    (open.is_wide, self.may_have_wide_receives) = (true, true);
                }
                _ => self.ring.receive(socket.as_raw_fd(), open.tag, bytes_max),
            }
            open.read_state = ReadState::Receiving;
        }
    }

    /// They were started while there was room for all that they might bring.
    #[cold]
    fn cancel_wide_receives(&mut self, table: &StreamTable) {
        let wide = table.open.iter().filter(|open| open.is_wide && open.read_state == ReadState::Receiving);
        // A cancel can miss a receive that is just completing, so the next turn looks again.
        self.may_have_wide_receives = wide.map(|open| self.ring.cancel_receive(open.tag)).count() > 0;
    }

    /// Reads once from each socket that is `readable`, for as long as `inputs` has room.
    #[inline]
    pub fn read_bulk(&mut self, table: &mut StreamTable, shard: &mut Shard, inputs: &mut Inputs) {
        // TLS connections come next, and get a share.
        let room_min = BULK_READ_BYTES * (1 + usize::from(!self.to_decrypt.is_empty()));
        let mut budget = DIRECT_BYTES_PER_TURN;
        while let Some(id) = self.readable.pop_front_if(|_| inputs.room().len() >= room_min && budget > 0) {
            let Some(open) = table.open.get_mut(id).filter(|it| it.read_state == ReadState::Readable) else {
                continue;
            };
            open.read_state = ReadState::Idle;
            let bytes_max @ 1.. = shard.connection(id).read_limit() else { continue };
            let Received { len, has_ended, .. } =
                open.read(shard, &mut inputs.room()[..bytes_max], &mut budget);
            inputs.push_read(id, 0..len, has_ended);
            table.to_read.extend((!has_ended).then_some(id));
        }
    }

    /// Decrypts what TLS connections have received, for as long as `inputs` has room.
    #[inline]
    pub fn decrypt(
        &mut self,
        table: &mut StreamTable,
        shard: &mut Shard,
        inputs: &mut Inputs,
        poller: &Poller,
    ) {
        let room_min = BUFFER_BYTES + RECORD_BYTES_MAX;
        while let Some((tag, outcome)) = self.to_decrypt.pop_front_if(|_| inputs.room().len() >= room_min) {
            let Some((id, data)) = note_receive(&mut self.ring, table, inputs, tag, outcome) else {
                continue;
            };
            let open = table.find(tag).expect("it has just been found");
            let (len, has_ended) = open.stream.decrypt(id, self.ring.bytes(&data), inputs.room(), shard);
            inputs.push_read(
                id,
                0..len,
                has_ended || open.stream.wants_write() && open.await_room(poller).is_err(),
            );
            self.ring.give_back(data);
        }
    }

    /// Sends what `output` has for streams, waits if asked to, and collects what has completed.
    ///
    /// Returns whether the poller has events.
    #[inline]
    pub fn exchange(
        &mut self,
        table: &mut StreamTable,
        (output, sent): (Option<&Output>, &mut SendResults),
        wait_micros: Option<u64>,
        wakers: &[Waker],
        inputs: &mut Inputs,
    ) -> bool {
        let Self { ring, ciphertext, completions, .. } = self;
        let transmits = output.map_or(&[][..], Output::transmits);
        ciphertext.clear();
        let to_encrypt = if table.has_tls() { transmits } else { &[] };
        for (number, transmit) in to_encrypt.iter().enumerate() {
            if let Some((output, open)) = output.zip(table.open.get_mut(transmit.connection))
                && open.stream.session.as_mut().is_some_and(|it| ciphertext.add(it, output, number).is_none())
            {
                sent.push((number, open.stream.write(output, transmit)));
            }
        }
        // A send that was made outside the ring has to be reported first.
        let wait_micros = wait_micros.filter(|_| sent.is_empty());
        let exchanged =
            ring.exchange(|sends| add_sends(sends, table, output, ciphertext), wait_micros, completions);
        exchanged.expect("io_uring_enter");

        let mut has_events = false;
        for completion in completions.drain(..) {
            let (tag, outcome) = match completion {
                Completion::Received { tag, data, goes_on } => (tag, ReceiveOutcome::Data { data, goes_on }),
                Completion::Interrupted(tag) => (tag, ReceiveOutcome::Nothing),
                Completion::Ended(tag) => (tag, ReceiveOutcome::End),
                Completion::Sent { number, mut accepted } => {
                    let stream =
                        &mut table.open.get_mut(transmits[number].connection).expect("it is open").stream;
                    match (&mut accepted, &mut stream.session) {
                        (None, _) => stream.shut_down(),
                        (Some(len), Some(session)) => *len = ciphertext.sent(session, number, *len),
                        (Some(_), None) => {}
                    }
                    sent.push((number, accepted));
                    continue;
                }
                Completion::Readable(tag) => {
                    if let Some(open) = table.find(tag) {
                        open.read_state = ReadState::Readable;
                        self.readable.push_back(open.id());
                    }
                    continue;
                }
                Completion::Ready(_) => {
                    has_events = true;
                    ring.poll(self.poller_descriptor, POLLER_TAG, libc::POLLIN);
                    continue;
                }
                Completion::WakeFailed(shard) => {
                    wakers[shard].wake();
                    continue;
                }
            };
            if table.has_tls() && table.find(tag).is_some_and(|open| open.stream.session.is_some()) {
                self.to_decrypt.push_back((tag, outcome));
            } else if let Some((id, data)) = note_receive(ring, table, inputs, tag, outcome) {
                inputs.push_provided(id, data);
            }
        }
        has_events
    }
}

#[inline]
fn add_sends<'a>(
    sends: &mut Sends<'_, 'a>,
    table: &StreamTable,
    output: Option<&'a Output>,
    ciphertext: &'a Ciphertext,
) {
    let Some(output) = output else { return };
    for (number, transmit) in output.transmits().iter().enumerate() {
        if let Some(open) = table.open.get(transmit.connection).filter(|it| it.stream.session.is_none()) {
            match output.contiguous(transmit) {
                Some(bytes) => sends.send(open.stream.socket.as_raw_fd(), number, bytes),
                None => sends.send_chunks(open.stream.socket.as_raw_fd(), number, output.chunks(transmit)),
            }
        }
    }
    for (number, records) in ciphertext.records() {
        let socket = table.socket(output.transmits()[number].connection).expect("it is open");
        sends.send(socket.as_raw_fd(), number, records);
    }
}

/// Notes whether the receive has ended, and returns its data if the stream is still open.
#[inline]
fn note_receive(
    ring: &mut Ring,
    table: &mut StreamTable,
    inputs: &mut Inputs,
    tag: Tag,
    outcome: ReceiveOutcome,
) -> Option<(ConnectionId, Filled)> {
    let goes_on = matches!(outcome, ReceiveOutcome::Data { goes_on: true, .. });
    let id = table.find(tag).map(|open| {
        open.read_state = if goes_on { ReadState::Receiving } else { ReadState::Idle };
        open.is_wide &= goes_on || matches!(outcome, ReceiveOutcome::Nothing);
        open.id()
    });
    table.to_read.extend(id.filter(|_| !goes_on && !matches!(outcome, ReceiveOutcome::End)));
    match (id, outcome) {
        (Some(id), ReceiveOutcome::Data { data, .. }) => return Some((id, data)),
        (None, ReceiveOutcome::Data { data, .. }) => ring.give_back(data),
        (Some(id), ReceiveOutcome::End) => inputs.push_read(id, 0..0, true),
        _ => {}
    }
    None
}
