//! Starts a thread for each shard, on io_uring if every one of them can have it.

use std::io;
use std::net::UdpSocket;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use core_affinity::CoreId;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::clock::Clock;
use super::executor::Executor;
use super::host::System;
use super::snapshot::{Load, Save};
use super::startup::Listener;
use super::worker::{self, Worker};
use crate::config::{Failure, Io, Protocol, Security};
use crate::shard::{Shard, Shared};
use crate::sys::ring::Ring;

/// How to wake a shard.
pub struct Bell {
    pub waker: mio::Waker,
    /// Our own descriptor for its ring, which therefore stays valid after the shard has stopped.
    pub ring: Option<OwnedFd>,
}

impl Bell {
    pub fn ring_slowly(&self) {
        self.waker.wake().expect("writing to an eventfd");
    }
}

#[derive(Clone, Copy)]
pub struct Door {
    pub protocol: Protocol,
    pub security: Security,
}

/// What the threads of the shards have in common, beside what the shards do.
pub struct Team {
    pub shared: Arc<Shared>,
    pub system: Arc<System>,
    pub bells: Vec<Bell>,
    /// By listener.
    pub doors: Vec<Door>,
    pub is_stopping: AtomicBool,
    pub drained_shards: AtomicUsize,
}

/// What a thread is told once all of them are ready.
pub struct Orders {
    pub team: Arc<Team>,
    pub listeners: Vec<Listener>,
    pub datagram_sockets: Vec<UdpSocket>,
}

/// What the shards do before and after serving, under `-e`.
#[derive(Clone, Default)]
pub struct Restart {
    pub load: Option<Arc<Load>>,
    pub save: Option<Arc<Save>>,
}

struct Member {
    thread: JoinHandle<()>,
    orders: mpsc::Sender<(Orders, Restart)>,
}

pub struct Crew {
    pub team: Arc<Team>,
    members: Vec<Member>,
}

impl Crew {
    pub fn assemble(
        shared: &Arc<Shared>,
        system: &Arc<System>,
        cpus: &[Option<usize>],
        listeners: &[Listener],
        clock: Clock,
    ) -> Result<Self, Failure> {
        let recruit_all = |uses_rings: bool| {
            system.uses_rings.store(uses_rings, Relaxed);
            let recruit = |(number, &cpu)| recruit(number, cpu, uses_rings, Arc::clone(shared), clock);
            cpus.iter().enumerate().map(recruit).collect::<io::Result<(Vec<Member>, Vec<Bell>)>>()
        };
        let recruited = match shared.config.io {
            Io::Epoll => recruit_all(false),
            Io::Uring => recruit_all(true),
            Io::Auto => recruit_all(true).or_else(|cause| {
                log::warn!("using epoll, because io_uring is not available: {cause}");
                recruit_all(false)
            }),
        };
        let (members, bells) = recruited.map_err(|cause| {
            Failure::system(format!("cannot start the shards on {}: {cause}", system.io_driver()))
        })?;
        let (shared, system) = (Arc::clone(shared), Arc::clone(system));
        let doors = listeners
            .iter()
            .map(|&Listener { protocol, security, .. }| Door { protocol, security })
            .collect();
        let team = Team {
            shared,
            system,
            bells,
            doors,
            is_stopping: AtomicBool::new(false),
            drained_shards: AtomicUsize::new(0),
        };
        Ok(Self { team: Arc::new(team), members })
    }

    /// The first shard accepts connections for all. Datagram sockets are dealt out.
    ///
    /// Returns once the saved cache, if there is one, has been loaded.
    pub fn start(
        &mut self,
        mut listeners: Vec<Listener>,
        datagram_sockets: Vec<UdpSocket>,
        restart: Restart,
    ) {
        // The limit is the user's, so registered buffers leave half of it for other programs' rings.
        if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_MEMLOCK) {
            _ = setrlimit(
                Resource::RLIMIT_MEMLOCK,
                if soft == libc::RLIM_INFINITY { soft } else { soft / 2 },
                hard,
            );
        }
        let mut hands: Vec<Vec<UdpSocket>> = self.members.iter().map(|_| Vec::new()).collect();
        for (number, socket) in datagram_sockets.into_iter().enumerate() {
            hands[number % self.members.len()].push(socket);
        }
        for (member, datagram_sockets) in self.members.iter().zip(hands) {
            let orders = Orders {
                team: Arc::clone(&self.team),
                listeners: std::mem::take(&mut listeners),
                datagram_sockets,
            };
            member.orders.send((orders, restart.clone())).expect("a shard waits for its orders");
        }
        if let Some(load) = restart.load {
            load.wait();
        }
    }

    pub fn stop(self) {
        self.team.is_stopping.store(true, Relaxed);
        self.team.bells.iter().for_each(Bell::ring_slowly);
        for member in self.members {
            member.thread.join().expect("a panic aborts the process");
        }
    }
}

/// Starts a thread and waits until it is ready. It ends quietly if it never gets its orders.
fn recruit(
    number: usize,
    cpu: Option<usize>,
    uses_ring: bool,
    shared: Arc<Shared>,
    mut clock: Clock,
) -> io::Result<(Member, Bell)> {
    let (report, reported) = mpsc::channel();
    let (orders, ordered) = mpsc::channel::<(Orders, Restart)>();
    let thread = thread::Builder::new().name(format!("shard-{number}")).spawn(move || {
        let (poll, ring, executor) = match equip(cpu, uses_ring) {
            Ok((poll, ring, executor, bell)) => {
                _ = report.send(Ok(bell));
                (poll, ring, executor)
            }
            Err(cause) => return drop(report.send(Err(cause))),
        };
        let Ok((orders, Restart { load, save })) = ordered.recv() else { return };
        let serve = || {
            let mut shard = Shard::new(number, &shared, clock.now());
            if let Some(load) = load {
                load.fill_shard(number, shard.store(), &mut clock);
            }
            let shard = Worker::new(number, shard, poll, ring, clock, orders).serve();
            if let Some(save) = save {
                save.write_shard(number, shard, clock);
            }
        };
        match executor {
            Some(executor) => executor.run(serve),
            None => serve(),
        }
    })?;
    let bell = reported.recv().map_err(|_| io::Error::other("its thread panicked"))??;
    Ok((Member { thread, orders }, bell))
}

/// Pins the thread first, so that all its memory comes from its own NUMA node.
fn equip(
    cpu: Option<usize>,
    uses_ring: bool,
) -> io::Result<(mio::Poll, Option<Ring>, Option<Executor>, Bell)> {
    if let Some(id) = cpu
        && !core_affinity::set_for_current(CoreId { id })
    {
        return Err(io::Error::other(format!("cannot pin a thread to CPU {id}")));
    }
    let poll = mio::Poll::new()?;
    let ring = uses_ring.then(Ring::new).transpose()?;
    let executor = uses_ring.then(|| Executor::new(cpu)).transpose()?;
    let waker = mio::Waker::new(poll.registry(), worker::WAKER)?;
    let bell = Bell { waker, ring: ring.as_ref().map(Ring::duplicate_descriptor).transpose()? };
    Ok((poll, ring, executor, bell))
}
