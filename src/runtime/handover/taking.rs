//! The successor's part: while its shards serve, one thread receives and another asks for keys.
//!
//! With one thread for both, each process could end up waiting for the other to read.

use std::io;
use std::mem;
use std::net::Shutdown;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bytes::BytesMut;

use crate::base::operation::{NEVER, PAGE_BYTES};
use crate::config::Security;
use crate::formats::frame::{self, Fields, malformed};
use crate::formats::handover::{self, Frozen, Session};
use crate::formats::item::{self, RECORD_HEAD_BYTES};
use crate::runtime::channel::{Reader, Writer};
use crate::runtime::clock::Clock;
use crate::runtime::flash::SealRecipient;
use crate::runtime::importer::Importer;
use crate::runtime::startup::{Listener, Predecessor};
use crate::runtime::worker::WorkerGroup;
use crate::shard::{AcceptedSocket, DetachedBytes, InheritedState, Message, Shard, Shared, Wanted, WhenFull};
use crate::store::{Body, Pool};

/// Clients wait for a predecessor that has stalled, so its items are then given up.
const TIMEOUT: Duration = Duration::from_secs(5);
const BATCH_BYTES: usize = 128 << 10;

/// What each shard needs before it serves. The predecessor does not exit while one of these exists.
#[derive(Clone)]
pub struct Takeover {
    flushes: u32,
    wanted: mpsc::Sender<Wanted>,
}

impl Takeover {
    pub fn prepare_shard(self, shard: &mut Shard) {
        shard.take_over(self.flushes, self.wanted);
    }
}

pub struct ItemReceiver {
    context: Arc<WorkerGroup>,
    receiving: JoinHandle<()>,
}

impl ItemReceiver {
    /// Returns once the predecessor has stopped serving. `None` if it has died instead.
    pub fn begin(
        mut predecessor: Predecessor,
        listeners: &[Listener],
        context: &Arc<WorkerGroup>,
        mut clock: Clock,
    ) -> io::Result<Option<(Self, Takeover)>> {
        // The threads come first, since nothing may fail once the predecessor has frozen.
        let (to_receiver, for_receiver) = mpsc::channel::<Receiver>();
        let receive = move || for_receiver.recv().map_or((), Receiver::run);
        let receiving = thread::Builder::new().name("handover".into()).spawn(receive)?;
        let ((to_asker, for_asker), (wanted, wants)) = (mpsc::channel(), mpsc::channel());
        let ask = move || for_asker.recv().ok().map(|writer| ask(writer, &wants));
        let asking = thread::Builder::new().name("handover-keys".into()).spawn(ask)?;

        let frozen = predecessor.take()?;
        let seal = frozen.and_then(|frozen| frozen.flash_seal);
        if let Err(failure) = context.start_flash((seal, SealRecipient::Successor), clock) {
            log::error!("going on without the flash tier: {}", failure.message);
            context.shared().pool.flash().inspect(|flash| flash.close());
        }
        let Some(frozen) = frozen else {
            log::warn!("starting empty: the predecessor has died");
            return Ok(None);
        };
        let (Predecessor { offer, reader, writer, .. }, shared) = (predecessor, context.shared());
        log::info!(
            "taking {} items over from shardcached {}, process {}",
            frozen.items,
            offer.release.escape_debug(),
            offer.pid
        );
        let second = clock.now().seconds;
        let flushes = shared.pool.flushes.read(second).generation();
        if frozen.flush_at != NEVER {
            shared.pool.flushes.request(frozen.flush_at, second);
        }
        (0..shared.shards()).for_each(|number| shared.idle_store(number).raise_cas(frozen.last_cas));
        shared.warming.is_taking_over.store(true, Relaxed);
        let plain = |name: &String| {
            listeners.iter().position(|own| own.security == Security::Plain && own.identity() == *name)
        };
        // Items pack a little differently each time, and under -M a full cache must keep them all.
        let overdraws = !shared.config.evictions && frozen.limit_bytes <= shared.pool.budget.limit();
        let receiver = Receiver {
            context: Arc::clone(context),
            reader,
            asking,
            listeners: offer.descriptors.iter().map(plain).collect(),
            importer: Importer::new(context),
            when_full: if overdraws { WhenFull::Overdraw } else { WhenFull::Evict },
            reservation: Reservation::new(shared, &frozen),
            batch_bytes: 0,
            total_items: frozen.items,
            connections: 0,
            has_all_connections: false,
            input: BytesMut::new(),
            unsent: Vec::new(),
            values: Vec::new(),
            next_value: None,
        };
        to_asker.send(writer).expect("it waits for this");
        to_receiver.send(receiver).expect("it waits for this");
        let takeover = Takeover { flushes, wanted };
        Ok(Some((Self { context: Arc::clone(context), receiving }, takeover)))
    }

    pub fn is_over(&self) -> bool {
        self.receiving.is_finished()
    }

    /// Call it while the shards still serve. Unless it `keeps_items`, the rest is not waited for.
    pub fn finish(self, keeps_items: bool) {
        if !keeps_items {
            self.context.shared().warming.is_taking_over.store(false, Relaxed);
        }
        self.receiving.join().expect("a panic aborts the process");
    }
}

/// Returns once every shard has stopped waiting for items.
fn ask(mut writer: Writer, wants: &mpsc::Receiver<Wanted>) {
    let mut is_broken = false;
    while let Ok(first) = wants.recv() {
        for Wanted { shard, rounds, keys } in [first].into_iter().chain(wants.try_iter()) {
            let token = (shard as u64) << 32 | rounds as u64;
            frame::put(writer.buffer(), handover::WANTED, &[&token.to_le_bytes(), &keys[..]].concat());
        }
        // The receiver learns of a failure too, and then releases the rounds.
        is_broken = is_broken || writer.flush().is_err();
        writer.buffer().clear();
    }
    if !is_broken {
        _ = writer.send(handover::END, &[]);
    }
}

/// Charges this server for the memory that its predecessor still has, so that both fit in about `-m`.
struct Reservation {
    pool: Arc<Pool>,
    /// What the predecessor may hold free of charge.
    allowed_bytes: usize,
    charged_bytes: usize,
}

impl Reservation {
    fn new(shared: &Shared, frozen: &Frozen) -> Self {
        let limit = shared.pool.budget.limit();
        let larger = limit.max(frozen.limit_bytes);
        // The rest is for what clients write meanwhile, and for the segments that each shard keeps open.
        let allowed_bytes = larger - limit + larger / 32 + shared.pool.slack_bytes();
        let charged_bytes = frozen.held_bytes.saturating_sub(allowed_bytes);
        shared.pool.budget.charge(charged_bytes);
        Self { pool: Arc::clone(&shared.pool), allowed_bytes, charged_bytes }
    }

    fn lower_to(&mut self, held_bytes: usize) {
        let bytes = held_bytes.saturating_sub(self.allowed_bytes).min(self.charged_bytes);
        self.pool.budget.refund(mem::replace(&mut self.charged_bytes, bytes) - bytes);
    }
}

struct Receiver {
    context: Arc<WorkerGroup>,
    reader: Reader,
    asking: JoinHandle<Option<()>>,
    /// For each descriptor of the offer, the listener here that can serve its connections.
    listeners: Vec<Option<usize>>,
    importer: Importer,
    batch_bytes: usize,
    when_full: WhenFull,
    reservation: Reservation,
    total_items: u64,
    connections: usize,
    has_all_connections: bool,
    /// Of the connection that comes next.
    input: BytesMut,
    unsent: Vec<DetachedBytes>,
    /// The large values that unsent replies share, and one that is arriving.
    values: Vec<Arc<Body>>,
    next_value: Option<Body>,
}

impl Receiver {
    fn run(mut self) {
        let started = Instant::now();
        // A predecessor that gets no last message knows that the handover broke off.
        let outcome = self.receive().inspect_err(|_| _ = self.reader.socket().shutdown(Shutdown::Both));
        self.reservation.lower_to(0);
        self.importer.end();
        self.context.shared().pool.flash().inspect(|flash| flash.end_inheritance());
        let (warming, stored) = (&self.context.shared().warming, self.importer.total().stored);
        self.context.shared().restored_items.store(stored, Relaxed);
        let (connections, total) = (self.connections, self.total_items);
        let summary = format!("{connections} connections and {stored} of {total} items");
        match outcome {
            Ok(()) => log::info!("took over {summary} in {:.2} s", started.elapsed().as_secs_f64()),
            Err(error) => log::warn!("took over only {summary} from the predecessor: {error}"),
        }
        // A predecessor that is still sending then fails to, and looks for the last message.
        _ = self.reader.socket().shutdown(Shutdown::Read);
        warming.is_taking_over.store(false, Relaxed);
        self.asking.join().expect("a panic aborts the process");
    }

    fn receive(&mut self) -> io::Result<()> {
        self.reader.socket().set_read_timeout(Some(TIMEOUT))?;
        self.reader.socket().set_write_timeout(Some(TIMEOUT))?;
        let mut payload = Vec::new();
        loop {
            // On a busy host each batch waits for the shards to get a CPU, so it takes all that has come.
            if self.batch_bytes >= BATCH_BYTES
                || self.batch_bytes > 0 && !self.reader.becomes_readable(Duration::ZERO)
            {
                self.send_batch();
            }
            let (kind, len) = self.reader.head()?;
            self.batch_bytes += if matches!(kind, handover::ITEMS | handover::LARGE_ITEM) { len } else { 0 };
            let shared = self.context.shared();
            shared.restored_items.store(self.importer.total().stored, Relaxed);
            let is_unwanted =
                self.importer.total().was_flushed || !shared.warming.is_taking_over.load(Relaxed);
            if kind == handover::LARGE_ITEM {
                self.receive_large_item(len)?;
                continue;
            }
            self.reader.payload(len, &mut payload)?;
            let number =
                || <[u8; 8]>::try_from(&payload[..]).map(u64::from_le_bytes).map_err(|_| malformed("number"));
            match kind {
                handover::INPUT => self.input.extend_from_slice(&payload),
                handover::UNSENT => self.unsent.push(DetachedBytes::Bytes(payload.clone().into())),
                handover::VALUE => self.receive_value(&payload)?,
                handover::UNSENT_VALUE => self.refer_to_value(&Fields::decode(&payload)?)?,
                handover::CONNECTION => self.adopt(Session::decode(&payload)?)?,
                handover::ALL_CONNECTIONS => (self.has_all_connections, self.values) = (true, Vec::new()),
                handover::HELD if is_unwanted && self.has_all_connections => return Ok(()),
                handover::HELD => self.reservation.lower_to(number()? as usize),
                handover::ITEMS => self.receive_items(&payload)?,
                handover::MOVED => self.release(number()?)?,
                handover::END => return Ok(()),
                _ => return Err(malformed("frame")),
            }
        }
    }

    fn send_batch(&mut self) {
        self.importer.send();
        self.batch_bytes = 0;
    }

    fn receive_value(&mut self, piece: &[u8]) -> io::Result<()> {
        let body = self.next_value.get_or_insert_with(|| Body::new(&self.context.shared().pool, 0));
        let offset = body.len();
        if !body.grow(piece.len() / PAGE_BYTES) {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        if body.fill(offset, piece).is_empty() { Ok(()) } else { Err(malformed("value")) }
    }

    fn refer_to_value(&mut self, fields: &Fields) -> io::Result<()> {
        self.values.extend(self.next_value.take().map(Body::into_orphan));
        let (body, offset) = (self.values.get(fields.number::<usize>(1)?), fields.number::<usize>(2)?);
        let body = body.filter(|body| offset < body.len()).ok_or_else(|| malformed("reply"))?;
        self.unsent.push(DetachedBytes::Pages(Arc::clone(body), offset..body.len()));
        Ok(())
    }

    fn adopt(&mut self, session: Session) -> io::Result<()> {
        let (socket, peer) = (self.reader.descriptor()?, session.peer);
        let listener = self.listeners.get(session.listener).copied().flatten();
        let inherited = InheritedState {
            session,
            input: mem::take(&mut self.input),
            unsent: mem::take(&mut self.unsent),
        };
        // Otherwise its listener is gone or now needs TLS, so the connection closes.
        if let Some(listener) = listener {
            let arrival = AcceptedSocket { socket, listener, peer, inherited: Some(Box::new(inherited)) };
            self.context.post(self.context.shared().assign_connection(), Message::Adopt(arrival));
            self.connections += 1;
        }
        Ok(())
    }

    fn receive_items(&mut self, mut records: &[u8]) -> io::Result<()> {
        while !records.is_empty() {
            let record = item::decode_record(records).ok_or_else(|| malformed("item"))?;
            self.importer.add(&record, None, self.when_full);
            records = &records[item::record_bytes(&record)..];
        }
        Ok(())
    }

    fn receive_large_item(&mut self, len: usize) -> io::Result<()> {
        let mut start = vec![0; RECORD_HEAD_BYTES];
        self.reader.fill(&mut start)?;
        start.resize(RECORD_HEAD_BYTES + usize::from(start[0]), 0);
        self.reader.fill(&mut start[RECORD_HEAD_BYTES..])?;
        let record = item::decode_record_start(&start).filter(|record| item::record_bytes(record) == len);
        let record = record.ok_or_else(|| malformed("item"))?;
        self.importer.add_from(record, self.when_full, |piece| self.reader.fill(piece))?;
        Ok(())
    }

    fn release(&mut self, token: u64) -> io::Result<()> {
        let (shard, rounds) = ((token >> 32) as usize, token as u32 as usize);
        if shard >= self.context.shared().shards() {
            return Err(malformed("token"));
        }
        self.send_batch();
        self.importer.wait();
        self.context.post(shard, Message::Moved(rounds));
        Ok(())
    }
}
