//! The connections that `stats clients` shows: the most backed-up, and then the busiest.

use super::peer::Peer;

/// Of each of the two kinds.
const CLIENTS_SHOWN: usize = 20;

pub struct ClientRow {
    pub peer: Peer,
    pub age_seconds: u64,
    pub requests: u64,
    /// Requests a second, lately.
    pub rate: f64,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub unsent_bytes: usize,
}

/// It stays short, however many are added.
#[derive(Default)]
pub struct Ranking(Vec<ClientRow>);

impl Ranking {
    pub fn rows(&self) -> &[ClientRow] {
        &self.0
    }

    pub fn add(&mut self, rows: impl IntoIterator<Item = ClientRow>) {
        for row in rows {
            self.0.push(row);
            if self.0.len() == 16 * CLIENTS_SHOWN {
                self.trim();
            }
        }
        self.trim();
    }

    pub fn merge(&mut self, other: Self) {
        self.add(other.0);
    }

    fn trim(&mut self) {
        self.0.sort_unstable_by_key(|row| std::cmp::Reverse(row.unsent_bytes));
        let backed_up = self.0.partition_point(|row| row.unsent_bytes > 0).min(CLIENTS_SHOWN);
        self.0[backed_up..].sort_unstable_by(|first, second| {
            second.rate.total_cmp(&first.rate).then(second.requests.cmp(&first.requests))
        });
        self.0.truncate(backed_up + CLIENTS_SHOWN);
    }
}
