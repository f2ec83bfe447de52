//! The predecessor's part: it sends its connections, and then its items, freeing each.
//!
//! Its shards have ended by then, so it has every partition to itself.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::ops::DerefMut;
use std::sync::Arc;

use super::detached::{DetachedBytes, DetachedSocket};
use crate::base::counters::Counters;
use crate::base::operation::{Key, Now};
use crate::base::prefix_set::PrefixSet;
use crate::config::Config;
use crate::store::{Body, Pool, Portable, Store, WorkLeft};
use crate::transfer::formats::frame::{self, Field, malformed};
use crate::transfer::formats::handover::{self, UnsentValue};
use crate::transfer::formats::item;
use crate::transfer::frozen;
use crate::transfer::link::{Link, SECOND_MICROS};
use crate::transfer::warming::Warming;

/// What is sent between two looks for keys that the successor's clients wait for.
const SLICE_BYTES: usize = 32 << 10;
/// About what the index takes for each item.
const INDEX_BYTES: u64 = 9;
/// A successor that says nothing for this long is given up.
pub const GIVING_TIMEOUT_MICROS: u64 = 60 * SECOND_MICROS;
/// With a slice of housekeeping for so many items that leave, the index shrinks as fast as the successor's grows.
const ITEMS_PER_SLICE: usize = 16;

/// What a server that has run its last request leaves, beside its items.
pub struct Outgoing {
    pub connections: Vec<DetachedSocket>,
    /// By commands that have been answered, and were not finished.
    pub deleted: PrefixSet,
    pub flash_seal: Option<u64>,
}

/// Returns the number of items that it has sent.
pub async fn give(
    mut link: Link,
    mut stores: Vec<impl DerefMut<Target = Store>>,
    Outgoing { connections, deleted, flash_seal }: Outgoing,
    server: (&Config, &Warming),
    mut clock: impl FnMut() -> Now,
) -> io::Result<u64> {
    let (pool, frozen) =
        (Arc::clone(stores[0].pool()), frozen::freeze(&mut stores, server, flash_seal, clock()));
    link.limit_silence(|| GIVING_TIMEOUT_MICROS);
    link.send_frame(handover::FROZEN, &frozen.encode())?;
    let item_bytes = stores.iter().map(|store| store.reports().holdings(false).bytes()).sum::<u64>()
        + frozen.items * INDEX_BYTES;
    let memory = Memory { held_bytes: frozen.held_bytes, item_bytes, given_bytes: 0 };
    // With room to spare, housekeeping gives memory back and evicts nothing.
    pool.budget.set_limit(usize::MAX / 4);
    let out = ItemWriter { link, deleted, records: Vec::new(), memory, items: 0, outcome: Ok(()) };
    let mut giver = Giver { pool, stores, out };
    let sent = async {
        giver.send_connections(connections, frozen.limit_bytes).await?;
        giver.send_items(clock).await
    };
    match sent.await {
        // It has been flushed or is stopping, and wants no more.
        Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
        Err(error) if error.kind() != ErrorKind::UnexpectedEof => return Err(error),
        // The successor has written its pid file by the time that it says this.
        _ => while giver.out.link.frame().await?.0 != handover::END {},
    }
    Ok(giver.out.items)
}

struct Giver<S> {
    pool: Arc<Pool>,
    stores: Vec<S>,
    out: ItemWriter,
}

impl<S: DerefMut<Target = Store>> Giver<S> {
    /// Those with least to send go first, since all are paused until their turn.
    async fn send_connections(
        &mut self,
        mut departures: Vec<DetachedSocket>,
        limit_bytes: usize,
    ) -> io::Result<()> {
        departures.sort_by_cached_key(|departure| departure.connection.bytes());
        let (mut values, mut closed) = (Values::new(limit_bytes), 0);
        for DetachedSocket { socket, connection } in departures {
            if !values.has_room_for(&connection.unsent) {
                closed += 1;
                continue;
            }
            for part in connection.input {
                self.send_part(handover::INPUT, &part).await?;
                if let DetachedBytes::Pages(upload, _) = part {
                    self.free_upload(upload);
                }
            }
            for part in &connection.unsent {
                self.send_unsent(part, &mut values).await?;
            }
            self.out.link.attach(socket);
            frame::put(&mut self.out.link.output, handover::CONNECTION, &connection.session.encode());
            self.end_slice_if_full().await?;
        }
        if closed > 0 {
            log::warn!(
                "closed {closed} connections with more unread replies than the successor has room for"
            );
        }
        frame::put(&mut self.out.link.output, handover::ALL_CONNECTIONS, &[]);
        self.end_slice().await
    }

    /// The successor has these bytes now, and would otherwise hold them a second time.
    fn free_upload(&mut self, upload: Arc<Body>) {
        self.out.memory.held_bytes = self.out.memory.held_bytes.saturating_sub(upload.len());
        drop(upload);
        while self.pool.release_idle(1 << 20) {}
        self.out.report_memory();
    }

    async fn send_part(&mut self, kind: u8, part: &DetachedBytes) -> io::Result<()> {
        for chunk in part.chunks() {
            frame::put(&mut self.out.link.output, kind, chunk);
            self.end_slice_if_full().await?;
        }
        Ok(())
    }

    async fn send_unsent(&mut self, part: &DetachedBytes, values: &mut Values) -> io::Result<()> {
        let DetachedBytes::Pages(body, range) = part else {
            return self.send_part(handover::UNSENT, part).await;
        };
        let next = values.numbers.len();
        let number = values.numbers.entry(Arc::as_ptr(body)).or_insert_with(|| (next, Arc::clone(body))).0;
        if number == next {
            self.send_part(handover::VALUE, &DetachedBytes::Pages(Arc::clone(body), 0..body.len())).await?;
        }
        let unsent = UnsentValue { number, offset: range.start };
        frame::put(&mut self.out.link.output, handover::UNSENT_VALUE, &unsent.encode());
        Ok(())
    }

    async fn send_items(&mut self, mut clock: impl FnMut() -> Now) -> io::Result<()> {
        let mut counters = Counters::default();
        while self.stores.iter().any(|store| store.items() > 0) {
            for number in 0..self.stores.len() {
                let store = &mut self.stores[number];
                store.set_time(clock());
                let items_before = store.items();
                store
                    .transfer()
                    .export_and_remove_oldest(SLICE_BYTES, |record, body| self.out.push(&record, body));
                // Also a sign of life, if all of these have expired or been deleted.
                self.out.report_memory();
                // Bounded, because many items may expire at once.
                let slices = 4 + (items_before - store.items()) / ITEMS_PER_SLICE;
                _ = (0..slices).all(|_| store.housekeeping().run_slice(&mut counters) == WorkLeft::More);
                self.end_slice().await?;
            }
        }
        self.out.link.send_frame(handover::END, &[])
    }

    async fn end_slice_if_full(&mut self) -> io::Result<()> {
        if self.out.link.output.len() >= SLICE_BYTES { self.end_slice().await } else { Ok(()) }
    }

    async fn end_slice(&mut self) -> io::Result<()> {
        self.out.flush()?;
        while self.out.link.has_input().await {
            match self.out.link.frame().await? {
                (handover::WANTED, payload) => self.send_wanted(&payload)?,
                (handover::END, _) => return Err(ErrorKind::ConnectionAborted.into()),
                _ => return Err(malformed("request")),
            }
        }
        self.out.flush()
    }

    fn send_wanted(&mut self, payload: &[u8]) -> io::Result<()> {
        let (token, keys) = payload.split_at_checked(8).ok_or_else(|| malformed("request"))?;
        let hasher = self.pool.hasher();
        for bytes in handover::keys(keys).filter(|key| key.len() > self.pool.tag_len()) {
            let key = Key { bytes, hash: hasher.hash(bytes) };
            self.stores[hasher.partition(key.hash)]
                .transfer()
                .export_and_remove(key, |record, body| self.out.push(&record, body));
        }
        self.out.end_frame();
        frame::put(&mut self.out.link.output, handover::MOVED, token);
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
}

/// How much memory the items that are left stand for, with their share of what is unused.
struct Memory {
    held_bytes: usize,
    item_bytes: u64,
    given_bytes: u64,
}

struct ItemWriter {
    link: Link,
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
        let len = item::record_bytes(record);
        if len < SLICE_BYTES {
            item::put(&mut self.records, record, body);
            if self.records.len() >= 2 * SLICE_BYTES {
                self.end_frame();
                self.write();
            }
            return;
        }
        self.report_memory();
        self.link.output.extend_from_slice(&frame::head(handover::LARGE_ITEM, len));
        item::write(record, body, |part| {
            self.link.output.extend_from_slice(part);
            if self.link.output.len() >= SLICE_BYTES {
                self.write();
            }
        });
    }

    fn report_memory(&mut self) {
        let Memory { held_bytes, item_bytes, given_bytes } = self.memory;
        let left = held_bytes as u128 * u128::from(item_bytes.saturating_sub(given_bytes));
        ((left / u128::from(item_bytes.max(1))) as u64).put(&mut self.link.output, handover::HELD);
    }

    fn end_frame(&mut self) {
        if !self.records.is_empty() {
            self.report_memory();
            frame::put(&mut self.link.output, handover::ITEMS, &self.records);
            self.records.clear();
        }
    }

    fn write(&mut self) {
        match self.outcome {
            Ok(()) => self.outcome = self.link.flush(),
            Err(_) => self.link.output.clear(),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.end_frame();
        self.write();
        std::mem::replace(&mut self.outcome, Ok(()))
    }
}
