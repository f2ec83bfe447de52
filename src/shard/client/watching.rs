//! The connections that have sent `watch`, and get its lines in place of replies.

use std::sync::Arc;

use super::clients::Clients;
use super::connection::Reply;
use crate::observe::peer::CloseReason;
use crate::observe::watch::Watcher;
use crate::shard::context::{ConnectionId, Context, Notice};
use crate::shard::output::Output;

#[derive(Default)]
pub struct Watching(Vec<(ConnectionId, Arc<Watcher>)>);

impl Watching {
    pub fn add(&mut self, id: ConnectionId, watcher: &Arc<Watcher>) {
        self.0.push((id, Arc::clone(watcher)));
    }

    pub fn forget(&mut self, id: ConnectionId) {
        self.0.extract_if(.., |(own, _)| *own == id).for_each(|(_, watcher)| watcher.close());
    }

    /// Gives their lines to those whose sockets have taken the last. True if some must wait for the next
    /// turn, which no socket will start.
    #[cold]
    pub fn feed(&self, clients: &mut Clients, output: &mut Output, cx: &mut Context) -> bool {
        cx.observer.flush(&mut cx.counters, cx.now, &mut cx.to_nudge);
        let mut has_more = false;
        for &(id, ref watcher) in &self.0 {
            if clients.get(id).input.is_half_closed() {
                watcher.offer_place();
            }
            match watcher.has_lines() {
                true if clients.get(id).awaits_lines() => {
                    clients.reply(id, Reply::Whole(watcher.take_lines()), output, cx)
                }
                has_lines => has_more |= has_lines && clients.get(id).has_work(),
            }
        }
        has_more
    }

    /// Call it once a second.
    pub fn age(&self, clients: &mut Clients, cx: &mut Context) {
        for &(id, ref watcher) in &self.0 {
            if watcher.is_closed() {
                clients.ask_to_close(id, CloseReason::Normal, cx);
            } else if clients.get(id).input.is_half_closed() {
                cx.notices.push(Notice::Probe(id));
            }
        }
    }
}
