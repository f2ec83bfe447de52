//! The clients that `stats clients` shows: the most backed-up, and then the busiest.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use super::peer::Peer;
use crate::access::Role;
use crate::base::tenant::Tenant;

/// Of each of the two kinds.
const CLIENTS_SHOWN: usize = 20;

/// What the connections of one client have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Source(Option<IpAddr>, Option<Arc<str>>, Tenant, Role);

impl Source {
    pub fn of(peer: &Peer) -> Self {
        Self(peer.address.map(|address| address.ip()), peer.shared_user(), peer.tenant, peer.role)
    }
}

/// An open connection, or the sum of a source's closed ones.
pub struct ClientRow {
    pub peer: Peer,
    pub closed_connections: u64,
    pub age_seconds: u64,
    pub requests: u64,
    /// Requests a second, lately.
    pub rate: f64,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub unsent_bytes: usize,
}

#[derive(Default)]
pub struct Ranking {
    /// It stays short, however many are added.
    open: Vec<ClientRow>,
    closed: BTreeMap<Source, ClientRow>,
}

impl Ranking {
    pub fn rows(&self) -> Vec<&ClientRow> {
        let mut rows: Vec<_> = self.open.iter().chain(self.closed.values()).collect();
        trim(&mut rows, |row| row);
        rows
    }

    pub fn add(&mut self, rows: impl IntoIterator<Item = ClientRow>) {
        for row in rows {
            if row.closed_connections == 0 {
                self.open.push(row);
            } else if let Some(sum) = self.closed.get_mut(&Source::of(&row.peer)) {
                sum.closed_connections += row.closed_connections;
                sum.age_seconds = sum.age_seconds.max(row.age_seconds);
                sum.requests += row.requests;
                sum.rate += row.rate;
                sum.bytes_in += row.bytes_in;
                sum.bytes_out += row.bytes_out;
            } else {
                self.closed.insert(Source::of(&row.peer), row);
            }
            if self.open.len() == 16 * CLIENTS_SHOWN {
                trim(&mut self.open, |row| row);
            }
        }
        trim(&mut self.open, |row| row);
    }

    pub fn merge(&mut self, other: Self) {
        self.add(other.open.into_iter().chain(other.closed.into_values()));
    }
}

fn trim<T>(rows: &mut Vec<T>, row: impl Fn(&T) -> &ClientRow) {
    rows.sort_unstable_by_key(|it| std::cmp::Reverse(row(it).unsent_bytes));
    let backed_up = rows.partition_point(|it| row(it).unsent_bytes > 0).min(CLIENTS_SHOWN);
    rows[backed_up..].sort_unstable_by(|first, second| {
        let (first, second) = (row(first), row(second));
        second.rate.total_cmp(&first.rate).then(second.requests.cmp(&first.requests))
    });
    rows.truncate(backed_up + CLIENTS_SHOWN);
}
