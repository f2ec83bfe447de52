//! The successor's part: it receives connections and items while its shards serve.

use std::ops::DerefMut;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::{io, mem};

use bytes::BytesMut;

use super::detached::{DetachedBytes, InheritedState};
use crate::base::operation::PAGE_BYTES;
use crate::base::tenant::STORED_KEY_BYTES_MAX;
use crate::config::Config;
use crate::store::{Body, Store};
use crate::transfer::formats::frame::{self, malformed};
use crate::transfer::formats::handover::{self, ConnectionState, Frozen, UnsentValue};
use crate::transfer::frozen;
use crate::transfer::intake::{Delivery, Rule};
use crate::transfer::key_map::KeyMap;
use crate::transfer::link::{Link, SECOND_MICROS};
use crate::transfer::sink::Sink;
use crate::transfer::warming::Warming;

/// Clients wait for a predecessor that has stalled, so its items are then given up.
const TIMEOUT_MICROS: u64 = 5 * SECOND_MICROS;

/// Keys to ask the predecessor for. Once their items are in, the shard's oldest `rounds` may run.
///
/// The driver sends these apart from the [`Taker`], or each process could wait for the other to read.
pub struct Wanted {
    pub shard: usize,
    pub rounds: usize,
    pub keys: Vec<u8>,
}

impl Wanted {
    /// `map` is that of the [`Taker`].
    pub fn put(&self, frames: &mut Vec<u8>, map: &KeyMap) {
        let token = (self.shard as u64) << 32 | self.rounds as u64;
        let (mut payload, buffer) = (token.to_le_bytes().to_vec(), &mut [0; STORED_KEY_BYTES_MAX]);
        for key in handover::keys(&self.keys) {
            map.outward(key, buffer).inspect(|key| handover::put_key(&mut payload, key));
        }
        frame::put(frames, handover::WANTED, &payload);
    }
}

/// What learning dictionaries takes, with the values that wait for them, while the predecessor still has its own.
const COMPRESSION_BYTES: usize = 4 << 20;

pub struct Taker {
    link: Link,
    sink: Sink<'static>,
    warming: Arc<Warming>,
    rule: Rule,
    /// What the predecessor may hold free of charge. This server pays for the rest, so that both fit in about `-m`.
    allowed_bytes: usize,
    charged_bytes: usize,
    /// Of the connection that comes next.
    input: BytesMut,
    unsent: Vec<DetachedBytes>,
    /// The large values that unsent replies share, and one that is arriving.
    values: Vec<Arc<Body>>,
    next_value: Option<Body>,
}

impl Taker {
    /// Call it before any client is served.
    pub fn begin(
        mut link: Link,
        frozen: &Frozen,
        mut stores: Vec<impl DerefMut<Target = Store>>,
        mut sink: Sink<'static>,
        (config, warming): (&Config, &Arc<Warming>),
    ) -> Self {
        sink.keys = KeyMap::new(&frozen.tenants, &sink.pool);
        let (second, pool) = (sink.now().seconds, &sink.pool);
        frozen::log_lost_tenants(frozen, &sink.keys);
        frozen::inherit_flushes(pool, frozen, 0, second);
        let rule = frozen::inherit(&mut stores, config, frozen);
        let (limit, larger) = (pool.budget.limit(), pool.budget.limit().max(frozen.limit_bytes));
        // The rest is for what clients write meanwhile, and for the segments that each shard keeps open.
        let mut allowed_bytes = larger - limit + larger / 32 + pool.slack_bytes();
        if config.compression && frozen.saved_bytes > limit.saturating_sub(frozen.held_bytes) as u64 {
            pool.backlog.expect_excess(true);
            allowed_bytes += COMPRESSION_BYTES;
        }
        let charged_bytes = frozen.held_bytes.saturating_sub(allowed_bytes);
        pool.budget.charge(charged_bytes);
        warming.is_taking_over.store(true, Relaxed);
        link.limit_silence(|| TIMEOUT_MICROS);
        let warming = Arc::clone(warming);
        let (input, unsent, values, next_value) = Default::default();
        Self { link, sink, warming, rule, allowed_bytes, charged_bytes, input, unsent, values, next_value }
    }

    pub fn keys(&self) -> KeyMap {
        self.sink.keys.clone()
    }

    /// Returns once no more will come, and the shards have been told. It gives up on the rest if somebody
    /// clears `is_taking_over`. `on_failure` is called while the shards still wait.
    pub async fn run(
        mut self,
        adopt: impl FnMut(OwnedFd, InheritedState),
        on_failure: impl FnOnce(),
    ) -> io::Result<()> {
        let outcome = self.receive(adopt).await.inspect_err(|_| on_failure());
        self.warming.is_takeover_broken.store(outcome.is_err(), Relaxed);
        self.lower_charge(0);
        self.sink.store_all().await;
        self.sink.pool.flash().inspect(|flash| flash.end_inheritance());
        self.warming.restored_items.store(self.sink.total.stored, Relaxed);
        self.sink.pool.backlog.expect_excess(false);
        self.warming.is_taking_over.store(false, Release);
        self.sink.tell_all(|| Delivery::EndOfHandover);
        outcome
    }

    async fn receive(&mut self, mut adopt: impl FnMut(OwnedFd, InheritedState)) -> io::Result<()> {
        let (mut payload, mut has_all_connections) = (Vec::new(), false);
        loop {
            // On a busy host each batch waits for the shards to get a CPU, so it takes all that has come.
            if self.sink.has_unsent() && !self.link.has_input().await {
                self.sink.send().await;
            }
            let (kind, len) = self.link.head().await?;
            if matches!(kind, handover::ITEMS | handover::LARGE_ITEM) {
                self.sink.add_records(&mut self.link, len, self.rule, |_| {}).await?;
                self.warming.restored_items.store(self.sink.total.stored, Relaxed);
                continue;
            }
            self.link.payload(len, &mut payload).await?;
            let number =
                || <[u8; 8]>::try_from(&payload[..]).map(u64::from_le_bytes).map_err(|_| malformed("number"));
            match kind {
                handover::INPUT => self.input.extend_from_slice(&payload),
                handover::UNSENT => self.unsent.push(DetachedBytes::Bytes(payload.clone().into())),
                handover::VALUE => self.receive_value(&payload)?,
                handover::UNSENT_VALUE => self.refer_to_value(UnsentValue::decode(&payload)?)?,
                handover::CONNECTION => {
                    let (input, unsent) = (mem::take(&mut self.input), mem::take(&mut self.unsent));
                    let session = ConnectionState::decode(&payload)?;
                    adopt(self.link.descriptor()?, InheritedState { session, input, unsent });
                }
                handover::ALL_CONNECTIONS => (has_all_connections, self.values) = (true, Vec::new()),
                handover::HELD if has_all_connections && self.wants_no_more() => return Ok(()),
                handover::HELD => self.lower_charge(number()? as usize),
                handover::MOVED => self.release(number()?).await?,
                handover::END => return Ok(()),
                _ => return Err(malformed("frame")),
            }
        }
    }

    fn wants_no_more(&mut self) -> bool {
        self.sink.was_flushed() || !self.warming.is_taking_over.load(Relaxed)
    }

    fn lower_charge(&mut self, held_bytes: usize) {
        let bytes = held_bytes.saturating_sub(self.allowed_bytes).min(self.charged_bytes);
        self.sink.pool.budget.refund(mem::replace(&mut self.charged_bytes, bytes) - bytes);
    }

    fn receive_value(&mut self, piece: &[u8]) -> io::Result<()> {
        let body = self.next_value.get_or_insert_with(|| Body::new(&self.sink.pool, 0));
        let offset = body.len();
        if !body.grow(piece.len() / PAGE_BYTES) {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        if body.fill(offset, piece).is_empty() { Ok(()) } else { Err(malformed("value")) }
    }

    fn refer_to_value(&mut self, UnsentValue { number, offset }: UnsentValue) -> io::Result<()> {
        self.values.extend(self.next_value.take().map(Body::into_orphan));
        let body =
            self.values.get(number).filter(|body| offset < body.len()).ok_or_else(|| malformed("reply"))?;
        self.unsent.push(DetachedBytes::Pages(Arc::clone(body), offset..body.len()));
        Ok(())
    }

    async fn release(&mut self, token: u64) -> io::Result<()> {
        let (shard, rounds) = ((token >> 32) as usize, token as u32 as usize);
        if shard >= self.sink.pool.budget.partitions() {
            return Err(malformed("token"));
        }
        self.sink.store_all().await;
        self.sink.tell(shard, Delivery::Moved(rounds));
        Ok(())
    }
}
