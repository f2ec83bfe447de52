//! The answering side of commands that need every shard. Tasks run while the shard is in its partition.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::feeds::Feeds;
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

pub struct Tasks {
    shard: usize,
    waiting: Vec<(Requester, Task)>,
    purges: Purges,
    surveys: Surveys,
    feeds: Feeds,
    /// While another server sends items.
    imports: Option<Imports>,
}

impl Tasks {
    pub fn new(shard: usize) -> Self {
        Self {
            shard,
            waiting: Vec::new(),
            purges: Purges::default(),
            surveys: Surveys::default(),
            feeds: Feeds::default(),
            imports: None,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
            && self.purges.is_empty()
            && self.surveys.is_empty()
            && self.imports.as_ref().is_none_or(Imports::is_empty)
    }

    pub fn add(&mut self, requester: Requester, task: Task) {
        match task {
            Task::DeletePrefix(prefix) => {
                if let Some(imports) = &mut self.imports {
                    imports.note_deleted(&prefix);
                }
                self.purges.add(prefix, requester);
            }
            task => self.waiting.push((requester, task)),
        }
    }

    /// `generation` is that of the flushes.
    pub fn begin_imports(&mut self, generation: u32) {
        self.imports = Some(Imports::new(generation));
    }

    pub fn imports(&mut self) -> &mut Imports {
        self.imports.as_mut().expect("items come only to a shard that expects them")
    }

    /// Runs the tasks that have come, and a slice of any `stats prefixes` and `delete_prefix`.
    pub fn run(&mut self, store: &mut Store, clients: &mut Clients, shared: &Shared, cx: &mut Context) {
        self.imports.take_if(|imports| !imports.run(store, shared, &mut cx.counters));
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
                Task::OpenFeed(follower) => {
                    self.feeds.open(&follower, store);
                    TaskResult::Done
                }
                Task::Feed(follower, scan_bytes) => {
                    TaskResult::FeedSlice(self.feeds.next(&follower, scan_bytes, shared.shards(), store))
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
