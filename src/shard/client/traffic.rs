//! What one connection has asked and been sent: for `stats clients`, the latencies and the size of its rounds.

use std::mem;

use super::reader::ParsedRound;
use crate::base::operation::ROUND_REQUESTS_MAX;
use crate::base::tenant::Tenant;
use crate::observe::latency::RequestKind;
use crate::observe::tenant_counts::TenantEvent;
use crate::shard::context::Context;

/// The replies that a round aims for: at most this is left behind by a client that stops reading.
const ROUND_BYTES: usize = 64 << 10;
/// Rounds shrink as the buffers of a shard's stalled clients grow.
pub const BUFFERED_BYTES_TIGHT: usize = 2 << 20;
const ROUND_BYTES_WHEN_TIGHT: usize = 8 << 10;
pub const BUFFERED_BYTES_MAX: usize = 6 << 20;
const ROUND_REQUESTS_WHEN_OVER: usize = 4;
/// A guess that lets a new connection's first round have 128 requests.
const FIRST_REPLY_LEN: u16 = 512;
/// About what a round, a request and a kilobyte cost a shard, in nanoseconds. Only their ratios matter.
const ROUND_WORK: u64 = 5_000;
const REQUEST_WORK: u64 = 300;
const KILOBYTE_WORK: u64 = 400;

/// Of one connection, or of several.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub opened_micros: u64,
    pub requests: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
    /// The low bits of `requests` when the last window began, and when this one did.
    marks: [u32; 2],
}

impl Totals {
    pub fn begin_window(&mut self) {
        self.marks = [self.marks[1], self.requests as u32];
    }

    /// In this window and the last.
    pub fn recent_requests(&self) -> u32 {
        (self.requests as u32).wrapping_sub(self.marks[0])
    }

    pub fn add(&mut self, other: &Self) {
        self.opened_micros = self.opened_micros.min(other.opened_micros);
        self.requests += other.requests;
        self.bytes_in += other.bytes_in;
        self.bytes_out += other.bytes_out;
        self.marks = [0, 1].map(|window| self.marks[window].wrapping_add(other.marks[window]));
    }
}

#[derive(Default)]
pub struct Traffic {
    totals: Totals,
    rounds: u64,
    work_taken: u64,
    /// The length of a reply lately, once it has had one.
    reply_len: Option<u16>,
    /// Of the last round, until its replies have been measured.
    round_requests: u16,
    round_kinds: [u16; RequestKind::COUNT],
    round_started: u64,
    has_written: bool,
    /// Whose figures it counts for, if there are tenants.
    tenant: Option<Tenant>,
    /// Its requests, bytes in and bytes out that a tenant's figures have.
    counted: [u64; 3],
}

impl Traffic {
    pub fn new(now_micros: u64) -> Self {
        let totals = Totals { opened_micros: now_micros, ..Totals::default() };
        Self { totals, round_started: now_micros, ..Self::default() }
    }

    pub fn count_bytes(&mut self, received: usize, sent: usize) {
        self.totals.bytes_in += received as u64;
        self.totals.bytes_out += sent as u64;
    }

    #[inline]
    pub fn begin_round(&mut self, round: &ParsedRound, now_micros: u64) {
        self.rounds += 1;
        self.totals.requests += round.requests as u64;
        // An admin reply must not affect the estimate of reply length.
        self.round_requests = if round.admin.is_some() { 0 } else { round.requests as u16 };
        (self.round_kinds, self.round_started) = (round.kinds, now_micros);
        self.has_written = round.kinds[RequestKind::Set as usize] > 0;
    }

    #[inline]
    pub fn measure_replies(&mut self, len: usize) {
        if let Some(each) = (len as u32).checked_div(mem::take(&mut self.round_requests).into()) {
            let each = each.min(u16::MAX.into()) as u16;
            // Quick to rise and slow to fall, because too large a round is what costs memory.
            self.reply_len = Some(each.max(self.reply_len().midpoint(each)));
        }
    }

    /// Only the first call for a round counts.
    #[inline(always)]
    pub fn record_latency(&mut self, cx: &mut Context) {
        if let Some(tenant) = self.tenant {
            cx.tenant_counters.record_latency(tenant, &self.round_kinds, cx.now.micros - self.round_started);
        }
        cx.latency.record(mem::take(&mut self.round_kinds), cx.now.micros - self.round_started);
    }

    pub fn record_client_wait(&self, micros: u64, cx: &mut Context) {
        cx.latency.record_client_wait(micros);
        self.tenant.inspect(|&tenant| cx.tenant_counters.record_client_wait(tenant, micros));
    }

    /// Adds to its tenant's figures what they lack of its totals, and these `denials`.
    pub fn catch_up(&mut self, denials: u32, cx: &mut Context) {
        let Some(tenant) = self.tenant else { return };
        let Totals { requests, bytes_in, bytes_out, .. } = self.totals;
        let totals = [requests, bytes_in, bytes_out];
        if totals != self.counted {
            let events = [TenantEvent::Request, TenantEvent::BytesRead, TenantEvent::BytesWritten];
            for ((event, total), counted) in events.into_iter().zip(totals).zip(&mut self.counted) {
                cx.tenant_counters.add(tenant, event, total - mem::replace(counted, total));
            }
            cx.tenant_counters.add(tenant, TenantEvent::Denied, denials.into());
        }
    }

    pub fn count_for(&mut self, tenant: Tenant) {
        self.tenant = Some(tenant);
    }

    pub fn reply_len(&self) -> u16 {
        self.reply_len.unwrap_or(FIRST_REPLY_LEN)
    }

    pub fn was_answered(&self) -> bool {
        self.reply_len.is_some()
    }

    /// Whether its last round stored something.
    pub fn has_written(&self) -> bool {
        self.has_written
    }

    pub fn idle_seconds(&self, now_micros: u64) -> u64 {
        (now_micros - self.round_started) / 1_000_000
    }

    /// An estimate of what it has cost since the last call.
    pub fn take_work(&mut self) -> u64 {
        let kilobytes = (self.totals.bytes_in + self.totals.bytes_out) / 1000;
        let work = self.rounds * ROUND_WORK + self.totals.requests * REQUEST_WORK + kilobytes * KILOBYTE_WORK;
        work - mem::replace(&mut self.work_taken, work)
    }

    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    pub fn begin_window(&mut self) {
        self.totals.begin_window();
    }

    /// How many requests its next round may have, on a shard whose connections hold this much.
    #[inline]
    pub fn round_requests_max(&self, buffered_bytes: usize) -> usize {
        let bytes = match buffered_bytes {
            ..BUFFERED_BYTES_TIGHT => ROUND_BYTES,
            BUFFERED_BYTES_TIGHT..BUFFERED_BYTES_MAX => ROUND_BYTES_WHEN_TIGHT,
            _ => return ROUND_REQUESTS_WHEN_OVER,
        };
        let reply_len = usize::from(self.reply_len());
        if reply_len * ROUND_REQUESTS_MAX <= bytes { ROUND_REQUESTS_MAX } else { (bytes / reply_len).max(1) }
    }
}
