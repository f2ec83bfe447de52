//! Copies from memcached: one connection lists the keys, and another fetches them.
//!
//! The keys are listed twice, so that those that have been read come first.

use std::collections::VecDeque;
use std::io;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use percent_encoding::percent_decode;

use super::sink::{Fetches, Sink};
use super::source::{Connection, Source, number, unexpected};
use crate::base::operation::KEY_BYTES_MAX;
use crate::shard::WhenFull;

pub fn copy(source: &Source, mut values: Connection, sink: &mut Sink) -> io::Result<()> {
    let (items, started) = read_stats(&mut values)?;
    sink.warming().source_items.store(items, Relaxed);
    let mut keys = source.connect()?;
    copy_listed(&mut keys, &mut values, sink, |listed| listed.is_fetched)?;
    if sink.is_full() {
        return Ok(());
    }
    // One that has been read since the start may have been unread when the first list came to it.
    copy_listed(&mut keys, &mut values, sink, |listed| !listed.is_fetched || listed.last_access >= started)
}

/// The number of items, and the time.
fn read_stats(connection: &mut Connection) -> io::Result<(u64, u64)> {
    const LINES_MAX: usize = 1000;
    let (mut items, mut time) = (0, 0);
    connection.send(b"stats\r\n")?;
    for _ in 0..LINES_MAX {
        let line = connection.line()?;
        match line.split(|&byte| byte == b' ').collect::<Vec<_>>()[..] {
            [b"END"] => break,
            [b"STAT", b"curr_items", value] => items = number(value).unwrap_or(0),
            [b"STAT", b"time", value] => time = number(value).unwrap_or(0),
            [b"STAT", ..] => {}
            _ => return Err(unexpected(line)),
        }
    }
    Ok((items, time))
}

struct Listed<'a> {
    /// Still percent-encoded.
    key: &'a [u8],
    is_fetched: bool,
    last_access: u64,
}

impl<'a> Listed<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let mut words = line.strip_prefix(b"key=")?.split(|&byte| byte == b' ');
        let key = words.next()?;
        let last_access = number(words.find_map(|word| word.strip_prefix(b"la="))?)?;
        Some(Self {
            key,
            last_access,
            is_fetched: words.find_map(|word| word.strip_prefix(b"fetch="))? == b"yes",
        })
    }
}

/// Returns its first line. Only some releases say `OK` before it, even before one that refuses.
fn start_list(connection: &mut Connection, classes: &str) -> io::Result<Vec<u8>> {
    match connection.ask(format!("lru_crawler metadump {classes}\r\n").as_bytes())? {
        b"OK" => connection.line().map(Vec::from),
        line => Ok(line.into()),
    }
}

fn copy_listed(
    keys: &mut Connection,
    values: &mut Connection,
    sink: &mut Sink,
    is_wanted: impl Fn(&Listed) -> bool,
) -> io::Result<()> {
    // A walk of the queues misses the items that move meanwhile, but older releases have no other.
    let mut first = sink.ask_patiently(|| start_list(keys, "hash"))?;
    if first.starts_with(b"BADCLASS") {
        first = sink.ask_patiently(|| start_list(keys, "all"))?;
    }
    let mut unread = VecDeque::new();
    fetch_listed(&first, keys, (values, &mut unread), sink, is_wanted).inspect_err(|error| {
        if error.kind() == io::ErrorKind::Interrupted {
            _ = sink.abandon(unread, values);
        }
    })
}

/// `unread` has the requests that have been sent over `values`, and whose replies are still to be read.
fn fetch_listed(
    first: &[u8],
    keys: &mut Connection,
    (values, unread): (&mut Connection, &mut VecDeque<Fetches>),
    sink: &mut Sink,
    is_wanted: impl Fn(&Listed) -> bool,
) -> io::Result<()> {
    let (mut next, mut key, mut line) = (Fetches::default(), Vec::new(), first);
    loop {
        let is_last = line == b"END";
        if !is_last {
            let listed = Listed::parse(line).ok_or_else(|| unexpected(line))?;
            if is_wanted(&listed) {
                key.clear();
                key.extend(percent_decode(listed.key));
                if !(1..=KEY_BYTES_MAX).contains(&key.len()) {
                    return Err(unexpected(line));
                }
                next.add(&key, WhenFull::Skip);
            }
        }
        if next.is_full() || is_last {
            sink.request(&mut next, values)?;
            unread.push_back(mem::take(&mut next));
        }
        // The source works on one batch while the keys of the next are read.
        while unread.len() > usize::from(!is_last && !sink.is_full()) {
            sink.receive(&mut unread[0], values, true)?;
            unread.pop_front();
        }
        if unread.is_empty() && (is_last || sink.is_full()) {
            return sink.fetch(Fetches::default(), values).and_then(|()| sink.flush());
        }
        line = keys.line()?;
    }
}
