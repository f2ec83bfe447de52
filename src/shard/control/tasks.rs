//! The answering side of commands that need every shard. Tasks run while the shard is in its partition.

use std::sync::atomic::Ordering::Relaxed;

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

pub struct Tasks {
    shard: usize,
    waiting: Vec<(Requester, Task)>,
    purges: Purges,
    surveys: Surveys,
}

impl Tasks {
    pub fn new(shard: usize) -> Self {
        Self { shard, waiting: Vec::new(), purges: Purges::default(), surveys: Surveys::default() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.purges.is_empty() && self.surveys.is_empty()
    }

    pub fn add(&mut self, requester: Requester, task: Task) {
        match task {
            Task::DeletePrefix(prefix) => self.purges.add(prefix, requester),
            task => self.waiting.push((requester, task)),
        }
    }

    /// Runs the tasks that have come, and a slice of any `stats prefixes` and `delete_prefix`.
    pub fn run(&mut self, store: &mut Store, clients: &mut Clients, shared: &Shared, cx: &mut Context) {
        for (requester, task) in self.waiting.drain(..) {
            let result = match task {
                Task::Ping => TaskResult::Done,
                Task::SwitchDetail => {
                    cx.observer.set_detailed(shared.records_prefixes.load(Relaxed), &mut cx.counters);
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
                Task::Report(Group::Usage { depth }) => {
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
                Task::DeletePrefix(_) => unreachable!("`add` keeps these apart"),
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
        if !self.purges.is_empty() {
            for (requester, removed) in self.purges.run_slice(store, &mut cx.counters) {
                deliver(requester, TaskResult::Removed(removed), shared, cx);
            }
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
