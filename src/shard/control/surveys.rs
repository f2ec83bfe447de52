//! `stats prefixes` in one partition, a slice at a time so that no request waits for all of it.

use std::collections::VecDeque;

use crate::base::tenant::{self, Tenant};
use crate::observe::usage::{Grouping, Usage};
use crate::shard::context::Context;
use crate::shard::message::Requester;
use crate::store::{Store, Survey};

#[derive(Default)]
pub struct Surveys {
    /// The first is under way.
    waiting: VecDeque<(Requester, Tenant, Grouping)>,
    progress: Option<(Survey, Usage)>,
}

impl Surveys {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn add(&mut self, requester: Requester, tenant: Tenant, grouping: Grouping) {
        self.waiting.push_back((requester, tenant, grouping));
    }

    /// True if it is time to `finish`.
    pub fn run_slice(&mut self, store: &Store) -> bool {
        let Some(&(_, tenant, grouping)) = self.waiting.front() else { return false };
        let (survey, usage) =
            self.progress.get_or_insert_with(|| (store.reports().start_survey(), Usage::default()));
        let tenant = store.pool().tenants().map(|_| tenant);
        store.reports().survey(survey, |key, bytes, items| {
            tenant::own_key(tenant, key)
                .inspect(|key| usage.memory.add(grouping.prefix(key), [bytes, items]));
        })
    }

    pub fn finish(&mut self, cx: &mut Context) -> (Requester, Usage) {
        let ((requester, tenant, grouping), (_, mut usage)) =
            self.waiting.pop_front().zip(self.progress.take()).expect("a survey has ended");
        cx.observer.take_removals(&mut cx.counters, cx.now);
        cx.observer.add_samples_to(&mut usage, tenant, grouping, cx.now);
        (requester, usage)
    }
}
