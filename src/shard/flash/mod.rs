//! A shard's reads from flash. No partition is held while one is under way, and the shard never waits.
//!
//! A driver takes the [`Job`]s, has the disk fill them, and gives them back. They serve replies, changes to
//! a value such as `append`, and the rescue of values from an extent that is being reclaimed.

mod changes;
mod jobs;
mod reclaim;
mod replies;

use std::sync::Arc;

pub use jobs::Job;

use self::changes::Changes;
use self::jobs::{Jobs, Owner};
use self::reclaim::Reclaim;
use self::replies::WaitingReplies;
use super::client::Clients;
use super::context::Context;
use super::output::Output;
use super::route::Router;
use crate::store::Pool;
use crate::store::flash::{Flash, HUNG_MICROS};

/// How soon to look again at something that no completion will announce.
const RETRY_MICROS: u64 = 200;
/// How far memory may pass its limit while it waits for the disk.
const OVERDRAFT_BYTES: usize = 8 << 20;

pub struct FlashReads {
    pool: Arc<Pool>,
    flash: Arc<Flash>,
    jobs: Jobs,
    replies: WaitingReplies,
    changes: Changes,
    reclaim: Reclaim,
}

impl FlashReads {
    /// `None` without a flash tier.
    pub fn new(shard: usize, pool: &Arc<Pool>) -> Option<Box<Self>> {
        let flash = Arc::clone(pool.flash()?);
        let (jobs, replies) = (Jobs::new(pool, flash.layout().devices().len()), WaitingReplies::new(pool));
        Some(Box::new(Self {
            pool: Arc::clone(pool),
            flash,
            jobs,
            replies,
            changes: Changes::default(),
            reclaim: Reclaim::new(shard),
        }))
    }

    /// Whether connections that write should wait for the disk.
    pub fn is_behind(&self, now_micros: u64) -> bool {
        self.flash.is_behind(now_micros) || self.pool.budget.is_starved()
    }

    /// Whether memory is so short that the others must wait too, since any of them might write next.
    pub fn stops_readers(&self) -> bool {
        self.pool.budget.used() > self.pool.budget.ceiling() + OVERDRAFT_BYTES
    }

    /// Starts what can start, and hands on what has ended. Call it between rounds.
    pub fn run(&mut self, router: &mut Router, clients: &mut Clients, output: &mut Output, cx: &mut Context) {
        let is_behind = self.is_behind(cx.now.micros);
        let Self { flash, jobs, replies, changes, reclaim, .. } = self;
        replies.take_from(output);
        replies.start(jobs, clients, cx);
        changes.start(router, jobs, !is_behind, cx);
        while let Some((owner, read)) = jobs.pop_finished(cx) {
            match owner {
                Owner::Reply { round, part } => replies.finish(round, part, read, cx),
                Owner::Change(round) => changes.finish(round, read, router),
                Owner::Rescue(number) => reclaim.finish(number, read, flash, &mut cx.counters),
            }
        }
        replies.write(router, clients, output, cx);
        reclaim.run(flash, router, jobs, cx);
    }

    pub fn pop_job(&mut self) -> Option<Box<Job>> {
        self.jobs.pop_for_disk()
    }

    /// `delivered` is how many bytes the disk has put into the job, or `None` after an error.
    pub fn return_job(&mut self, job: Box<Job>, delivered: Option<usize>) {
        self.jobs.return_from_disk(job, delivered);
    }

    /// Whether a client waits for any of this.
    pub fn has_rounds(&self) -> bool {
        !(self.replies.is_empty() && self.changes.is_empty())
    }

    pub fn has_work(&self) -> bool {
        self.jobs.has_work() || self.replies.has_work() || self.reclaim.has_work()
    }

    pub fn sleep_micros_max(&self) -> u64 {
        let retries = self.jobs.has_retries()
            || self.replies.has_retries()
            || self.changes.has_retries()
            || self.reclaim.has_retries();
        if retries {
            RETRY_MICROS
        } else if self.reclaim.is_reading() {
            HUNG_MICROS / 4
        } else {
            u64::MAX
        }
    }
}
