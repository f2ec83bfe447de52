//! The answering side of commands that need every shard.
//!
//! A task enters the shard's partition only for what it needs there, a short slice at a time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::dumps::Dump;
use super::purges::Purges;
use super::report::report;
use super::surveys::Surveys;
use crate::base::counters::Event;
use crate::observe::report::Report;
use crate::observe::usage::Grouping;
use crate::protocol::Group;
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
                self.intake.note_deleted(
                    &prefix,
                    &shared.warming,
                    shared.pool.budget.limit() / shared.shards(),
                );
                self.purges.add(prefix, requester);
            }
            Task::Feed(request) => self.feeds.add(requester, request),
            Task::AwaitEndOfFill if let Some(stopping) = &mut self.stopping => stopping.push(requester),
            Task::Report(Group::Prefixes { depth }) => {
                self.surveys.add(requester, Grouping { delimiter: shared.config.delimiter(), depth });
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
            Task::SwitchDetail => {
                cx.observer.set_detailed(shared.records_detail.load(Relaxed), &mut cx.counters)
            }
            Task::Watch(watcher) => cx.observer.add_watcher(watcher, &mut cx.counters),
            Task::CloseClient(name) => return Some(TaskResult::Removed(clients.close_named(name, cx))),
            Task::ResetStats => cx.reset_stats(),
            Task::Report(group) => {
                let holdings =
                    partition.visit(cx, |store, _| store.reports().holdings(group == Group::Sizes))?;
                return Some(TaskResult::Report(Box::new(report(self.shard, group, holdings, clients, cx))));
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

fn deliver(requester: Requester, result: TaskResult, shared: &Shared, cx: &mut Context) {
    match requester {
        Requester::Shard { shard, broadcast } => shared.send(shard, Message::Result(broadcast, result), cx),
        // A requester that has given up is no fault of ours.
        Requester::Outside(channel) => _ = channel.send(result),
    }
}
