//! The predecessor's part: it freezes, sends its connections, and then its items, freeing each.
//!
//! The shards' threads have ended by then, so this thread has every partition to itself.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::SockRef;

use super::listener::Successor;
use crate::base::counters::Counters;
use crate::base::operation::{Key, NEVER};
use crate::base::prefix_set::PrefixSet;
use crate::config::Failure;
use crate::formats::frame::{self, malformed};
use crate::formats::handover::{self, Frozen};
use crate::formats::item;
use crate::runtime::channel::{Reader, Writer};
use crate::runtime::clock::Clock;
use crate::runtime::flash::SealRecipient;
use crate::runtime::notify;
use crate::runtime::worker::{DetachedSocket, WorkerGroup};
use crate::shard::{DetachedBytes, Shared};
use crate::store::{Body, Portable, Store, WorkLeft};
use crate::sys::latch::Guard;

/// What is sent between two looks for keys that the successor's clients wait for.
const SLICE_BYTES: usize = 32 << 10;
/// Such a key queues behind what the socket holds, which the kernel makes twice this.
const SOCKET_BYTES: usize = 64 << 10;
/// About what the index takes for each item.
const INDEX_BYTES: u64 = 9;
/// A successor that takes nothing for this long is given up.
const TIMEOUT: Duration = Duration::from_secs(60);

pub fn give(successor: Successor, context: &WorkerGroup, clock: Clock) -> Result<(), Failure> {
    let (Successor { pid, reader, writer }, started) = (successor, Instant::now());
    notify::main_pid(pid);
    let (departures, deleted) = context.freeze();
    let connections = departures.len();
    let flash_seal = context.flash().map(|(files, _)| files.seal(SealRecipient::Successor));
    let mut giver = Giver::new(context.shared(), reader, writer, deleted, clock);
    match giver.run(departures, flash_seal) {
        Ok(()) => {
            let (items, seconds) = (giver.out.items, started.elapsed().as_secs_f64());
            log::info!(
                "handed {connections} connections and {items} items to process {pid} in {seconds:.2} s"
            );
            Ok(())
        }
        Err(error) => Err(Failure::system(format!("the handover to process {pid} broke off: {error}"))),
    }
}

struct Giver<'a> {
    shared: &'a Shared,
    limit_bytes: usize,
    stores: Vec<Guard<'a, Store>>,
    clock: Clock,
    reader: Reader,
    out: ItemWriter,
}

impl<'a> Giver<'a> {
    fn new(shared: &'a Shared, reader: Reader, writer: Writer, deleted: PrefixSet, mut clock: Clock) -> Self {
        let mut stores: Vec<_> = (0..shared.shards()).map(|number| shared.idle_store(number)).collect();
        stores.iter_mut().for_each(|store| store.set_time(clock.now()));
        let item_bytes = stores
            .iter()
            .map(|store| store.holdings(false).bytes() + store.items() as u64 * INDEX_BYTES)
            .sum();
        let memory = Memory { held_bytes: shared.pool.budget.used(), item_bytes, given_bytes: 0 };
        let out = ItemWriter { writer, deleted, records: Vec::new(), memory, items: 0, outcome: Ok(()) };
        Self { shared, limit_bytes: shared.pool.budget.limit(), stores, clock, reader, out }
    }

    fn run(&mut self, departures: Vec<DetachedSocket>, flash_seal: Option<u64>) -> io::Result<()> {
        self.reader.socket().set_read_timeout(Some(TIMEOUT))?;
        self.reader.socket().set_write_timeout(Some(TIMEOUT))?;
        SockRef::from(self.reader.socket()).set_send_buffer_size(SOCKET_BYTES)?;
        let frozen = Frozen {
            items: self.stores.iter().map(|store| store.items() as u64).sum(),
            last_cas: self.stores.iter().map(|store| store.last_cas()).max().unwrap_or(0),
            flush_at: self.stores.last().and_then(|store| store.pending_flush()).unwrap_or(NEVER),
            limit_bytes: self.limit_bytes,
            held_bytes: self.out.memory.held_bytes,
            flash_seal,
        };
        self.out.writer.send(handover::FROZEN, &frozen.encode())?;
        // With room to spare, housekeeping gives memory back and evicts nothing.
        self.shared.pool.budget.set_limit(usize::MAX / 4);
        match self.send_connections(departures).and_then(|()| self.send_items()) {
            // It has been flushed or is stopping, and wants no more.
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => Ok(()),
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(error),
            _ => self.await_end(),
        }
    }

    /// Those with least to send go first, since all are paused until their turn.
    fn send_connections(&mut self, mut departures: Vec<DetachedSocket>) -> io::Result<()> {
        departures.sort_by_cached_key(|departure| departure.connection.bytes());
        let (mut values, mut closed) = (Values::new(self.limit_bytes), 0);
        for DetachedSocket { socket, connection } in departures {
            if !values.has_room_for(&connection.unsent) {
                closed += 1;
                continue;
            }
            for part in connection.input {
                self.send_part(handover::INPUT, &part)?;
                if let DetachedBytes::Pages(upload, _) = part {
                    self.free_upload(upload);
                }
            }
            for part in &connection.unsent {
                self.send_unsent(part, &mut values)?;
            }
            self.out.writer.attach(socket);
            frame::put(self.out.writer.buffer(), handover::CONNECTION, &connection.session.encode());
            self.end_slice_if_full()?;
        }
        if closed > 0 {
            log::warn!(
                "closed {closed} connections with more unread replies than the successor has room for"
            );
        }
        frame::put(self.out.writer.buffer(), handover::ALL_CONNECTIONS, &[]);
        self.end_slice()
    }

    /// The successor has these bytes now, and would otherwise hold them a second time.
    fn free_upload(&mut self, upload: Arc<Body>) {
        self.out.memory.held_bytes = self.out.memory.held_bytes.saturating_sub(upload.len());
        drop(upload);
        while self.shared.pool.release_idle(1 << 20) {}
        self.out.report_memory();
    }

    fn send_part(&mut self, kind: u8, part: &DetachedBytes) -> io::Result<()> {
        part.chunks().try_for_each(|chunk| {
            frame::put(self.out.writer.buffer(), kind, chunk);
            self.end_slice_if_full()
        })
    }

    fn send_unsent(&mut self, part: &DetachedBytes, values: &mut Values) -> io::Result<()> {
        let DetachedBytes::Pages(body, range) = part else { return self.send_part(handover::UNSENT, part) };
        let (number, is_new) = values.number(body);
        if is_new {
            for page in body.chunks(0).flat_map(|chunk| chunk.chunks(SLICE_BYTES)) {
                frame::put(self.out.writer.buffer(), handover::VALUE, page);
                self.end_slice_if_full()?;
            }
        }
        let mut fields = Vec::new();
        frame::put_number(&mut fields, 1, number as u64);
        frame::put_number(&mut fields, 2, range.start as u64);
        frame::put(self.out.writer.buffer(), handover::UNSENT_VALUE, &fields);
        Ok(())
    }

    fn send_items(&mut self) -> io::Result<()> {
        let mut counters = Counters::default();
        while self.stores.iter().any(|store| store.items() > 0) {
            for number in 0..self.stores.len() {
                let store = &mut self.stores[number];
                store.set_time(self.clock.now());
                store.export_and_remove_oldest(SLICE_BYTES, |record, body| self.out.push(&record, body));
                // Also a sign of life, if all of these have expired or been deleted.
                self.out.report_memory();
                // Bounded, because many items may expire at once.
                _ = (0..4).all(|_| store.keep_house(&mut counters) == WorkLeft::More);
                self.end_slice()?;
            }
        }
        self.out.writer.send(handover::END, &[])
    }

    fn end_slice_if_full(&mut self) -> io::Result<()> {
        if self.out.writer.buffer().len() >= SLICE_BYTES { self.end_slice() } else { Ok(()) }
    }

    fn end_slice(&mut self) -> io::Result<()> {
        self.out.flush()?;
        while self.reader.becomes_readable(Duration::ZERO) {
            match self.reader.frame()? {
                (handover::WANTED, payload) => self.send_wanted(&payload)?,
                (handover::END, _) => return Err(ErrorKind::ConnectionAborted.into()),
                _ => return Err(malformed("request")),
            }
        }
        self.out.flush()
    }

    fn send_wanted(&mut self, payload: &[u8]) -> io::Result<()> {
        let (token, keys) = payload.split_at_checked(8).ok_or_else(|| malformed("request"))?;
        let hasher = self.shared.pool.hasher();
        for bytes in handover::keys(keys) {
            let key = Key { bytes, hash: hasher.hash(bytes) };
            self.stores[hasher.shard(key.hash)]
                .export_and_remove(key, |record, body| self.out.push(&record, body));
        }
        self.out.end_frame();
        frame::put(self.out.writer.buffer(), handover::MOVED, token);
        Ok(())
    }

    /// The successor has written its pid file by the time that it says this.
    fn await_end(&mut self) -> io::Result<()> {
        while self.reader.frame()?.0 != handover::END {}
        Ok(())
    }
}

/// The large values of unsent replies. Each is sent once, and takes memory there beside its item.
struct Values {
    /// Each is kept, so that its address stands for no other.
    numbers: HashMap<*const Body, (usize, Arc<Body>)>,
    room_bytes: usize,
}

impl Values {
    fn new(limit_bytes: usize) -> Self {
        Self { numbers: HashMap::new(), room_bytes: (limit_bytes / 16).max(8 << 20) }
    }

    /// Takes the room if it has it.
    fn has_room_for(&mut self, parts: &[DetachedBytes]) -> bool {
        let bodies = parts
            .iter()
            .filter_map(|part| if let DetachedBytes::Pages(body, _) = part { Some(body) } else { None });
        let mut new: HashMap<_, _> = bodies.map(|body| (Arc::as_ptr(body), body.len())).collect();
        new.retain(|address, _| !self.numbers.contains_key(address));
        self.room_bytes.checked_sub(new.values().sum()).map(|left| self.room_bytes = left).is_some()
    }

    /// Also says whether it is new.
    fn number(&mut self, body: &Arc<Body>) -> (usize, bool) {
        let next = self.numbers.len();
        let number = self.numbers.entry(Arc::as_ptr(body)).or_insert_with(|| (next, Arc::clone(body))).0;
        (number, number == next)
    }
}

/// How much memory the items that are left stand for, with their share of what is unused.
struct Memory {
    held_bytes: usize,
    item_bytes: u64,
    given_bytes: u64,
}

impl Memory {
    fn left_bytes(&self) -> u64 {
        let left = u128::from(self.item_bytes.saturating_sub(self.given_bytes));
        (self.held_bytes as u128 * left / u128::from(self.item_bytes.max(1))) as u64
    }
}

struct ItemWriter {
    writer: Writer,
    /// By commands that had been accepted, and were not finished.
    deleted: PrefixSet,
    records: Vec<u8>,
    memory: Memory,
    items: u64,
    /// The store's visits cannot fail, so a failure waits here for the next `flush`.
    outcome: io::Result<()>,
}

impl ItemWriter {
    #[inline]
    fn push(&mut self, record: &Portable, body: Option<&Body>) {
        self.memory.given_bytes += u64::from(record.item.size) + INDEX_BYTES;
        if self.deleted.covers(record.key) {
            return;
        }
        self.items += 1;
        let (head, len) = (item::encode_record_head(record), item::record_bytes(record));
        let pages = body.into_iter().flat_map(|body| body.chunks(0));
        let parts = [&head[..], record.key].into_iter().chain(pages).chain([record.item.inline]);
        if len < SLICE_BYTES {
            parts.for_each(|part| self.records.extend_from_slice(part));
            if self.records.len() >= 2 * SLICE_BYTES {
                self.end_frame();
                self.write();
            }
            return;
        }
        self.report_memory();
        self.writer.buffer().extend_from_slice(&frame::head(handover::LARGE_ITEM, len));
        for part in parts {
            self.writer.buffer().extend_from_slice(part);
            if self.writer.buffer().len() >= SLICE_BYTES {
                self.write();
            }
        }
    }

    fn report_memory(&mut self) {
        frame::put_number(self.writer.buffer(), handover::HELD, self.memory.left_bytes());
    }

    fn end_frame(&mut self) {
        if !self.records.is_empty() {
            self.report_memory();
            frame::put(self.writer.buffer(), handover::ITEMS, &self.records);
            self.records.clear();
        }
    }

    fn write(&mut self) {
        match self.outcome {
            Ok(()) => self.outcome = self.writer.flush(),
            Err(_) => self.writer.buffer().clear(),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.end_frame();
        self.write();
        std::mem::replace(&mut self.outcome, Ok(()))
    }
}
