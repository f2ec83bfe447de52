//! Just enough HTTP for monitors: one GET to a connection, many connections on one thread.
//!
//! No socket blocks, and at the limit a new connection replaces the oldest, so clients that stall keep
//! nobody else waiting and hold a bounded amount of memory. Parsing is httparse's, but no small server
//! crate gives those bounds: tiny_http takes a thread for each connection and has no timeout, and hyper
//! needs an async runtime and leaves accepting and limits to its caller.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

const CONNECTIONS_MAX: usize = 32;
/// Half of the limit, so that a connection is read from before newer ones can replace it.
const ACCEPTS_PER_TURN_MAX: usize = CONNECTIONS_MAX / 2;
const HEAD_BYTES_MAX: usize = 8 << 10;
/// Closing over unread input resets the connection, which can lose the response. So this much is read.
const INPUT_BYTES_MAX: usize = 64 << 10;
const HEADERS_MAX: usize = 100;
const LIFETIME_MAX: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(10);

pub struct Response {
    pub status: &'static str,
    pub content_type: &'static str,
    pub body: String,
}

impl Response {
    pub fn text(status: &'static str, line: &str) -> Self {
        Self { status, content_type: "text/plain; charset=utf-8", body: format!("{line}\n") }
    }

    fn encode(&self, with_body: bool) -> Bytes {
        let Self { status, content_type, body } = self;
        let (length, body) = (body.len(), if with_body { body.as_str() } else { "" });
        format!(
            "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {length}\r\n\
             Allow: GET, HEAD\r\nConnection: close\r\n\r\n{body}"
        )
        .into()
    }
}

/// `respond` is given a path, and an instant by which that request had arrived. Once `is_open` says
/// no, new connections are left to a successor that shares the listeners.
pub fn serve(
    mut listeners: &[TcpListener],
    is_open: impl Fn() -> bool,
    mut respond: impl FnMut(&str, Instant) -> Response,
) -> ! {
    let mut connections = VecDeque::<HttpConnection>::new();
    loop {
        wait(listeners, &connections);
        if !is_open() {
            listeners = &[];
        }
        for listener in listeners.iter().cycle().take(ACCEPTS_PER_TURN_MAX.max(listeners.len())) {
            match listener.accept() {
                Ok((socket, _)) if socket.set_nonblocking(true).is_ok() => {
                    connections.push_back(HttpConnection {
                        socket,
                        deadline: Instant::now() + LIFETIME_MAX,
                        input: Vec::new(),
                        has_input_ended: false,
                        unsent: None,
                    })
                }
                // Out of descriptors, or once it is shut down, the listener stays readable.
                Err(error) if error.kind() != ErrorKind::WouldBlock => thread::sleep(ACCEPT_RETRY),
                _ => {}
            }
            if connections.len() > CONNECTIONS_MAX {
                connections.pop_front();
            }
        }
        connections.iter_mut().for_each(HttpConnection::receive);
        let now = Instant::now();
        connections.retain_mut(|connection| {
            now < connection.deadline && connection.advance(|path| respond(path, now))
        });
    }
}

fn wait(listeners: &[TcpListener], connections: &VecDeque<HttpConnection>) {
    let mut sockets: Vec<_> = (listeners.iter())
        .map(|listener| PollFd::new(listener.as_fd(), PollFlags::POLLIN))
        .chain(
            connections
                .iter()
                .map(|connection| PollFd::new(connection.socket.as_fd(), connection.interest())),
        )
        .collect();
    let timeout = if connections.is_empty() { PollTimeout::NONE } else { PollTimeout::from(1000u16) };
    if let Err(error) = poll(&mut sockets, timeout) {
        assert!(matches!(error, Errno::EINTR | Errno::ENOMEM), "poll: {error}");
    }
}

struct HttpConnection {
    socket: TcpStream,
    deadline: Instant,
    input: Vec<u8>,
    has_input_ended: bool,
    /// What is left of the response, once there is one.
    unsent: Option<Bytes>,
}

impl HttpConnection {
    fn interest(&self) -> PollFlags {
        let is_sending = self.unsent.as_ref().is_some_and(|unsent| !unsent.is_empty());
        if is_sending { PollFlags::POLLOUT } else { PollFlags::POLLIN }
    }

    fn receive(&mut self) {
        let room = (INPUT_BYTES_MAX - self.input.len()) as u64;
        let read = (&self.socket).take(room).read_to_end(&mut self.input);
        self.has_input_ended = !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    }

    /// False once the connection is to be closed.
    fn advance(&mut self, respond: impl FnOnce(&str) -> Response) -> bool {
        if self.unsent.is_none() {
            self.unsent = answer(&self.input, respond);
        }
        if let Some(unsent) = self.unsent.as_mut().filter(|unsent| !unsent.is_empty()) {
            match self.socket.write(unsent) {
                Ok(count) => unsent.advance(count),
                Err(error) => return error.kind() == ErrorKind::WouldBlock,
            }
            if !unsent.is_empty() {
                return true;
            }
            _ = self.socket.shutdown(Shutdown::Write);
        }
        !self.has_input_ended
    }
}

/// `None` until the head of the request is whole.
fn answer(input: &[u8], respond: impl FnOnce(&str) -> Response) -> Option<Bytes> {
    let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
    let mut request = httparse::Request::new(&mut headers);
    let response = match request.parse(&input[..input.len().min(HEAD_BYTES_MAX)]) {
        Ok(httparse::Status::Partial) if input.len() < HEAD_BYTES_MAX => return None,
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            Response::text("431 Request Header Fields Too Large", "the request is too large")
        }
        Err(error) => Response::text("400 Bad Request", &format!("this port speaks HTTP: {error}")),
        Ok(_) if matches!(request.method, Some("GET" | "HEAD")) => respond(request.path?.split('?').next()?),
        Ok(_) => Response::text("405 Method Not Allowed", "use GET"),
    };
    Some(response.encode(request.method != Some("HEAD")))
}
