//! The answering side of commands that need every shard. Tasks run while the shard is in its partition.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::imports::Imports;
use super::purges::Purges;
use super::report::report;
use super::surveys::Surveys;
use crate::observe::report::Report;
use crate::observe::usage::Grouping;
use crate::protocol::Group;
use crate::shard::client::Clients;
use crate::shard::context::Context;
use crate::shard::message::{Message, Requester, Task, TaskResult};
use crate::shard::shared::Shared;
use crate::store::{Store, Verdict};
use crate::transfer::feed::Feeds;
use crate::transfer::intake::Delivery;

pub struct Tasks {
    shard: usize,
    waiting: Vec<(Requester, Task)>,
    purges: Purges,
    surveys: Surveys,
    feeds: Feeds<Requester>,
    imports: Imports,
}

impl Tasks {
    pub fn new(shard: usize) -> Self {
        Self {
            shard,
            waiting: Vec::new(),
            purges: Purges::default(),
            surveys: Surveys::default(),
            feeds: Feeds::default(),
            imports: Imports::default(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
            && !self.can_purge()
            && self.surveys.is_empty()
            && self.feeds.is_idle()
            && self.imports.is_idle()
    }

    #[inline]
    fn can_purge(&self) -> bool {
        !self.purges.is_empty() && !self.imports.holds_purges()
    }

    pub fn add(&mut self, requester: Requester, task: Task, shared: &Shared) {
        match task {
            Task::DeletePrefix(prefix) => {
                self.imports.note_deleted(&prefix, shared);
                self.purges.add(prefix, requester);
            }
            Task::Feed(request) => self.feeds.add(requester, request),
            Task::AwaitEndOfFill => self.imports.await_end_of_fill(requester),
            task => self.waiting.push((requester, task)),
        }
    }

    pub fn accept(&mut self, delivery: Delivery) {
        self.imports.accept(delivery);
    }

    /// Runs the tasks that have come, and a slice of any `stats prefixes` and `delete_prefix`.
    pub fn run(&mut self, store: &mut Store, clients: &mut Clients, shared: &Shared, cx: &mut Context) {
        for requester in self.imports.run_slice(store, &mut cx.counters, shared) {
            deliver(requester, TaskResult::Done, shared, cx);
        }
        for (requester, task) in self.waiting.drain(..) {
            let result = match task {
                Task::Ping => TaskResult::Done,
                Task::SwitchDetail => {
                    cx.observer.set_detailed(shared.records_detail.load(Relaxed), &mut cx.counters);
                    TaskResult::Done
                }
                Task::Watch(watcher) => {
                    cx.observer.add_watcher(watcher, &mut cx.counters);
                    TaskResult::Done
                }
                Task::CloseClient(name) => TaskResult::Removed(clients.close_named(name, cx)),
                Task::ResetStats => {
                    cx.reset_stats();
                    TaskResult::Done
                }
                Task::Report(Group::Prefixes { depth }) => {
                    self.surveys.add(requester, Grouping { delimiter: shared.config.delimiter(), depth });
                    continue;
                }
                Task::Report(group) => {
                    TaskResult::Report(Box::new(report(self.shard, group, store, clients, cx)))
                }
                Task::List(mut listing) => {
                    let mut lines = listing.opening().to_vec();
                    let next = store.walk(listing.cursor, |key, item| {
                        if listing.add(&mut lines, key, item, cx.now) {
                            Verdict::Keep
                        } else {
                            Verdict::Enough
                        }
                    });
                    listing.advance(next);
                    TaskResult::Listed(listing, lines)
                }
                Task::OpenFeed(subscription) => {
                    self.feeds.open(&subscription, store);
                    TaskResult::Done
                }
                Task::DeletePrefix(_) | Task::Feed(_) | Task::AwaitEndOfFill => {
                    unreachable!("`add` keeps these apart")
                }
            };
            deliver(requester, result, shared, cx);
        }
        if let Some((requester, usage)) = self.surveys.run_slice(store, cx) {
            deliver(
                requester,
                TaskResult::Report(Box::new(Report { usage, ..Report::default() })),
                shared,
                cx,
            );
        }
        if let Some((requester, slice)) = self.feeds.step(store) {
            deliver(requester, TaskResult::FeedSlice(slice), shared, cx);
        }
        if self.can_purge() {
            for (requester, removed) in self.purges.run_slice(store, &mut cx.counters) {
                deliver(requester, TaskResult::Removed(removed), shared, cx);
            }
        }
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
