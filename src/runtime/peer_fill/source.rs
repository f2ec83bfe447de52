//! The server to copy from, and a blocking connection to it.

use std::fs;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use crate::access::password_file;
use crate::config::{Failure, WarmFrom};
use crate::runtime::tls;

/// A source that says nothing for this long has gone.
const TIMEOUT: Duration = Duration::from_secs(10);
const LINE_BYTES_MAX: u64 = 2048;
const BUFFER_BYTES: usize = 128 << 10;

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

pub struct Source {
    host: String,
    port: u16,
    tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
    /// A user, a space and a password.
    login: Option<Vec<u8>>,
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

    pub(super) fn connect(&self) -> io::Result<Connection> {
        let mut attempt = Err(io::Error::other("its name has no address"));
        for address in (self.host.as_str(), self.port).to_socket_addrs()? {
            attempt = attempt.or_else(|_| TcpStream::connect_timeout(&address, TIMEOUT));
        }
        let socket = attempt?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        let stream: Box<dyn Stream> = match self.tls.clone() {
            Some((config, name)) => Box::new(StreamOwned::new(
                ClientConnection::new(config, name).map_err(io::Error::other)?,
                socket,
            )),
            None => Box::new(socket),
        };
        let mut connection =
            Connection { stream: BufReader::with_capacity(BUFFER_BYTES, stream), line: Vec::new() };
        if let Some(token) = &self.login {
            connection.log_in(token)?;
        }
        Ok(connection)
    }
}

pub struct Connection {
    stream: BufReader<Box<dyn Stream>>,
    line: Vec<u8>,
}

impl Connection {
    /// A server without logins would store the password as an item, so it is first seen to want one.
    fn log_in(&mut self, token: &[u8]) -> io::Result<()> {
        match self.ask(b"mn\r\n")? {
            b"MN" => return Ok(()),
            b"CLIENT_ERROR unauthenticated" => {}
            line => return Err(unexpected(line)),
        }
        match self.ask(&[format!("set login 0 0 {}\r\n", token.len()).as_bytes(), token, b"\r\n"].concat())? {
            b"STORED" => Ok(()),
            line => Err(unexpected(line)),
        }
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        let stream = self.stream.get_mut();
        stream.write_all(bytes).and_then(|()| stream.flush()).map_err(explain)
    }

    pub fn ask(&mut self, request: &[u8]) -> io::Result<&[u8]> {
        self.send(request)?;
        self.line()
    }

    /// Without its ending.
    pub fn line(&mut self) -> io::Result<&[u8]> {
        self.line.clear();
        let len =
            (&mut self.stream).take(LINE_BYTES_MAX).read_until(b'\n', &mut self.line).map_err(explain)?;
        match self.line.strip_suffix(b"\n") {
            Some(line) => Ok(line.strip_suffix(b"\r").unwrap_or(line)),
            None if len as u64 == LINE_BYTES_MAX => Err(unexpected(&self.line)),
            None => Err(explain(ErrorKind::UnexpectedEof.into())),
        }
    }

    pub fn fill(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        self.stream.read_exact(buffer).map_err(explain)
    }

    /// Reads what follows a block of data.
    pub fn end_block(&mut self) -> io::Result<()> {
        match self.line()? {
            b"" => Ok(()),
            line => Err(unexpected(line)),
        }
    }
}

/// An `InvalidData` is nonsense, after which nothing that the source has sent is trusted.
pub fn unexpected(line: &[u8]) -> io::Error {
    let shown = line[..line.len().min(100)].escape_ascii();
    match [&b"ERROR"[..], b"CLIENT_ERROR", b"SERVER_ERROR", b"BUSY"].iter().any(|word| line.starts_with(word))
    {
        true => io::Error::other(format!("it refuses: {shown}")),
        false => io::Error::new(ErrorKind::InvalidData, format!("its answer makes no sense: \"{shown}\"")),
    }
}

fn explain(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
            io::Error::new(ErrorKind::UnexpectedEof, "it has closed the connection")
        }
        ErrorKind::WouldBlock => io::Error::new(ErrorKind::TimedOut, "it does not answer"),
        _ => error,
    }
}

pub fn number<T: FromStr>(word: &[u8]) -> Option<T> {
    str::from_utf8(word).ok()?.parse().ok()
}
