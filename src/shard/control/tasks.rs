//! The answering side of commands that need every shard.
//!
//! A task enters the shard's partition only for what it needs there, a short slice at a time.

use std::collections::VecDeque;
use std::sync::Arc;

use super::dumps::Dump;
use super::purges::Purges;
use super::report::{Inventory, report, tenant_figures};
use super::surveys::Surveys;
use crate::base::counters::Event;
use crate::observe::peer::{CloseReason, Peer, Viewer};
use crate::observe::report::Report;
use crate::observe::usage::Grouping;
use crate::protocol::{ClientName, Group};
use crate::shard::client::Clients;
use crate::shard::context::Context;
use crate::shard::message::{Message, Requester, Task, TaskResult};
use crate::shard::route::{OwnPartition, SLICES_PER_TURN};
use crate::shard::shared::Shared;
use crate::store::Store;
use crate::transfer::feed::Feeds;
use crate::transfer::intake::{Delivery, Intake};

pub struct Tasks {
    shard: usize,
    waiting: VecDeque<(Requester, Task)>,
    /// That of the first task, if it has begun.
    dump: Option<Dump>,
    purges: Purges,
    surveys: Surveys,
    feeds: Feeds<Requester>,
    intake: Intake,
    /// Those who have sent `warm_stop`. `None` once the fill has ended.
    stopping: Option<Vec<Requester>>,
}

impl Tasks {
    pub fn new(shard: usize) -> Self {
        Self {
            shard,
            waiting: VecDeque::new(),
            dump: None,
            purges: Purges::default(),
            surveys: Surveys::default(),
            feeds: Feeds::default(),
            intake: Intake::default(),
            stopping: Some(Vec::new()),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
            && !self.can_purge()
            && self.surveys.is_empty()
            && self.feeds.is_idle()
            && self.intake.is_idle()
    }

    #[inline]
    fn can_purge(&self) -> bool {
        !self.purges.is_empty() && !self.intake.holds_purges()
    }

    pub fn add(&mut self, requester: Requester, task: Task, shared: &Shared) {
        match task {
            Task::DeletePrefix(prefix) => {
                self.intake.note_deleted(&prefix, &shared.warming, &shared.pool);
                self.purges.add(prefix, requester);
            }
            Task::Feed(request) => self.feeds.add(requester, request),
            Task::AwaitEndOfFill if let Some(stopping) = &mut self.stopping => stopping.push(requester),
            Task::Report(Group::Prefixes { depth }, viewer) => {
                self.surveys.add(
                    requester,
                    viewer.tenant,
                    Grouping { delimiter: shared.config.delimiter(), depth },
                );
            }
            task => self.waiting.push_back((requester, task)),
        }
    }

    pub fn accept(&mut self, delivery: Delivery) {
        let stopping = self.stopping.take_if(|_| matches!(delivery, Delivery::EndOfFill));
        self.waiting
            .extend(stopping.into_iter().flatten().map(|requester| (requester, Task::AwaitEndOfFill)));
        self.intake.accept(delivery);
    }

    /// Runs the tasks that have come, and some slices of those that take long.
    ///
    /// `None` if the partition is taken. What is left then waits for a later turn.
    pub fn run(
        &mut self,
        partition: &mut OwnPartition,
        clients: &mut Clients,
        shared: &Shared,
        cx: &mut Context,
    ) -> Option<()> {
        while let Some((_, task)) = self.waiting.front() {
            let result = self.run_task(task.clone(), partition, clients, shared, cx)?;
            deliver(self.waiting.pop_front().expect("it is the first").0, result, shared, cx);
        }
        for _ in 0..SLICES_PER_TURN {
            if self.is_empty() {
                break;
            }
            if !self.intake.is_idle() {
                partition
                    .visit(cx, |store, cx| self.intake.run_slice(store, &mut cx.counters, &shared.warming))?;
            }
            if !self.feeds.is_idle() {
                partition.visit(cx, |store, _| self.feeds.step(store))?;
                let expand =
                    |value: &mut _| cx.expansions.expand(value, (&shared.pool, cx.now), &mut cx.counters);
                if let Some((requester, slice)) = self.feeds.end_step(expand) {
                    deliver(requester, TaskResult::FeedSlice(slice), shared, cx);
                }
            }
            if !self.surveys.is_empty() && partition.visit(cx, |store, _| self.surveys.run_slice(store))? {
                let (requester, usage) = self.surveys.finish(cx);
                deliver(
                    requester,
                    TaskResult::Report(Box::new(Report { usage, ..Report::default() })),
                    shared,
                    cx,
                );
            }
            if self.can_purge() {
                for (requester, removed) in
                    partition.visit(cx, |store, cx| self.purges.run_slice(store, &mut cx.counters))?
                {
                    deliver(requester, TaskResult::Removed(removed), shared, cx);
                }
            }
            partition.let_others_in(cx);
        }
        Some(())
    }

    fn run_task(
        &mut self,
        task: Task,
        partition: &mut OwnPartition,
        clients: &mut Clients,
        shared: &Shared,
        cx: &mut Context,
    ) -> Option<TaskResult> {
        cx.counters.add(Event::PartitionRequest, partition.take_requests() as usize);
        match task {
            Task::Ping => partition.visit(cx, |_, _| {})?,
            Task::SwitchDetail(tenant) => {
                cx.observer.set_detailed(tenant, shared.records_detail(tenant), &mut cx.counters)
            }
            Task::Watch(watcher) => cx.observer.add_watcher(watcher, &mut cx.counters),
            Task::CloseClient(name, viewer) => {
                return Some(TaskResult::Removed(close_named(name, viewer, clients, cx)));
            }
            Task::ResetStats(Viewer { tenant, sees_all }) => {
                if sees_all {
                    cx.reset_stats();
                } else {
                    let totals = partition.visit(cx, |store, _| store.reports().tenant_totals(tenant))?;
                    clients.catch_up(cx);
                    cx.tenant_counters.reset(tenant, tenant_figures(tenant, totals, cx).counts);
                }
                cx.observer.reset_stats(tenant, &mut cx.counters, cx.now);
            }
            Task::Report(group, viewer) => {
                let inventory = partition.visit(cx, |store, _| Inventory::take(store, group, viewer))?;
                clients.catch_up(cx);
                return Some(TaskResult::Report(Box::new(report(
                    self.shard,
                    (group, viewer),
                    inventory,
                    clients,
                    cx,
                ))));
            }
            Task::List(listing) => {
                self.dump.get_or_insert_with(|| Dump::new(listing)).run(partition, cx)?;
                let (listing, lines) = self.dump.take().expect("it has run").finish();
                return Some(TaskResult::Listed(listing, lines));
            }
            Task::OpenFeed(subscription) => {
                partition.visit(cx, |store, _| self.feeds.open(&subscription, store))?
            }
            Task::AwaitEndOfFill => {}
            Task::DeletePrefix(_) | Task::Feed(_) => unreachable!("`add` keeps these apart"),
        }
        Some(TaskResult::Done)
    }

    /// Answers each `delete_prefix` at once. Its prefix must be left out of what the successor gets.
    pub fn abandon_purges(&mut self, prefixes: &mut Vec<Arc<[u8]>>, shared: &Shared, cx: &mut Context) {
        for (prefix, requester) in self.purges.abandon() {
            prefixes.push(prefix);
            deliver(requester, TaskResult::Removed(0), shared, cx);
        }
    }

    pub fn finish_purges(&mut self, store: &mut Store, cx: &mut Context) {
        self.purges.finish(store, &mut cx.counters);
    }
}

/// Returns how many connections have that name.
fn close_named(name: ClientName, viewer: Viewer, clients: &mut Clients, cx: &mut Context) -> u64 {
    let is_named = |peer: &Peer| match name {
        _ if peer.listener.is_none() || !viewer.sees(peer) => false,
        ClientName::Address(address) => peer.address == Some(address),
        ClientName::Descriptor(descriptor) => peer.descriptor == descriptor,
    };
    let peers = cx.peers.len();
    let close = |&id: &usize| is_named(&cx.peers[id]) && clients.ask_to_close(id, CloseReason::Closed, cx);
    (0..peers).filter(close).count() as u64
}

fn deliver(requester: Requester, result: TaskResult, shared: &Shared, cx: &mut Context) {
    match requester {
        Requester::Shard { shard, broadcast } => shared.send(shard, Message::Result(broadcast, result), cx),
        // A requester that has given up is no fault of ours.
        Requester::Outside(channel) => _ = channel.send(result),
    }
}
