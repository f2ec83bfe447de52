//! The steps of the start, in their order.
//!
//! What may need root comes first: secrets, limits and ports. The Unix socket and the pid file come
//! after the change of user, as in memcached. They then belong to that user, and can be made under
//! service units whose root may not write to that user's directories.

use std::io;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;

use super::daemon::{self, Ready};
use super::predecessor::{HANDOVER_SOCKET, Inheritance, MEMORY_FILE_LOCK, Predecessor};
use super::sockets;
use super::status_files::StatusFiles;
use super::{limits, shards, user};
use crate::access::Entrance;
use crate::config::{Config, Failure, Listen, Security};
use crate::disk::flash::FlashFiles;
use crate::disk::saved::MemoryFile;
use crate::host::secrets::Secrets;
use crate::net::Listener;

pub struct Prepared {
    /// One entry for each shard: the CPU to pin it to.
    pub cpus: Vec<Option<usize>>,
    pub listeners: Vec<Listener>,
    /// Non-blocking, with large send buffers.
    pub datagram_sockets: Vec<UdpSocket>,
    /// Those of both that are tenants' own, each with its entry in the tenants file.
    pub tenant_sockets: Vec<(Entrance, Listen)>,
    pub metrics_listeners: Vec<TcpListener>,
    pub secrets: Secrets,
    pub memory_file: Option<MemoryFile>,
    pub flash: Option<Arc<FlashFiles>>,
    pub ready: Ready,
    pub status_files: StatusFiles,
    pub handover_socket: Option<UnixListener>,
    /// It still serves, on the sockets that this process shares with it.
    pub predecessor: Option<Predecessor>,
}

impl Prepared {
    /// Second descriptors for all that a successor may take over, with their names.
    pub fn duplicate_descriptors(&self) -> io::Result<Vec<(String, OwnedFd)>> {
        let mut named: Vec<_> =
            self.listeners.iter().map(|it| (it.identity().into(), it.socket.as_fd())).collect();
        for socket in &self.datagram_sockets {
            named.push((sockets::name("udp", socket.local_addr()?), socket.as_fd()));
        }
        for socket in &self.metrics_listeners {
            named.push((sockets::name("http", socket.local_addr()?), socket.as_fd()));
        }
        named.extend(self.handover_socket.iter().map(|socket| (HANDOVER_SOCKET.into(), socket.as_fd())));
        named.extend(self.memory_file.iter().map(|file| (MEMORY_FILE_LOCK.into(), file.lock().as_fd())));
        named.extend(self.flash.iter().flat_map(|files| files.descriptors()));
        named.into_iter().map(|(name, descriptor)| Ok((name, descriptor.try_clone_to_owned()?))).collect()
    }
}

/// Call it before any thread starts: with `-d` it forks, and returns only in the child.
pub fn prepare(config: &Config) -> Result<Prepared, Failure> {
    for note in &config.notes {
        log::warn!("{note}");
    }
    let host = shards::HostLimits::detect(config)?;
    let cpus = shards::plan(config, &host)?;
    let identity = user::look_up(config.user.as_deref())?;

    let secrets = Secrets::load(config)?;

    limits::raise(config, cpus.len())?;
    let found = config.handover.as_deref().map(|path| find_predecessor(path, identity.as_ref()));
    let (predecessor, inheritance) = found.transpose()?.flatten().unzip();
    let inheritance = &mut inheritance.unwrap_or_default();
    let (mut listeners, mut datagram_sockets) = sockets::bind_network(config, inheritance)?;
    let addresses = secrets.tenants.as_ref().map_or(Vec::new(), |file| file.addresses());
    let tenant_sockets =
        sockets::bind_for_tenants(&addresses, config, (&mut listeners, &mut datagram_sockets), inheritance)?;
    let metrics_listeners = sockets::bind_metrics(config, inheritance)?;
    let ready = if config.daemon { daemon::detach(config.verbosity > 0)? } else { Ready::foreground() };

    if let Some(identity) = identity {
        identity.assume(config.core_dumps)?;
    }
    // First, so that a server that is refused the file leaves its user's socket and pid file alone.
    let shared_lock = inheritance.claim(|name| name == MEMORY_FILE_LOCK).map(Into::into);
    let memory_file =
        config.memory_file.as_deref().map(|path| MemoryFile::claim(path, shared_lock)).transpose()?;
    let flash = FlashFiles::open(config, |wanted| inheritance.claim(|name| name == wanted))?;
    let handover_socket =
        config.handover.as_deref().map(|path| sockets::bind_handover(path, inheritance)).transpose()?;
    if let Some(path) = &config.unix_socket {
        listeners.push(sockets::bind_unix(path, config, inheritance)?);
    }
    if let Some(Predecessor { offer, .. }) = &predecessor {
        let datagram_names =
            datagram_sockets.iter().filter_map(|it| Some(sockets::name("udp", it.local_addr().ok()?)));
        let mut names = listeners.iter().map(|listener| listener.identity().into()).chain(datagram_names);
        if !names.any(|name| offer.descriptors.contains(&name)) {
            return Err(Failure::system(format!(
                "--handover: process {} waits at that path, and listens on none of this server's addresses. \
                 Give each server a path of its own",
                offer.pid
            )));
        }
    }
    let status_files = StatusFiles::new(config, &listeners, &datagram_sockets);
    if config.lock_memory {
        limits::lock_memory();
    }

    let exposed = exposed(config, &listeners, &datagram_sockets, &tenant_sockets);
    if !exposed.is_empty() {
        log::warn!(
            "anyone who can reach {} can read and change the cache: \
             restrict it with -l, or require a login (-Y, -S) or client certificates",
            exposed.join(", ")
        );
    }
    if let Some(limit_bytes) = host.memory_limit_bytes.filter(|&limit| limit < config.memory_bytes) {
        log::warn!(
            "-m {} is above the cgroup's memory limit of {} MiB: the kernel may kill the server as it fills",
            config.memory_bytes >> 20,
            limit_bytes >> 20
        );
    }
    Ok(Prepared {
        cpus,
        listeners,
        datagram_sockets,
        tenant_sockets,
        metrics_listeners,
        secrets,
        memory_file,
        flash,
        ready,
        status_files,
        handover_socket,
        predecessor,
    })
}

fn find_predecessor(
    path: &Path,
    user: Option<&user::Identity>,
) -> Result<Option<(Predecessor, Inheritance)>, Failure> {
    let found = match user {
        Some(user) => user.borrow(|| Predecessor::find(path))?,
        None => Predecessor::find(path),
    };
    found.map_err(|error| Failure::system(format!("cannot take over from the server at {path:?}: {error}")))
}

/// The sockets beyond loopback that ask clients for neither a password nor a certificate.
fn exposed(
    config: &Config,
    listeners: &[Listener],
    datagram_sockets: &[UdpSocket],
    tenant_sockets: &[(Entrance, Listen)],
) -> Vec<String> {
    let needs_no_login = |number: usize| {
        config.auth_file.is_none() && !config.sasl
            || tenant_sockets.iter().any(|(entrance, _)| *entrance == Entrance::Stream(number))
    };
    let verifies_by_default = config.tls.as_ref().is_some_and(|tls| tls.verify_mode >= 2);
    let open = listeners.iter().enumerate().filter(|&(number, _)| needs_no_login(number));
    let streams = open.filter_map(|(_, listener)| match listener.security {
        Security::MutualTls => None,
        Security::Tls if verifies_by_default => None,
        _ => Some(("tcp", listener.socket.local_addr().ok()?.as_socket()?)),
    });
    let datagrams = datagram_sockets.iter().filter_map(|socket| Some(("udp", socket.local_addr().ok()?)));
    streams
        .chain(datagrams)
        .filter(|(_, address)| !address.ip().to_canonical().is_loopback())
        .map(|(transport, address)| sockets::name(transport, address))
        .collect()
}
