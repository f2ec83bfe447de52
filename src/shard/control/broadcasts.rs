//! The asking side of commands that need every shard: it sends the tasks and gathers the results.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use slab::Slab;

use crate::base::following::Opening;
use crate::base::tenant::Tenant;
use crate::observe::audit::AuditedAction;
use crate::observe::peer::Peer;
use crate::observe::report::Report;
use crate::observe::tenant_counts::TenantEvent;
use crate::observe::{escape, stats};
use crate::protocol::{Answer, ClientName, Dialect, Group, reply};
use crate::shard::client::Reply;
use crate::shard::context::{ConnectionId, Context};
use crate::shard::message::{Message, Requester, Task, TaskResult};
use crate::shard::shared::Shared;
use crate::transfer::feed::{FeedSlice, Subscription};

/// A `stats` has a report on its way from every shard, so a shard runs only a few at once.
const REPORTS_MAX: usize = 4;
/// The prefixes that all shards together may be deleting. More wait, each with its connection.
const PURGES_MAX: usize = 4096;

struct Broadcast {
    /// `None` once it has closed.
    connection: Option<ConnectionId>,
    peer: Peer,
    task: Task,
    /// The reply, unless the results make one.
    answer: Answer,
    dialect: Dialect,
    awaited: usize,
    removed: u64,
    /// The migrations that had ended when it was sent.
    arrivals: u64,
    report: Option<Box<Report>>,
    slices: Vec<FeedSlice>,
}

/// Bounds the broadcasts of one kind that are under way.
struct Limit {
    room: usize,
    postponed: VecDeque<usize>,
}

pub struct Broadcasts {
    shard: usize,
    all: Slab<Broadcast>,
    by_connection: BTreeMap<ConnectionId, usize>,
    /// The connections that have opened a feed, each with the tenant that it had then.
    followers: BTreeMap<ConnectionId, (Arc<Subscription>, Tenant)>,
    reports: Limit,
    purges: Limit,
}

impl Broadcasts {
    pub fn new(shard: usize, shards: usize) -> Self {
        let limit = |room| Limit { room, postponed: VecDeque::new() };
        let (reports, purges) = (limit(REPORTS_MAX), limit(PURGES_MAX / shards));
        Self {
            shard,
            all: Slab::new(),
            by_connection: BTreeMap::new(),
            followers: BTreeMap::new(),
            reports,
            purges,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.all.is_empty()
    }

    pub fn awaits_results(&self) -> bool {
        self.all.iter().any(|(_, broadcast)| broadcast.awaited > 0)
    }

    pub fn is_listing(&self) -> bool {
        self.all.iter().any(|(_, broadcast)| matches!(broadcast.task, Task::List(_)))
    }

    pub fn is_purging(&self) -> bool {
        self.all.iter().any(|(_, broadcast)| matches!(broadcast.task, Task::DeletePrefix(_)))
    }

    pub(super) fn shard(&self) -> usize {
        self.shard
    }

    fn limit_of(&mut self, task: &Task) -> Option<&mut Limit> {
        match task {
            Task::Report(..) => Some(&mut self.reports),
            Task::DeletePrefix(_) => Some(&mut self.purges),
            _ => None,
        }
    }

    pub(super) fn start(
        &mut self,
        connection: ConnectionId,
        task: Task,
        (answer, dialect): (Answer, Dialect),
        shared: &Shared,
        cx: &mut Context,
    ) -> Reply {
        let number = self.all.insert(Broadcast {
            connection: Some(connection),
            peer: cx.peers[connection].clone(),
            task: task.clone(),
            answer,
            dialect,
            awaited: 0,
            removed: 0,
            arrivals: 0,
            report: None,
            slices: Vec::new(),
        });
        self.by_connection.insert(connection, number);
        match self.limit_of(&task) {
            Some(Limit { room: 0, postponed }) => {
                postponed.push_back(number);
                return Reply::Later;
            }
            Some(limit) => limit.room -= 1,
            None => {}
        }
        self.send(number, shared, cx);
        let is_silent_purge =
            matches!((task, dialect), (Task::DeletePrefix(_), Dialect::Text { noreply: true }));
        if is_silent_purge { Reply::Never } else { Reply::Later }
    }

    pub fn followers(&self) -> Vec<ConnectionId> {
        self.followers.keys().copied().collect()
    }

    pub fn is_follower(&self, id: ConnectionId) -> bool {
        self.followers.contains_key(&id)
    }

    /// `None` unless the connection is a follower.
    pub(super) fn own_tenant(&self, id: ConnectionId) -> Option<Tenant> {
        self.followers.get(&id).map(|follower| follower.1)
    }

    /// Makes a connection a follower. An `Err` is the reply that refuses.
    pub(super) fn open_feed(
        &mut self,
        id: ConnectionId,
        opening: Opening,
        shared: &Shared,
        cx: &mut Context,
    ) -> Result<Reply, &'static str> {
        self.followers.remove(&id).inspect(|(_, own)| cx.peers[id].tenant = *own);
        let subscription =
            shared.followers.subscribe(opening, shared.warming.source(), &shared.pool, cx.now.seconds)?;
        self.followers.insert(id, (Arc::clone(&subscription), cx.peers[id].tenant));
        Ok(self.start(id, Task::OpenFeed(subscription), (Answer::OK, Dialect::TEXT), shared, cx))
    }

    pub(super) fn feed(
        &mut self,
        id: ConnectionId,
        scan_bytes: usize,
        shared: &Shared,
        cx: &mut Context,
    ) -> Reply {
        match shared.followers.request(
            self.followers.get(&id).map(|it| &it.0),
            scan_bytes,
            &shared.warming,
            cx.now,
        ) {
            Ok(request) => self.start(id, Task::Feed(request), (Answer::OK, Dialect::TEXT), shared, cx),
            Err(reply) => Reply::Pieces(reply),
        }
    }

    /// Asks for the next slice of a connection's listing.
    pub fn resume(&mut self, connection: ConnectionId, shared: &Shared, cx: &mut Context) {
        self.send(self.by_connection[&connection], shared, cx);
    }

    /// A listing goes from shard to shard, and any other task to all at once.
    fn send(&mut self, number: usize, shared: &Shared, cx: &mut Context) {
        let broadcast = &mut self.all[number];
        let shards = match &broadcast.task {
            Task::List(listing) => listing.shard..listing.shard + 1,
            _ => 0..shared.shards(),
        };
        (broadcast.awaited, broadcast.arrivals) = (shards.len(), shared.balance.arrivals());
        for shard in shards {
            let requester = Requester::Shard { shard: self.shard, broadcast: number };
            shared.send(shard, Message::Task(requester, broadcast.task.clone()), cx);
        }
    }

    /// For a connection that has closed. A listing ends with it, and a `delete_prefix` goes on.
    pub fn forget(&mut self, connection: ConnectionId) {
        self.followers.remove(&connection);
        let Some(number) = self.by_connection.remove(&connection) else { return };
        self.all[number].connection = None;
        if self.all[number].awaited == 0 {
            self.all.remove(number);
        }
    }

    /// Returns a connection's reply, or the next part of it, if this result completes that.
    pub fn take_result(
        &mut self,
        number: usize,
        result: TaskResult,
        is_broken: impl Fn(ConnectionId) -> bool,
        shared: &Shared,
        cx: &mut Context,
    ) -> Option<(ConnectionId, Reply)> {
        let (broadcast, mut last_lines) = (&mut self.all[number], None);
        broadcast.awaited -= 1;
        match (result, &mut broadcast.report) {
            (TaskResult::Done, _) => {}
            (TaskResult::Removed(count), _) => broadcast.removed += count,
            (TaskResult::Report(report), Some(sum)) => sum.merge(*report),
            (TaskResult::Report(report), sum) => *sum = Some(report),
            (TaskResult::FeedSlice(slice), _) => broadcast.slices.push(slice),
            (TaskResult::Listed(listing, mut lines), _) => {
                let connection =
                    broadcast.connection.expect("a connection stays open while it awaits a slice");
                if !listing.is_over(shared.shards()) && !is_broken(connection) {
                    broadcast.task = Task::List(listing);
                    return Some((connection, Reply::Part(lines)));
                }
                lines.extend(listing.ending());
                last_lines = Some(lines);
            }
        }
        if broadcast.awaited > 0 {
            return None;
        }
        let seeks_connections = match broadcast.task {
            Task::CloseClient(..) => broadcast.removed == 0,
            Task::Report(group, _) => matches!(group, Group::Connections | Group::Clients),
            _ => false,
        };
        if seeks_connections && shared.balance.has_moved_since(broadcast.arrivals) {
            // One may have been between two shards, or on both in turn.
            broadcast.report = None;
            self.send(number, shared, cx);
            return None;
        }
        let Broadcast { connection, peer, task, answer, dialect, report, removed, slices, .. } =
            self.all.remove(number);
        if let Some(limit) = self.limit_of(&task) {
            match limit.postponed.pop_front() {
                Some(next) => self.send(next, shared, cx),
                None => limit.room += 1,
            }
        }
        log_removal(&task, removed, &peer, shared);
        if let Task::DeletePrefix(prefix) = &task {
            if shared.tenancy.is_some() {
                cx.tenant_counters.add(peer.tenant, TenantEvent::PrefixDeleted, removed);
            }
            shared.followers.note_deleted(prefix, 0);
        }
        // Also if the connection has closed, since the follower may resume.
        let feed = match &task {
            Task::Feed(request) => Some(shared.followers.answer(request, slices, &shared.pool)),
            _ => None,
        };
        self.by_connection.remove(&connection?);
        if let Some(feed) = feed {
            return Some((connection?, Reply::Pieces(feed)));
        }
        if let Task::Watch(watcher) = task {
            return Some((connection?, Reply::Watch(watcher)));
        }
        let bytes = last_lines.unwrap_or_else(|| match (task, report) {
            (Task::Report(Group::Detail, _), Some(report)) if !dialect.is_binary() => {
                report.detail.dump().into()
            }
            (Task::Report(group, viewer), Some(report)) => {
                let server = shared.describe(viewer.tenant, cx.now);
                reply::stats(&dialect, stats::view_for(viewer, group, &report, &server).pairs())
            }
            (Task::OpenFeed(subscription), _) => subscription.acceptance.clone().into(),
            (Task::CloseClient(..), _) if removed == 0 => {
                reply::answer_bytes(&Answer::line("NOT_FOUND"), &dialect)
            }
            _ => reply::answer_bytes(&answer, &dialect),
        });
        Some((connection?, Reply::Whole(bytes)))
    }
}

/// For the log. It is empty without tenants.
pub(super) fn of_tenant(tenant: Tenant, shared: &Shared) -> String {
    shared.tenant(tenant).map_or(String::new(), |tenant| format!(" of the tenant {}", tenant.name))
}

fn log_removal(task: &Task, removed: u64, peer: &Peer, shared: &Shared) {
    let (action, outcome) = match task {
        Task::DeletePrefix(prefix) => {
            let (owner, prefix) = (of_tenant(peer.tenant, shared), escape(shared.pool.client_key(prefix)));
            (AuditedAction::DeletePrefix, format!("removed {removed} items{owner} under {prefix}"))
        }
        Task::CloseClient(..) if removed == 0 => return,
        Task::CloseClient(ClientName::Address(address), _) => {
            (AuditedAction::CloseClient, format!("closed {address}"))
        }
        Task::CloseClient(ClientName::Descriptor(number), _) => {
            (AuditedAction::CloseClient, format!("closed connection {number}"))
        }
        _ => return,
    };
    shared.audit.log(action, peer, outcome);
}
