//! Admits transfers to their share of memory, and takes it back from those that stall.
//!
//! An upload or a long line is admitted whole, so an admitted one can always finish. Only a client's
//! own silence counts as stalling, and only while somebody else needs what it holds.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;

use super::connection::{Connection, Phase};
use super::output::Piece;
use super::round::BUFFERED_BYTES_MAX;
use super::{ConnectionId, Shard};
use crate::base::counters::Event;
use crate::protocol::KEY_LINE_BYTES_MAX;
use crate::store::Pool;

const PATROL_INTERVAL_MICROS: u64 = 20_000;
const ADMISSION_RETRY_MICROS: u64 = 1_000;
pub const MEMORY_RETRY_MICROS: u64 = 100;

/// When a shard's buffers are over their limit, readers that hold this much this long are closed.
const HOARD_BYTES: usize = 32 << 10;
const HOARD_MICROS: u64 = 1_000_000;

pub struct Admission {
    pool: Arc<Pool>,
    bytes: usize,
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.pool.transit.leave(self.bytes);
    }
}

#[derive(Default)]
pub struct Patrol {
    /// Connections that hold an admission or a backlog, or did lately.
    watched: BTreeSet<ConnectionId>,
    next_round_at: u64,
    applicants: VecDeque<ConnectionId>,
    /// Admissions go to the oldest and the likeliest applicant in turn. The oldest so that nobody
    /// starves, the likeliest so that a crowd of silent ones does not hold up everybody else.
    serves_oldest: bool,
    /// This shard's place among those that have applicants.
    ticket: Option<u64>,
    short_of_memory: Vec<ConnectionId>,
}

impl Patrol {
    pub fn watch(&mut self, id: ConnectionId) {
        self.watched.insert(id);
    }

    pub fn unwatch(&mut self, id: ConnectionId) {
        self.watched.remove(&id);
    }

    pub fn note_short_of_memory(&mut self, id: ConnectionId) {
        self.short_of_memory.push(id);
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.watched.is_empty() && self.applicants.is_empty() && self.short_of_memory.is_empty()
    }

    pub fn sleep_micros_max(&self) -> u64 {
        if !self.short_of_memory.is_empty() {
            MEMORY_RETRY_MICROS
        } else if !self.applicants.is_empty() {
            ADMISSION_RETRY_MICROS
        } else if !self.watched.is_empty() {
            PATROL_INTERVAL_MICROS
        } else {
            u64::MAX
        }
    }
}

/// The bytes that a connection must be admitted for before it can go on.
fn need_of(connection: &Connection) -> Option<usize> {
    match &connection.upload {
        Some(upload) => (!upload.is_refused()).then_some(upload.value_len),
        None => (connection.parser.is_in_long_line() && !connection.is_closing).then_some(KEY_LINE_BYTES_MAX),
    }
}

impl Shard {
    /// Returns the bytes admitted.
    pub(super) fn try_admit(&mut self, id: ConnectionId) -> Option<usize> {
        let (connection, pool) = (&mut self.connections[id], &self.shared.pool);
        let bytes = need_of(connection).expect("an applicant needs something");
        // Long lines leave room for uploads, or a few slow ones would block every large set.
        let quarters = if connection.upload.is_some() { 4 } else { 3 };
        pool.transit.try_admit(bytes, pool.transit_share() / 4 * quarters).then(|| {
            connection.admission = Some(Admission { pool: Arc::clone(pool), bytes });
            connection.last_progress = self.now.micros;
            bytes
        })
    }

    /// Returns an admission that is no longer needed, or makes an idle connection wait for one.
    pub(super) fn review_admission(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        if need_of(connection).is_none() {
            // A long line keeps its admission until its last key has run.
            if connection.admission.is_some()
                && (connection.is_closing || !connection.parser.is_between_keys())
            {
                connection.admission = None;
                connection.unparsed = connection.unparsed[..].into();
            }
        } else if connection.phase == Phase::Idle {
            if connection.admission.is_some() {
                if self.patrol.short_of_memory.contains(&id) {
                    connection.phase = Phase::Waiting;
                }
            } else if self.try_admit(id).is_none() {
                self.connections[id].phase = Phase::Waiting;
                self.shared.pool.transit.start_waiting(self.now.micros);
                self.patrol.applicants.push_back(id);
            }
        }
    }

    fn resume(&mut self, id: ConnectionId) {
        if let Some(connection) = self.connections.get_mut(id).filter(|found| found.phase == Phase::Waiting) {
            connection.phase = Phase::Idle;
            self.settle(id);
        }
    }

    pub(super) fn run_patrol(&mut self) {
        if self.now.micros >= self.patrol.next_round_at {
            self.patrol.next_round_at = self.now.micros + PATROL_INTERVAL_MICROS;
            for id in mem::take(&mut self.patrol.watched) {
                self.check_on(id);
            }
        }
        if self.shared.pool.budget.has_room(0) || !self.shared.pool.budget.can_any_free_memory() {
            for id in mem::take(&mut self.patrol.short_of_memory) {
                // Without an admission it is an applicant by now, for a later transfer.
                if self.connections.get(id).is_some_and(|connection| connection.admission.is_some()) {
                    self.resume(id);
                }
            }
        }
        if !self.patrol.applicants.is_empty() {
            self.admit_applicants();
        }
    }

    /// When it is this shard's turn, admits at least one, and no more once it has an eighth of the share.
    fn admit_applicants(&mut self) {
        let pool = &self.shared.pool;
        let ticket = *self.patrol.ticket.get_or_insert_with(|| pool.transit.take_ticket());
        if !pool.transit.serves(ticket) {
            return;
        }
        let (mut admitted_bytes, enough_bytes) = (0, pool.transit_share() / 8);
        while admitted_bytes < enough_bytes && !self.patrol.applicants.is_empty() {
            let place = if self.patrol.serves_oldest { 0 } else { self.likeliest_applicant() };
            let id = self.patrol.applicants[place];
            let Some(bytes) = self.try_admit(id) else { break };
            admitted_bytes += bytes;
            self.patrol.applicants.remove(place);
            self.patrol.serves_oldest = !self.patrol.serves_oldest;
            self.shared.pool.transit.stop_waiting();
            self.resume(id);
        }
        if admitted_bytes > 0 {
            let transit = &self.shared.pool.transit;
            self.patrol.ticket = (!self.patrol.applicants.is_empty()).then(|| transit.take_ticket());
            transit.serve_next();
        }
    }

    /// The newest of those that have finished a request before, or else the newest of all.
    fn likeliest_applicant(&self) -> usize {
        let applicants = &self.patrol.applicants;
        applicants.iter().rposition(|&id| self.connections[id].was_answered).unwrap_or(applicants.len() - 1)
    }

    fn check_on(&mut self, id: ConnectionId) {
        let (connection, pool, now) = (&mut self.connections[id], &self.shared.pool, self.now.micros);
        let has_outlasted =
            |patience: Option<u64>| patience.is_some_and(|micros| connection.last_progress + micros <= now);
        let is_in_the_way =
            connection.admission.is_some() && has_outlasted(pool.transit.patience_micros(now));
        let is_stalled = match connection.phase {
            Phase::Idle => is_in_the_way,
            Phase::Blocked => {
                let is_orphan = |piece: &Piece| matches!(piece, Piece::Body(body, _) if body.is_orphan());
                let is_hoarding =
                    self.buffered_bytes >= BUFFERED_BYTES_MAX && connection.buffered_bytes > HOARD_BYTES;
                is_in_the_way
                    || has_outlasted(is_hoarding.then_some(HOARD_MICROS))
                    || has_outlasted(pool.transit.patience_with_orphans_micros(now, pool.transit_share()))
                        && connection.backlog.iter().any(is_orphan)
            }
            _ => false,
        };
        connection.is_patrolled = connection.admission.is_some() || !connection.backlog.is_empty();
        if connection.is_patrolled {
            self.patrol.watch(id);
        }
        if is_stalled {
            log::debug!("connection {}: dropping a stalled transfer", connection.endpoint.descriptor);
            self.counters.count(Event::StalledDrop);
            match connection.upload.as_mut().filter(|_| is_in_the_way) {
                Some(upload) => {
                    upload.refuse();
                    connection.is_hungry = false;
                    self.settle(id);
                }
                None => self.close(id),
            }
        }
    }

    pub(super) fn close_idle_connections(&mut self) {
        let Some(timeout) = self.shared.config.idle_timeout else { return };
        let cutoff = self.now.micros.saturating_sub(timeout.as_micros() as u64);
        let is_idle = |connection: &Connection| {
            connection.phase == Phase::Idle && connection.round_started.max(connection.last_progress) < cutoff
        };
        let idle: Vec<_> =
            self.connections.iter().filter(|(_, connection)| is_idle(connection)).map(|(id, _)| id).collect();
        self.counters.add(Event::IdleKicked, idle.len());
        idle.into_iter().for_each(|id| self.close(id));
    }
}
