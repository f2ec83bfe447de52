//! Starts and stops the threads of all shards, on io_uring if every one of them can have it.

use std::net::UdpSocket;
use std::sync::Arc;
use std::{io, mem};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::shard_thread::{Restart, ShardThread};
use crate::base::topology::Topology;
use crate::config::{Failure, Io, Pinning};
use crate::host::clock::Clock;
use crate::host::cpus;
use crate::host::system::System;
use crate::net::{Assignment, Listener, Waker, WorkerGroup};
use crate::shard::Shared;

pub struct ShardThreads {
    context: Arc<WorkerGroup>,
    threads: Vec<ShardThread>,
}

impl ShardThreads {
    /// The threads wait for `start`.
    pub fn spawn(
        shared: &Arc<Shared>,
        system: &Arc<System>,
        cpus: &[Option<usize>],
        listeners: &[Listener],
        clock: Clock,
    ) -> Result<Self, Failure> {
        let spawn_all = |uses_rings: bool| {
            system.set_uses_rings(uses_rings);
            let spawn =
                |(number, &cpu)| ShardThread::spawn(number, cpu, uses_rings, Arc::clone(shared), clock);
            cpus.iter().enumerate().map(spawn).collect::<io::Result<(Vec<ShardThread>, Vec<Waker>)>>()
        };
        let spawned = match shared.config.io {
            Io::Epoll => spawn_all(false),
            Io::Uring => spawn_all(true),
            Io::Auto => spawn_all(true).or_else(|cause| {
                log::warn!("using epoll, because io_uring is not available: {cause}");
                spawn_all(false)
            }),
        };
        let (threads, wakers) = spawned.map_err(|cause| {
            Failure::system(format!("cannot start the shards on {}: {cause}", system.io_driver()))
        })?;
        if let Some(cpu) =
            cpus.iter().zip(&threads).find_map(|(cpu, thread)| cpu.filter(|_| !thread.is_pinned()))
        {
            let refusal = format!("the system refuses to pin a thread to CPU {cpu} (sched_setaffinity)");
            if shared.config.pinning != Pinning::Auto {
                return Err(Failure::system(format!("--cpus: {refusal}")));
            }
            log::warn!("running unpinned: {refusal}");
        }
        let are_pinned = threads.iter().all(ShardThread::is_pinned);
        let shard_cpus = cpus.iter().flatten().copied().filter(|_| are_pinned).collect();
        shared.set_topology(Topology { cpus: cpus::groups(), shard_cpus });
        let context = WorkerGroup::new(Arc::clone(shared), Arc::clone(system), wakers, listeners);
        Ok(Self { context: Arc::new(context), threads })
    }

    pub fn are_pinned(&self) -> bool {
        !self.context.shared().topology().shard_cpus.is_empty()
    }

    pub fn context(&self) -> &Arc<WorkerGroup> {
        &self.context
    }

    /// The first shard begins with the acceptor. Datagram sockets are shared out.
    pub fn start(&self, mut listeners: Vec<Listener>, datagram_sockets: Vec<UdpSocket>, restart: Restart) {
        // The limit is the user's, so registered buffers leave half of it for other programs' rings.
        if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_MEMLOCK) {
            let half = if soft == libc::RLIM_INFINITY { soft } else { soft / 2 };
            _ = setrlimit(Resource::RLIMIT_MEMLOCK, half, hard);
        }
        let mut by_shard: Vec<Vec<UdpSocket>> = self.threads.iter().map(|_| Vec::new()).collect();
        for (number, socket) in datagram_sockets.into_iter().enumerate() {
            by_shard[number % self.threads.len()].push(socket);
        }
        for (thread, datagram_sockets) in self.threads.iter().zip(by_shard) {
            let (group, listeners) = (Arc::clone(&self.context), mem::take(&mut listeners));
            thread.start(Assignment { group, listeners, datagram_sockets }, restart.clone());
        }
    }

    pub fn stop(self) {
        self.context.stop();
        self.threads.into_iter().for_each(ShardThread::join);
    }
}
