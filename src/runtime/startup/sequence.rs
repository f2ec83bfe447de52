//! The steps of the start, in their order.
//!
//! What may need root comes first: secrets, limits and ports. The Unix socket and the pid file come
//! after the change of user, as in memcached. They then belong to that user, and can be made under
//! service units whose root may not write to that user's directories.

use std::net::{TcpListener, UdpSocket};
use std::sync::Arc;

use super::daemon::{self, Ready};
use super::sockets::{self, Listener};
use super::status_files::{self, PidFile};
use super::{limits, shards, user};
use crate::config::{Config, Failure, Security};
use crate::runtime::secrets::Secrets;
use crate::runtime::snapshot::MemoryFile;

pub struct Prepared {
    /// One entry for each shard: the CPU to pin it to.
    pub cpus: Vec<Option<usize>>,
    pub listeners: Vec<Listener>,
    /// Non-blocking, with large send buffers.
    pub datagram_sockets: Vec<UdpSocket>,
    pub metrics_listeners: Vec<TcpListener>,
    pub secrets: Secrets,
    pub memory_file: Option<Arc<MemoryFile>>,
    pub ready: Ready,
    /// Held until the server has stopped.
    pub _pid_file: PidFile,
}

/// Call it before any thread starts: with `-d` it forks, and returns only in the child.
pub fn prepare(config: &Config) -> Result<Prepared, Failure> {
    for note in &config.notes {
        log::warn!("{note}");
    }
    let host = shards::Host::detect()?;
    let cpus = shards::plan(config, &host)?;
    let identity = user::look_up(config.user.as_deref())?;

    let secrets = Secrets::load(config)?;

    limits::raise(config, cpus.len())?;
    let (mut listeners, datagram_sockets) = sockets::bind_network(config)?;
    let metrics_listeners = sockets::bind_metrics(config)?;
    let ready = if config.daemon { daemon::detach(config.verbosity > 0)? } else { Ready::foreground() };

    if let Some(identity) = identity {
        identity.assume(config.core_dumps)?;
    }
    // First, so that a server that is refused the file leaves its user's socket and pid file alone.
    let memory_file = config.memory_file.as_deref().map(MemoryFile::claim).transpose()?.map(Arc::new);
    if let Some(path) = &config.unix_socket {
        listeners.push(sockets::bind_unix(path, config)?);
    }
    let pid_file = PidFile::write(config.pid_file.as_deref());
    if let Some(path) = config.port_file.as_ref().filter(|_| config.unix_socket.is_none()) {
        status_files::write_port_file(path, &listeners, &datagram_sockets);
    }
    if config.lock_memory {
        limits::lock_memory();
    }

    let exposed = exposed(config, &listeners, &datagram_sockets);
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
        metrics_listeners,
        secrets,
        memory_file,
        ready,
        _pid_file: pid_file,
    })
}

/// The sockets beyond loopback that ask clients for neither a password nor a certificate.
fn exposed(config: &Config, listeners: &[Listener], datagram_sockets: &[UdpSocket]) -> Vec<String> {
    if config.auth_file.is_some() || config.sasl {
        return Vec::new();
    }
    let verifies_by_default = config.tls.as_ref().is_some_and(|tls| tls.verify_mode >= 2);
    let streams = listeners.iter().filter_map(|listener| match listener.security {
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
