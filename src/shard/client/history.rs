//! The windows over which `stats clients` takes its rates, and what closed connections have asked lately.
//!
//! A client that connects for each page is in no list of open connections, however busy it is. So closed
//! ones are summed by their address, user and tenant.

use hashbrown::HashMap;

use super::connection::{Connection, State};
use super::traffic::{Totals, Traffic};
use crate::base::tenant::Tenant;
use crate::observe::clients::{ClientRow, Source};
use crate::observe::peer::Peer;

/// A rate is taken over this long, or up to twice that.
const WINDOW_MICROS: u64 = 5_000_000;
/// How long a source stays after its last connection.
const KEPT_MICROS: u64 = 60_000_000;
/// With this many, only the busier half stays.
const SOURCES_MAX: usize = 128;

struct Closed {
    peer: Peer,
    totals: Totals,
    connections: u64,
    closed_micros: u64,
}

#[derive(Default)]
pub struct ClientHistory {
    /// When the last window began, and this one.
    window_starts: [u64; 2],
    closed: HashMap<Source, Closed>,
}

impl ClientHistory {
    pub fn note_closed(&mut self, peer: &Peer, traffic: &Traffic, now_micros: u64) {
        let totals = traffic.totals();
        if totals.requests == 0 {
            return;
        } else if self.closed.len() == SOURCES_MAX {
            let mut ranking: Vec<_> = self.closed.drain().collect();
            ranking.sort_unstable_by_key(|(_, it)| (it.totals.recent_requests(), it.closed_micros));
            self.closed.extend(ranking.into_iter().skip(SOURCES_MAX / 2));
        }
        let add = |sum: &mut Closed| {
            sum.totals.add(totals);
            (sum.connections, sum.closed_micros) = (sum.connections + 1, now_micros);
        };
        let first =
            || Closed { peer: peer.clone(), totals: *totals, connections: 1, closed_micros: now_micros };
        self.closed.entry(Source::of(peer)).and_modify(add).or_insert_with(first);
    }

    pub fn forget(&mut self, tenant: Tenant) {
        self.closed.retain(|_, it| it.peer.tenant != tenant);
    }

    /// Call it once a second. True if a window begins, as it then must for each connection.
    pub fn age(&mut self, now_micros: u64) -> bool {
        let is_due = now_micros >= self.window_starts[1] + WINDOW_MICROS;
        if is_due {
            self.window_starts = [self.window_starts[1], now_micros];
            self.closed.retain(|_, it| now_micros < it.closed_micros + KEPT_MICROS);
            self.closed.values_mut().for_each(|it| it.totals.begin_window());
        }
        is_due
    }

    /// `None` for a connection that has closed, and so counts among the `closed_rows`.
    pub fn open_row(&self, peer: &Peer, connection: &Connection, now_micros: u64) -> Option<ClientRow> {
        (peer.listener.is_some() && connection.state() != State::Closed).then(|| ClientRow {
            unsent_bytes: connection.backlog.len(),
            ..self.row(peer, connection.traffic.totals(), now_micros)
        })
    }

    fn row(&self, peer: &Peer, totals: &Totals, now_micros: u64) -> ClientRow {
        let Totals { opened_micros, requests, bytes_in, bytes_out, .. } = *totals;
        let seconds = (now_micros - self.window_starts[0].max(opened_micros)) as f64 / 1e6;
        ClientRow {
            peer: peer.clone(),
            closed_connections: 0,
            age_seconds: (now_micros - opened_micros) / 1_000_000,
            requests,
            rate: f64::from(totals.recent_requests()) / seconds.max(1.0),
            bytes_in,
            bytes_out,
            unsent_bytes: 0,
        }
    }

    pub fn closed_rows(&self, now_micros: u64) -> impl Iterator<Item = ClientRow> {
        let row = move |it: &Closed| ClientRow {
            closed_connections: it.connections,
            ..self.row(&it.peer, &it.totals, now_micros)
        };
        self.closed.values().map(row)
    }
}
