//! Commands that need every shard: the asking side, and the answering side.

use std::sync::mpsc::Sender;

use super::connection::Phase;
use super::shared::Message;
use super::{ConnectionId, Shard};
use crate::base::counters::{Counters, Event};
use crate::base::operation::Item;
use crate::observe::dump::Listing;
use crate::observe::report::{ConnectionRow, Report, ShardRow};
use crate::observe::stats;
use crate::protocol::{Answer, Dialect, Group, reply};
use crate::store::Verdict;

/// A `stats` has a report on its way from every shard, so only a few run at once.
const REPORTS_MAX: usize = 4;

#[derive(Clone)]
pub enum Task {
    /// Nothing: the answer shows that the shard has started a turn since.
    CatchUp,
    Flush(u32),
    DeletePrefix(Box<[u8]>),
    ResetStats,
    Report(Group),
    List(Listing),
}

pub enum Finding {
    Done,
    Report(Box<Report>),
    Listed(Listing, Vec<u8>),
}

pub enum Requester {
    Connection {
        shard: usize,
        id: ConnectionId,
    },
    /// A thread that is not a shard. The channel is unbounded, so a slow one delays nobody.
    Outside(Sender<Finding>),
}

pub struct Errand {
    task: Task,
    answer: Answer,
    dialect: Dialect,
    awaited: usize,
    report: Option<Box<Report>>,
}

impl Errand {
    pub fn everywhere(task: Task, answer: Answer, dialect: Dialect) -> Self {
        Self { task, answer, dialect, awaited: 0, report: None }
    }

    pub fn report(group: Group, dialect: Dialect) -> Self {
        Self::everywhere(Task::Report(group), Answer::OK, dialect)
    }

    /// Goes from shard to shard, asking for a slice whenever the client has taken the last one.
    pub fn dump(listing: Listing) -> Self {
        Self::everywhere(Task::List(listing), Answer::OK, Dialect::Text { noreply: false })
    }
}

/// A `delete_prefix` that this shard is part way through.
pub struct Purge {
    requester: Requester,
    prefix: Box<[u8]>,
    cursor: u64,
}

impl Shard {
    pub(super) fn start_errand(&mut self, id: ConnectionId, errand: Errand) {
        self.connections[id].errand = Some(Box::new(errand));
        self.continue_errand(id);
    }

    pub(super) fn continue_errand(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        connection.phase = Phase::Busy;
        let errand = connection.errand.as_mut().expect("an errand is under way");
        let is_report = matches!(errand.task, Task::Report(_));
        if is_report && self.reports_under_way == REPORTS_MAX {
            return self.postponed_reports.push_back(id);
        }
        self.reports_under_way += usize::from(is_report);
        let shards = match &errand.task {
            Task::List(listing) => listing.shard..listing.shard + 1,
            _ => 0..self.shared.shards(),
        };
        errand.awaited = shards.len();
        let task = errand.task.clone();
        for shard in shards {
            self.send(shard, Message::Task(Requester::Connection { shard: self.number, id }, task.clone()));
        }
    }

    pub(super) fn take_finding(&mut self, id: ConnectionId, finding: Finding) {
        let connection = &mut self.connections[id];
        let errand = connection.errand.as_mut().expect("findings come for errands");
        match (finding, &mut errand.report) {
            (Finding::Done, _) => {}
            (Finding::Report(report), Some(sum)) => sum.merge(*report),
            (Finding::Report(report), sum) => *sum = Some(report),
            (Finding::Listed(listing, mut lines), _) => {
                if listing.is_over(self.shared.shards()) || connection.is_deaf {
                    lines.extend(listing.ending());
                    connection.errand = None;
                } else {
                    errand.task = Task::List(listing);
                }
                return self.answer_with(id, lines);
            }
        }
        errand.awaited -= 1;
        let Some(errand) = connection.errand.take_if(|errand| errand.awaited == 0) else { return };
        let (Task::Report(group), Some(report)) = (errand.task, errand.report) else {
            return self.answer(id, errand.answer, &errand.dialect);
        };

        let bytes = match group {
            Group::Prefixes if !errand.dialect.is_binary() => report.prefixes.dump().into(),
            _ => reply::stats(
                &errand.dialect,
                stats::view(group, &report, &self.shared.describe(self.now)).pairs(),
            ),
        };
        self.answer_with(id, bytes);
        self.reports_under_way -= 1;
        if let Some(next) = self.postponed_reports.pop_front() {
            self.continue_errand(next);
        }
    }

    pub(super) fn perform(&mut self, requester: Requester, task: Task) {
        let finding = match task {
            Task::CatchUp => {
                self.read_switches();
                Finding::Done
            }
            Task::Flush(at) => {
                self.store.flush(at);
                self.copies = super::copies::Copies::new();
                Finding::Done
            }
            Task::DeletePrefix(prefix) => {
                return self.purges.push_back(Purge { requester, prefix, cursor: 0 });
            }
            Task::ResetStats => {
                self.counters = Counters::default();
                self.latency = Default::default();
                self.prefixes.clear();
                Finding::Done
            }
            Task::Report(group) => Finding::Report(Box::new(self.report(group))),
            Task::List(mut listing) => {
                let mut lines = listing.opening().to_vec();
                let next = self.store.walk(listing.cursor, |key, item| {
                    if listing.add(&mut lines, key, item, self.now) { Verdict::Keep } else { Verdict::Enough }
                });
                listing.advance(next);
                Finding::Listed(listing, lines)
            }
        };
        self.deliver(requester, finding);
    }

    fn deliver(&mut self, requester: Requester, finding: Finding) {
        match requester {
            Requester::Connection { shard, id } => self.send(shard, Message::Finding(id, finding)),
            // A requester that has given up is no fault of ours.
            Requester::Outside(channel) => _ = channel.send(finding),
        }
    }

    /// Walks one table for one `delete_prefix`.
    pub(super) fn purge_a_slice(&mut self) {
        let Some(purge) = self.purges.pop_front() else { return };
        let judge = |key: &[u8], _: &Item| {
            if key.starts_with(&purge.prefix) { Verdict::Remove } else { Verdict::Keep }
        };
        match self.store.walk(purge.cursor, judge) {
            Some(cursor) => self.purges.push_back(Purge { cursor, ..purge }),
            None => self.deliver(purge.requester, Finding::Done),
        }
    }

    /// What `group` is made from. Every report has the counters, the latencies and the holdings.
    pub fn report(&self, group: Group) -> Report {
        let counters = self.counters.clone();
        let mut report = Report {
            shards: vec![ShardRow {
                number: self.number,
                connections: self.connections.len(),
                items: self.store.items(),
                requests: counters.total(Event::Request),
                forwarded: counters.total(Event::Forwarded),
                copy_hits: counters.total(Event::CopyHit),
                operations: counters.operations(),
                bytes: 0,
            }],
            counters,
            holdings: self.store.holdings(group == Group::Sizes),
            latency: self.latency.clone(),
            buffered_bytes: self.buffered_bytes,
            ..Report::default()
        };
        report.shards[0].bytes = report.holdings.bytes();
        match group {
            Group::Prefixes => report.prefixes = self.prefixes.clone(),
            Group::HotKeys => report.hot_keys = self.hot_keys.rates(self.now.micros),
            Group::Connections => report.connections = self.connection_rows().collect(),
            _ => {}
        }
        report
    }

    fn connection_rows(&self) -> impl Iterator<Item = ConnectionRow> {
        self.connections.iter().filter_map(|(_, connection)| {
            let state = match connection.phase {
                Phase::Blocked => "conn_mwrite",
                Phase::Busy | Phase::Queued => "conn_parse_cmd",
                _ if connection.upload.is_some() => "conn_nread",
                _ => "conn_waiting",
            };
            Some(ConnectionRow {
                descriptor: connection.endpoint.descriptor,
                listener: connection.endpoint.listener?,
                peer: connection.endpoint.peer,
                state,
                idle_seconds: (self.now.micros - connection.round_started) / 1_000_000,
            })
        })
    }
}
