//! A blocking text client. Any I/O error or unexpected reply fails the test.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Deref;

use super::PATIENCE;

pub struct Client<S = TcpStream> {
    reader: BufReader<S>,
}

impl Client {
    pub fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).expect("a connection");
        stream.set_nodelay(true).expect("TCP_NODELAY");
        stream.set_read_timeout(Some(PATIENCE)).expect("a read timeout");
        stream.set_write_timeout(Some(PATIENCE)).expect("a write timeout");
        Self::over(stream)
    }
}

impl<S: Read + Write> Client<S> {
    pub fn over(stream: S) -> Self {
        Self { reader: BufReader::with_capacity(64 << 10, stream) }
    }

    pub fn stream(&self) -> &S {
        self.reader.get_ref()
    }

    pub fn into_stream(self) -> S {
        self.reader.into_inner()
    }

    /// Sends the bytes as they are.
    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        let stream = self.reader.get_mut();
        stream.write_all(bytes.as_ref()).and_then(|()| stream.flush()).expect("the server takes a request");
    }

    /// Sends a request with CRLF added, and returns the first line of the reply.
    #[track_caller]
    pub fn line(&mut self, request: &str) -> String {
        self.send(format!("{request}\r\n"));
        self.read_line()
    }

    /// Reads a line, and drops its CRLF.
    #[track_caller]
    pub fn read_line(&mut self) -> String {
        let mut line = Vec::new();
        while !line.ends_with(b"\r\n") {
            let count = self.reader.read_until(b'\n', &mut line).expect("a reply");
            assert!(count > 0, "expected a line, got \"{}\" and a close", line.escape_ascii());
        }
        String::from_utf8_lossy(&line[..line.len() - 2]).into_owned()
    }

    /// Reads a line of `watch`, and drops its LF.
    #[track_caller]
    pub fn read_log_line(&mut self) -> String {
        let mut line = String::new();
        self.reader.read_line(&mut line).expect("a line of text");
        assert_eq!(line.pop(), Some('\n'), "closed after {line:?}");
        line
    }

    #[track_caller]
    pub fn read_bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.reader.read_exact(&mut bytes).expect("a whole reply");
        bytes
    }

    /// Reads a data block of `count` bytes, and its CRLF.
    #[track_caller]
    pub fn read_block(&mut self, count: usize) -> Vec<u8> {
        let block = self.read_bytes(count);
        assert_eq!(self.read_bytes(2), b"\r\n", "the end of a data block");
        block
    }

    /// Returns what arrives before the server closes or resets the connection.
    #[track_caller]
    pub fn read_until_closed(&mut self) -> Vec<u8> {
        let mut rest = Vec::new();
        if let Err(error) = self.reader.read_to_end(&mut rest) {
            assert_eq!(
                error.kind(),
                ErrorKind::ConnectionReset,
                "still open after \"{}\"",
                rest.escape_ascii()
            );
        }
        rest
    }

    /// Sends `VERB KEY 0 TTL LENGTH` with the value, and returns the reply.
    #[track_caller]
    pub fn store(&mut self, verb: &str, key: &str, ttl: i64, value: impl AsRef<[u8]>) -> String {
        let value = value.as_ref();
        self.send([format!("{verb} {key} 0 {ttl} {}\r\n", value.len()).as_bytes(), value, b"\r\n"].concat());
        self.read_line()
    }

    #[track_caller]
    pub fn set(&mut self, key: &str, value: impl AsRef<[u8]>) {
        assert_eq!(self.store("set", key, 0, value), "STORED", "set {key}");
    }

    /// Stores many items in `noreply` pipelines, and waits until all have taken effect.
    #[track_caller]
    pub fn set_all<V: AsRef<[u8]>>(&mut self, items: impl IntoIterator<Item = (String, V)>) {
        let mut pipeline = Vec::new();
        for (key, value) in items {
            let value = value.as_ref();
            pipeline.extend_from_slice(format!("set {key} 0 0 {} noreply\r\n", value.len()).as_bytes());
            pipeline.extend_from_slice(value);
            pipeline.extend_from_slice(b"\r\n");
            // Each wait is then short, even if every request must wake a thread on a busy machine.
            if pipeline.len() >= 128 << 10 {
                self.send(&pipeline);
                assert_eq!(self.line("mn"), "MN");
                pipeline.clear();
            }
        }
        self.send(pipeline);
        assert_eq!(self.line("mn"), "MN");
    }

    #[track_caller]
    pub fn get(&mut self, key: &str) -> Option<Vec<u8>> {
        self.send(format!("get {key}\r\n"));
        let mut values = self.read_values();
        assert!(values.len() <= 1 && values.iter().all(|(name, _)| name == key), "other keys than {key}");
        values.pop().map(|(_, value)| value)
    }

    /// Returns the keys that were found, with their values, in the order of the reply.
    #[track_caller]
    pub fn get_many(&mut self, keys: &[String]) -> Vec<(String, Vec<u8>)> {
        self.send(format!("get {}\r\n", keys.join(" ")));
        self.read_values()
    }

    /// Reads the reply to a `get`.
    #[track_caller]
    pub fn read_values(&mut self) -> Vec<(String, Vec<u8>)> {
        let mut values = Vec::new();
        loop {
            let line = self.read_line();
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["END"] => return values,
                ["VALUE", key, _flags, length, ..] => {
                    values.push((key.to_owned(), self.read_block(length.parse().expect("a length"))));
                }
                _ => panic!("expected VALUE or END, got {line:?}"),
            }
        }
    }

    /// Sends a request, and returns the lines before `END`.
    #[track_caller]
    pub fn lines(&mut self, request: &str) -> Vec<String> {
        let mut lines = Vec::new();
        let mut line = self.line(request);
        while line != "END" {
            let is_error =
                ["ERROR", "CLIENT_ERROR", "SERVER_ERROR"].iter().any(|word| line.starts_with(word));
            assert!(!is_error, "{request}: {line}");
            lines.push(std::mem::replace(&mut line, self.read_line()));
        }
        lines
    }

    #[track_caller]
    pub fn stats(&mut self) -> Stats {
        self.stats_of("")
    }

    #[track_caller]
    pub fn stats_of(&mut self, group: &str) -> Stats {
        let parse = |line: &String| {
            let pair = line.strip_prefix("STAT ").and_then(|rest| rest.split_once(' '));
            let (name, value) = pair.unwrap_or_else(|| panic!("expected STAT NAME VALUE, got {line:?}"));
            (name.to_owned(), value.to_owned())
        };
        Stats(self.lines(format!("stats {group}").trim_end()).iter().map(parse).collect())
    }

    /// One number from `stats`.
    #[track_caller]
    pub fn stat(&mut self, name: &str) -> u64 {
        self.stats().number(name)
    }
}

#[derive(Debug)]
pub struct Stats(pub BTreeMap<String, String>);

impl Stats {
    #[track_caller]
    pub fn text(&self, name: &str) -> &str {
        self.get(name).unwrap_or_else(|| panic!("no stat {name} in {self:?}"))
    }

    #[track_caller]
    pub fn number(&self, name: &str) -> u64 {
        let text = self.text(name);
        text.parse().unwrap_or_else(|_| panic!("stat {name} is not a whole number: {text:?}"))
    }
}

impl Deref for Stats {
    type Target = BTreeMap<String, String>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
