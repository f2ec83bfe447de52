//! A blocking client that queues requests and sends them when a reply is wanted.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::items::{key, push_all, push_value};

pub const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const BUFFER_BYTES: usize = 64 << 10;

pub struct Client {
    stream: BufReader<TcpStream>,
    pub queued: Vec<u8>,
}

impl Client {
    pub fn connect(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        stream.set_write_timeout(Some(REPLY_TIMEOUT))?;
        Ok(Self { stream: BufReader::with_capacity(BUFFER_BYTES, stream), queued: Vec::new() })
    }

    fn send(&mut self) -> Result<()> {
        self.stream.get_mut().write_all(&self.queued).context("cannot send")?;
        self.queued.clear();
        Ok(())
    }

    /// The next line of the replies, without its ending.
    pub fn line(&mut self) -> Result<String> {
        self.send()?;
        let mut line = String::new();
        self.stream.read_line(&mut line).context("no reply line")?;
        ensure!(line.ends_with("\r\n"), "the reply breaks off at {line:?}");
        line.truncate(line.len() - 2);
        Ok(line)
    }

    pub fn expect(&mut self, expected: &str) -> Result<()> {
        let line = self.line()?;
        ensure!(line == expected, "expected {expected:?}, got {line:?}");
        Ok(())
    }

    pub fn bytes(&mut self, count: usize) -> Result<Vec<u8>> {
        self.send()?;
        let mut bytes = vec![0; count];
        self.stream.read_exact(&mut bytes).context("the reply breaks off")?;
        Ok(bytes)
    }

    /// A value of the text protocols, which a line ending follows.
    pub fn data_block(&mut self, size: usize) -> Result<Vec<u8>> {
        let mut block = self.bytes(size + 2)?;
        ensure!(block.ends_with(b"\r\n"), "a value is longer than announced");
        block.truncate(size);
        Ok(block)
    }

    /// Runs `set` or `append` with `noreply` and the value that belongs to `id`.
    pub fn store(&mut self, verb: &str, id: u64, size: usize) -> Result<()> {
        push_all(&mut self.queued, &[verb.as_bytes(), b" ", &key(id)]);
        write!(self.queued, " 0 0 {size} noreply\r\n")?;
        push_value(&mut self.queued, id, size);
        self.queued.extend_from_slice(b"\r\n");
        if self.queued.len() >= BUFFER_BYTES { self.send() } else { Ok(()) }
    }

    /// Waits until every earlier request has run.
    pub fn finish(&mut self) -> Result<()> {
        self.queued.extend_from_slice(b"mn\r\n");
        self.expect("MN")
    }

    /// The keys that hit, in the order asked, with their values.
    pub fn get(&mut self, ids: impl IntoIterator<Item = u64>) -> Result<Vec<(u64, Vec<u8>)>> {
        self.queued.extend_from_slice(b"get");
        ids.into_iter().for_each(|id| push_all(&mut self.queued, &[b" ", &key(id)]));
        self.queued.extend_from_slice(b"\r\n");
        let mut hits = Vec::new();
        loop {
            let line = self.line()?;
            if line == "END" {
                return Ok(hits);
            }
            let fields = line.strip_prefix("VALUE key:").and_then(|rest| rest.split_once(" 0 "));
            let (id, size) = fields.with_context(|| format!("get was answered {line:?}"))?;
            hits.push((id.parse()?, self.data_block(size.parse()?)?));
        }
    }

    pub fn stat(&mut self, name: &str) -> Result<u64> {
        self.stat_of("", name)?.with_context(|| format!("stats has no {name}"))
    }

    pub fn stat_of<T: FromStr>(&mut self, group: &str, name: &str) -> Result<Option<T>> {
        write!(self.queued, "stats {group}\r\n")?;
        let prefix = format!("STAT {name} ");
        let mut value = None;
        loop {
            let line = self.line()?;
            if line == "END" {
                return Ok(value);
            }
            ensure!(line.starts_with("STAT "), "stats {group} was answered {line:?}");
            value = value.or(line.strip_prefix(&prefix).and_then(|number| number.parse().ok()));
        }
    }
}
