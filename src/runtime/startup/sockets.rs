//! Binds the sockets that the server listens on.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::stat::{Mode, umask};
use socket2::{Domain, SockAddr, Socket, Type};

use super::predecessor::{HANDOVER_SOCKET, Inheritance};
use crate::access::Entrance;
use crate::config::{Config, Failure, Listen, Protocol, Security};
use crate::net::Listener;

/// A listener in an io_uring outlives a killed server by tens of milliseconds.
const BUSY_TIMEOUT: Duration = Duration::from_secs(1);
const BUSY_PAUSE: Duration = Duration::from_millis(10);
/// The kernel lowers this to `net.core.wmem_max`.
const DATAGRAM_SEND_BUFFER_BYTES: usize = 256 << 20;

fn unix_identity(path: &Path) -> Option<String> {
    fs::canonicalize(path).ok().map(|path| format!("unix:{}", path.display()))
}

/// A predecessor's socket for the address. Port 0 takes whichever port that has.
fn inherit(inheritance: &mut Inheritance, transport: &str, address: SocketAddr) -> Option<Socket> {
    let wanted = name(transport, address);
    let any_port = wanted.strip_suffix('0').filter(|_| address.port() == 0);
    inheritance
        .claim(|name| name == wanted || any_port.is_some_and(|host| name.starts_with(host)))
        .map(Socket::from)
}

pub fn name(transport: &str, address: SocketAddr) -> String {
    format!("{transport}{}:{address}", if address.is_ipv6() { "6" } else { "" })
}

pub fn bind_network(
    config: &Config,
    inheritance: &mut Inheritance,
) -> Result<(Vec<Listener>, Vec<UdpSocket>), Failure> {
    let (mut listeners, mut datagram_sockets) = (Vec::new(), Vec::new());
    if config.unix_socket.is_some() {
        return Ok((listeners, datagram_sockets));
    }
    let everywhere = [Listen { host: None, port: None, protocol: None, security: None }];
    let entries = if config.listen.is_empty() { &everywhere } else { &config.listen[..] };
    let security_default = if config.tls.is_some() { Security::Tls } else { Security::Plain };
    // A host name may resolve to an address that is listed too. That is a conflict only if they differ
    // in protocol or security, and then the second bind reports it.
    let (mut seen_tcp, mut seen_udp) = (Vec::new(), Vec::new());
    for entry in entries {
        let protocol = entry.protocol.unwrap_or(config.protocol);
        let security = entry.security.unwrap_or(security_default);
        if let Some(port) = config.tcp_port {
            bind_entry(entry, "tcp", port, |address| {
                if !seen_tcp.contains(&(address, protocol, security)) {
                    let socket = bind_tcp(address, config.backlog, inherit(inheritance, "tcp", address))?;
                    let name = name("tcp", socket.local_addr()?.as_socket().unwrap_or(address));
                    listeners.push(Listener { socket, name, protocol, security, unix_identity: None });
                    seen_tcp.push((address, protocol, security));
                }
                Ok(())
            })?;
        }
        if let Some(port) = config.udp_port {
            bind_entry(entry, "udp", port, |address| {
                if !seen_udp.contains(&address) {
                    let inherited = inherit(inheritance, "udp", address);
                    datagram_sockets
                        .push(inherited.map_or_else(|| bind_udp(address), |socket| Ok(socket.into()))?);
                    seen_udp.push(address);
                }
                Ok(())
            })?;
        }
    }
    Ok((listeners, datagram_sockets))
}

/// Adds the sockets of these entries of the tenants file, and says which they are. One that `-l` has too
/// becomes the tenant's.
pub fn bind_for_tenants(
    entries: &[Listen],
    config: &Config,
    (listeners, datagram_sockets): (&mut Vec<Listener>, &mut Vec<UdpSocket>),
    inheritance: &mut Inheritance,
) -> Result<Vec<(Entrance, Listen)>, Failure> {
    check_tenant_addresses(entries)?;
    let mut entrances = Vec::new();
    for entry in entries {
        bind_entry(entry, "tcp", 0, |address| {
            let name = name("tcp", address);
            let number =
                listeners.iter().position(|listener| listener.name == name).unwrap_or(listeners.len());
            if number == listeners.len() {
                let socket = bind_tcp(address, config.backlog, inherit(inheritance, "tcp", address))?;
                listeners.push(tenant_listener(socket, name, entry, config));
            }
            let listener = &mut listeners[number];
            listener.protocol = entry.protocol.unwrap_or(listener.protocol);
            listener.security = entry.security.unwrap_or(listener.security);
            entrances.push((Entrance::Stream(number), entry.clone()));

            let found = datagram_sockets.iter().find(|it| it.local_addr().is_ok_and(|own| own == address));
            let mut descriptor = found.map(UdpSocket::as_raw_fd);
            // UDP would be a way around its certificates.
            if descriptor.is_none() && config.udp_port.is_some() && listener.security == Security::Plain {
                let inherited = inherit(inheritance, "udp", address);
                let socket = inherited.map_or_else(|| bind_udp(address), |socket| Ok(socket.into()))?;
                descriptor = Some(datagram_sockets.push_mut(socket).as_raw_fd());
            }
            let descriptor = descriptor.filter(|_| listener.security == Security::Plain);
            entrances.extend(descriptor.map(|descriptor| (Entrance::Datagram(descriptor), entry.clone())));
            Ok(())
        })?;
    }
    Ok(entrances)
}

fn tenant_listener(socket: Socket, name: String, entry: &Listen, config: &Config) -> Listener {
    // Nobody need log in there, so `-Y` and `-S` rule no protocol out.
    let protocol = if config.auth_file.is_some() || config.sasl { Protocol::Auto } else { config.protocol };
    let security = if config.tls.is_some() { Security::Tls } else { Security::Plain };
    let (protocol, security) = (entry.protocol.unwrap_or(protocol), entry.security.unwrap_or(security));
    Listener { socket, name, protocol, security, unix_identity: None }
}

/// For an entry that a reload has added. `taken` are the names of the listeners that there are.
pub fn bind_added(entry: &Listen, config: &Config, taken: &[String]) -> Result<Vec<Listener>, Failure> {
    let mut listeners = Vec::<Listener>::new();
    bind_entry(entry, "tcp", 0, |address| {
        let name = name("tcp", address);
        if taken.contains(&name) {
            return Err(io::Error::other(
                "the server listens there in another way, which needs a restart to change",
            ));
        } else if !listeners.iter().any(|listener| listener.name == name) {
            listeners.push(tenant_listener(bind_tcp(address, config.backlog, None)?, name, entry, config));
        }
        Ok(())
    })?;
    Ok(listeners)
}

/// Two host names may stand for one address.
pub(super) fn check_tenant_addresses(entries: &[Listen]) -> Result<(), Failure> {
    let mut seen = Vec::new();
    for entry in entries {
        let addresses = resolve(entry.host.as_deref(), entry.port.unwrap_or(0))?;
        if let Some(address) = addresses.iter().find(|address| seen.contains(*address)) {
            return Err(Failure::invalid(format!("the tenants file has the address {address} twice")));
        }
        seen.extend(addresses);
    }
    Ok(())
}

pub fn bind_metrics(config: &Config, inheritance: &mut Inheritance) -> Result<Vec<TcpListener>, Failure> {
    let (mut listeners, mut seen) = (Vec::new(), Vec::new());
    if let Some(entry) = &config.metrics {
        bind_entry(entry, "http", 0, |address| {
            if !seen.contains(&address) {
                listeners
                    .push(bind_tcp(address, config.backlog, inherit(inheritance, "http", address))?.into());
                seen.push(address);
            }
            Ok(())
        })?;
    }
    Ok(listeners)
}

/// Binds every address of the entry that this host has, which must be one at least: `localhost` and
/// `*` also stand for IPv6 addresses where IPv6 is off.
fn bind_entry(
    entry: &Listen,
    transport: &str,
    port_default: u16,
    mut bind: impl FnMut(SocketAddr) -> io::Result<()>,
) -> Result<(), Failure> {
    let addresses = resolve(entry.host.as_deref(), entry.port.unwrap_or(port_default))?;
    let mut absent = 0;
    for &address in &addresses {
        let Err(error) = retry_while_busy(|| bind(address)) else { continue };
        absent += 1;
        let is_absent = matches!(error.raw_os_error(), Some(libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL));
        if !is_absent || absent == addresses.len() {
            return Err(Failure::system(format!("cannot listen on {}: {error}", name(transport, address))));
        }
    }
    Ok(())
}

pub(super) fn resolve(host: Option<&str>, port: u16) -> Result<Vec<SocketAddr>, Failure> {
    let Some(host) = host else {
        return Ok(vec![(Ipv4Addr::UNSPECIFIED, port).into(), (Ipv6Addr::UNSPECIFIED, port).into()]);
    };
    let addresses = (host, port).to_socket_addrs();
    addresses
        .map(Iterator::collect)
        .map_err(|error| Failure::system(format!("cannot listen on {host:?}: {error}")))
}

fn retry_while_busy(mut bind: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    let deadline = Instant::now() + BUSY_TIMEOUT;
    loop {
        match bind() {
            Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < deadline => {
                thread::sleep(BUSY_PAUSE);
            }
            result => return result,
        }
    }
}

fn open(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    Ok(socket)
}

fn bind_tcp(address: SocketAddr, backlog: u32, inherited: Option<Socket>) -> io::Result<Socket> {
    if let Some(socket) = inherited {
        return socket.listen(backlog.cast_signed()).map(|()| socket);
    }
    let socket = open(address, Type::STREAM)?;
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_keepalive(true)?;
    socket.bind(&address.into())?;
    socket.listen(backlog.cast_signed())?;
    Ok(socket)
}

fn bind_udp(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = open(address, Type::DGRAM)?;
    socket.set_send_buffer_size(DATAGRAM_SEND_BUFFER_BYTES)?;
    socket.bind(&address.into())?;
    Ok(socket.into())
}

pub fn bind_unix(path: &Path, config: &Config, inheritance: &mut Inheritance) -> Result<Listener, Failure> {
    let (name, identity) = (format!("unix:{}", path.display()), unix_identity(path));
    let socket = match inheritance.claim(|name| Some(name) == identity.as_deref()) {
        Some(socket) => Ok(socket.into()),
        None => listen_at(path, config.unix_mask, config.backlog),
    };
    let socket = socket.map_err(|error| Failure::system(format!("cannot listen on {name}: {error}")))?;
    let (protocol, security, unix_identity) = (config.protocol, Security::Plain, unix_identity(path));
    Ok(Listener { socket, name, protocol, security, unix_identity })
}

pub fn bind_handover(path: &Path, inheritance: &mut Inheritance) -> Result<UnixListener, Failure> {
    let socket = match inheritance.claim(|name| name == HANDOVER_SOCKET) {
        Some(socket) => Ok(socket.into()),
        None if UnixStream::connect(path).is_ok() => {
            Err(io::Error::other("another server has just taken it"))
        }
        None => listen_at(path, 0o600, 16),
    };
    socket
        .map(Into::into)
        .map_err(|error| Failure::system(format!("--handover: cannot listen on {path:?}: {error}")))
}

/// Replaces a socket left at `path`, but no other kind of file.
fn listen_at(path: &Path, mask: u32, backlog: u32) -> io::Result<Socket> {
    let address = SockAddr::unix(path)?;
    match fs::symlink_metadata(path) {
        Ok(found) if found.file_type().is_socket() => fs::remove_file(path)?,
        Ok(_) => return Err(io::Error::other("it exists and is not a socket")),
        Err(_) => {}
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    // Unlike a chmod afterwards, this cannot be led to another file.
    let previous = umask(Mode::from_bits_truncate(!mask & 0o777));
    let bound = socket.bind(&address);
    umask(previous);
    bound?;
    socket.listen(backlog.cast_signed())?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use super::*;

    fn on_loopback(port: u16) -> Config {
        let entry =
            Listen { host: Some("127.0.0.1".into()), port: Some(port), protocol: None, security: None };
        Config { listen: vec![entry], ..Config::default() }
    }

    #[test]
    fn accepted_sockets_inherit_their_options_and_a_busy_address_is_named() {
        let (listeners, _) = bind_network(&on_loopback(0), &mut Inheritance::default()).unwrap();
        let Listener { socket, name, .. } = &listeners[0];
        let address = socket.local_addr().unwrap().as_socket().unwrap();
        assert_eq!(*name, format!("tcp:{address}"));

        let _client = TcpStream::connect(address).unwrap();
        socket.set_nonblocking(false).unwrap();
        let (accepted, _) = socket.accept().unwrap();
        assert!(accepted.tcp_nodelay().unwrap() && accepted.keepalive().unwrap());

        let failure = bind_network(&on_loopback(address.port()), &mut Inheritance::default()).err().unwrap();
        assert!(failure.code == 71 && failure.message.contains(name), "{failure:?}");
    }

    #[test]
    fn a_unix_socket_does_not_replace_a_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let failure = bind_unix(file.path(), &Config::default(), &mut Inheritance::default()).err().unwrap();
        assert!(failure.message.contains("is not a socket"), "{failure:?}");
        assert!(file.path().is_file());
    }
}
