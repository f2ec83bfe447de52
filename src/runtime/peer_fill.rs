//! `--warm-from`: a follower's connections to its source.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use crate::access::password_file;
use crate::config::{Failure, WarmFrom};
use crate::tls;
use crate::transfer::link::{Link, Remote, WAIT_MICROS};

/// For connecting, and for each step of a TLS handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Source {
    host: String,
    port: u16,
    tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
    /// A user, a space and a password.
    pub login: Option<Vec<u8>>,
}

impl Source {
    /// Reads the files that it needs, which may take root.
    pub fn load(settings: &WarmFrom) -> Result<Self, Failure> {
        let login = settings.login_file.as_ref().map(|path| {
            let account = fs::read(path)
                .map_err(|error| error.to_string())
                .and_then(|bytes| password_file::login_token(&bytes));
            account.map_err(|why| Failure::invalid(format!("cannot use --warm-login {path:?}: {why}")))
        });
        let tls = settings.tls_ca.as_ref().map(|authority| {
            let name = ServerName::try_from(settings.host.clone());
            let name =
                name.map_err(|_| format!("--warm-from: no certificate can be for {:?}", settings.host))?;
            Ok::<_, String>((tls::client_config(authority, settings.tls_identity.as_deref())?, name))
        });
        let (login, tls) = (login.transpose()?, tls.transpose().map_err(Failure::usage)?);
        Ok(Self { host: settings.host.clone(), port: settings.port, tls, login })
    }

    pub fn connect(&self) -> io::Result<Link> {
        // The resolver's error is only a text. A name server that is down says nothing about the source.
        let addresses = (self.host.as_str(), self.port).to_socket_addrs().map_err(|error| {
            let is_passing = error.to_string().contains("Temporary");
            io::Error::new(if is_passing { ErrorKind::TimedOut } else { ErrorKind::HostUnreachable }, error)
        })?;
        let mut attempt = Err(io::Error::from(ErrorKind::HostUnreachable));
        for address in addresses {
            attempt = attempt.or_else(|earlier| {
                // One that does not answer may be the source's, whatever the others say.
                let worse = |error| if earlier.kind() == ErrorKind::TimedOut { earlier } else { error };
                TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).map_err(worse)
            });
        }
        let mut socket = attempt?;
        // The kernel may choose the source's free port for this end, and then connects it to itself.
        if socket.local_addr()? == socket.peer_addr()? {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
        socket.set_read_timeout(Some(CONNECT_TIMEOUT))?;
        let tls = self.tls.clone().map(|(config, name)| ClientConnection::new(config, name));
        let mut tls = tls.transpose().map_err(io::Error::other)?;
        while let Some(tls) = tls.as_mut().filter(|tls| tls.is_handshaking()) {
            tls.complete_io(&mut socket)?;
        }
        socket.set_read_timeout(Some(Duration::from_micros(WAIT_MICROS)))?;
        Ok(match tls {
            Some(tls) => Link::new(SourceStream(StreamOwned::new(tls, socket))),
            None => Link::new(SourceStream(socket)),
        })
    }
}

struct SourceStream<S>(S);

impl<S: Read + Write + Send> Remote for SourceStream<S> {
    fn send(&mut self, bytes: &[u8], _: &[OwnedFd]) -> io::Result<()> {
        self.0.write_all(bytes).and_then(|()| self.0.flush())
    }

    fn receive(&mut self, buffer: &mut [u8], waits: bool) -> Poll<io::Result<usize>> {
        assert!(waits, "a follower reads only the replies that it has asked for");
        Poll::Ready(self.0.read(buffer))
    }
}
