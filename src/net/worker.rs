//! Takes a shard's event loop through the phases of the server: serving, and then stopping or handing over.

use std::sync::Arc;

use super::driver::Driver;
use super::event_loop::{Assignment, EventLoop};
use super::group::{Phase, WorkerGroup};
use crate::host::clock::Clock;
use crate::observe::peer::CloseReason;
use crate::shard::Shard;
use crate::sys::preemption;

/// How long a stopping shard goes on with the requests that have been received.
const DRAIN_MICROS: u64 = 1_000_000;
/// The same, for requests behind a `delete_prefix`, which walks the whole cache.
const PURGES_MICROS: u64 = 30_000_000;
/// How long it then lets followers take the last changes.
const FOLLOWERS_MICROS: u64 = 5_000_000;

pub struct Worker {
    number: usize,
    group: Arc<WorkerGroup>,
    io: EventLoop,
}

impl Worker {
    pub fn new(number: usize, shard: Shard, driver: Driver, clock: Clock, assignment: Assignment) -> Self {
        let group = Arc::clone(&assignment.group);
        Self { number, group, io: EventLoop::new(number, shard, driver, clock, assignment) }
    }

    /// Returns the shard once the server is stopping, with every socket closed, or nothing after a handover.
    pub fn serve(mut self) -> Option<Shard> {
        loop {
            while self.group.phase() == Phase::Serving {
                self.io.turn();
                self.io.balance();
            }
            // One that has left already is in an inbox, which its shard reads before it freezes.
            self.io.shard.migration().cancel();
            match self.group.phase() {
                Phase::Serving => {}
                Phase::PreparingToFreeze => self.prepare_to_freeze(),
                Phase::Freezing => break self.freeze(),
                Phase::Stopping => return Some(self.drain()),
            }
        }
        None
    }

    fn drain(self) -> Shard {
        let Self { number, group, mut io } = self;
        let began = io.stop_reading();
        let (deadline, mut counted_from, mut was_purging) = (began + PURGES_MICROS, began, false);
        io.hear_only_followers();
        io.turn_until(deadline, |io| {
            let (now, is_purging) = (io.read_clock(), io.shard.is_purging());
            if std::mem::replace(&mut was_purging, is_purging) || is_purging {
                counted_from = now;
            }
            io.shard.is_drained() || now >= counted_from + DRAIN_MICROS
        });
        // Other shards may still have requests for this one, or have sent it a connection.
        group.note_step_done();
        preemption::point();
        io.turn_until(deadline, |_| group.have_all_done(1) && !group.shared().inbox(number).has_mail());
        if group.shared().followers.count() > 0 {
            complete_followers(&mut io, &group);
        }
        io.send_last_replies();
        io.shard
    }

    /// A TLS session cannot leave the process, so its connection closes between two requests.
    #[cold]
    fn prepare_to_freeze(&mut self) {
        let Self { number, group, io } = self;
        let mut has_all_connections = false;
        group.begin_preparing();
        while group.phase() == Phase::PreparingToFreeze {
            // A shard that is still serving may send this one a connection.
            has_all_connections |= group.are_all_preparing() && !group.shared().inbox(*number).has_mail();
            io.take_acceptor();
            io.acceptor.hold_tls_back(true);
            io.tls_connections().into_iter().for_each(|id| io.shard.connection(id).end_between_requests());
            io.act_on_notices();
            let can_move_all = !io.streams.has_tls() && !io.shard.freeze().has_long_replies();
            group.set_can_freeze(*number, has_all_connections && can_move_all);
            preemption::point();
            io.turn();
        }
        group.end_preparing(*number);
        // The last turn may have used up the wake-up that came with it.
        io.take_acceptor();
        io.acceptor.hold_tls_back(false);
    }

    /// Ends the rounds that are under way, and leaves the connections with the group.
    #[cold]
    fn freeze(self) {
        let Self { number, group, mut io } = self;
        let (deadline, mut deleted) = (io.stop_reading() + DRAIN_MICROS, Vec::new());
        // A datagram's request cannot move either.
        io.turn_until(deadline, |io| !io.has_datagrams());
        io.shard.freeze().begin();
        let mut receiving = io.shard.connections();
        receiving.retain(|&id| io.streams.get(id).is_some_and(|stream| stream.session.is_none()));
        io.turn_until(deadline, |io| {
            receiving.retain(|&id| !io.streams.stop_receiving(id));
            receiving.is_empty() && !io.shard.freeze().has_parked_rounds()
        });
        group.note_step_done();
        let deadline = deadline + DRAIN_MICROS;
        io.turn_until(deadline, |_| group.have_all_done(1));

        // No request runs anywhere now, so a `delete_prefix` is as good as done.
        let mut is_at_rest = false;
        io.turn_until(deadline, |io| {
            if io.shard.freeze().abandon_purges(&mut deleted) && !is_at_rest {
                is_at_rest = true;
                group.note_step_done();
            }
            let has_messages = group.shared().inbox(number).has_mail();
            group.have_all_done(2) && !has_messages
        });
        io.send_last_replies();
        let detached = io.shard.connections().into_iter().filter_map(|id| io.detach(id)).collect();
        group.note_frozen(detached, deleted);
    }
}

/// Ends the service of clients on every shard, and then answers followers until they have all.
#[cold]
fn complete_followers(io: &mut EventLoop, group: &WorkerGroup) {
    let (kept, followers, began) = (io.shard.followers(), &group.shared().followers, io.read_clock());
    for id in io.shard.connections().into_iter().filter(|id| !kept.contains(id)) {
        io.shard.connection(id).close(CloseReason::Normal);
    }
    io.turn_until(began + DRAIN_MICROS, |io| io.shard.is_drained());
    group.note_step_done();
    io.turn_until(began + FOLLOWERS_MICROS, |io| {
        if !io.is_reading && group.have_all_done(2) {
            followers.close();
            io.is_reading = true;
        }
        io.hear_only_followers();
        followers.have_all()
    });
    io.is_reading = false;
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;
    use std::rc::Rc;

    use super::*;
    use crate::config::{Config, Protocol, Security};
    use crate::host::system::System;
    use crate::net::Listener;
    use crate::net::acceptor::Acceptor;
    use crate::shard::{AcceptedSocket, Message, Shared};
    use crate::store::Pool;

    /// The first of two workers. At each of its points, `other` does what the second might, and is told how many
    /// have gone before.
    fn worker_beside(other: impl Fn(&WorkerGroup, usize) + 'static) -> Worker {
        let system = Arc::new(System::new(Vec::new(), Arc::default()));
        let pool = Pool::new(8 << 20, 2, false, 0);
        let shared = Shared::new(Config::default(), pool, None, Box::new(Arc::clone(&system)));
        let [(driver, waker), (_, other_waker)] = [false; 2].map(|ring| Driver::new(ring).unwrap());
        let listener = Listener {
            socket: OwnedFd::from(UnixStream::pair().unwrap().0).into(),
            name: String::new(),
            protocol: Protocol::Text,
            security: Security::Plain,
            unix_identity: None,
        };
        let group =
            Arc::new(WorkerGroup::new(Arc::clone(&shared), system, vec![waker, other_waker], &[listener]));
        let (others_group, points, mut clock) = (Arc::clone(&group), Cell::new(0), Clock::start());
        preemption::set_hook(Some(Rc::new(move || {
            other(&others_group, points.replace(points.get() + 1));
            others_group.wakers()[0].wake();
        })));
        let assignment = Assignment { group, listeners: Vec::new(), datagram_sockets: Vec::new() };
        Worker::new(0, Shard::new(0, &shared, clock.now()), driver, clock, assignment)
    }

    fn send_connection(group: &WorkerGroup) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        // It has to stay open.
        std::mem::forget(theirs);
        let socket = AcceptedSocket { socket: ours.into(), listener: 0, peer: None, inherited: None };
        group.post(0, Message::Adopt(socket));
    }

    #[test]
    #[cfg_attr(not(debug_assertions), ignore = "needs the points of a debug build")]
    fn a_stopping_shard_takes_in_a_connection_that_the_last_to_stop_has_sent() {
        let worker = worker_beside(|group, points| {
            if points == 0 {
                send_connection(group);
                group.note_step_done();
            }
        });
        assert_eq!(worker.drain().connections().len(), 1);
    }

    #[test]
    #[cfg_attr(not(debug_assertions), ignore = "needs the points of a debug build")]
    fn a_shard_is_not_ready_to_freeze_while_a_connection_may_be_on_its_way() {
        let mut worker = worker_beside(|group, points| {
            group.set_can_freeze(1, true);
            assert!(group.are_all_preparing() || !group.can_all_freeze(), "the other is still serving");
            assert!(points < 100, "it never gets ready");
            if points == 20 {
                send_connection(group);
                group.begin_preparing();
            } else if group.can_all_freeze() {
                group.go_on_serving();
            }
        });
        worker.group.enter(Phase::PreparingToFreeze);
        worker.prepare_to_freeze();
        assert_eq!(worker.io.shard.connections().len(), 1);
    }

    #[test]
    #[cfg_attr(not(debug_assertions), ignore = "needs the points of a debug build")]
    fn an_acceptor_that_comes_as_a_handover_is_called_off_is_taken_before_the_shard_sleeps() {
        let mut worker = worker_beside(|group, _| {
            group.pass_acceptor(Acceptor::default(), 0);
            group.go_on_serving();
        });
        worker.group.enter(Phase::PreparingToFreeze);
        worker.prepare_to_freeze();
        assert!(!worker.group.has_acceptor_for(0));
    }
}
