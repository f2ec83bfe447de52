//! Plays one case and checks every reply.

use std::collections::btree_map::{BTreeMap, Entry};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Buf;

use super::connection::{Connection, shown};
use super::format::{Case, Message, Part, Step};
use crate::support::Server;

#[derive(Clone, Copy)]
pub enum Delivery {
    Whole,
    Split,
}

pub fn play(case: &Case, server: &Server, delivery: Delivery) -> Result<()> {
    let mut player = Player {
        server,
        delivery,
        connections: BTreeMap::new(),
        current: "a",
        unsent: Vec::new(),
        cas: BTreeMap::new(),
    };
    for line in &case.lines {
        player.run(&line.step).with_context(|| format!("line {}, `{:.100}`", line.number, line.source))?;
    }
    player.flush()?;
    for connection in player.connections.values_mut() {
        connection.hang_up();
        connection.expect_close().context("after the last line")?;
    }
    Ok(())
}

struct Player<'case> {
    server: &'case Server,
    delivery: Delivery,
    connections: BTreeMap<&'case str, Connection>,
    current: &'case str,
    unsent: Vec<u8>,
    cas: BTreeMap<&'case str, u64>,
}

impl<'case> Player<'case> {
    fn run(&mut self, step: &'case Step) -> Result<()> {
        if !matches!(step, Step::Send(_)) {
            self.flush()?;
        }
        match step {
            Step::Send(message) => self.queue(message)?,
            Step::Expect(message) => self.expect(message)?,
            Step::ExpectStats(wanted) => self.expect_stats(wanted)?,
            Step::ExpectClose => self.connection()?.expect_close()?,
            Step::Switch(name) => self.current = name,
            Step::Sleep(time) => self.server.clock().advance(*time),
            Step::HangUp => self.connection()?.hang_up(),
        }
        Ok(())
    }

    fn connection(&mut self) -> Result<&mut Connection> {
        Ok(match self.connections.entry(self.current) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Connection::open(self.server.address())?),
        })
    }

    fn queue(&mut self, message: &Message) -> Result<()> {
        for part in &message.parts {
            match part {
                Part::Literal(bytes) => self.unsent.extend(bytes),
                Part::Placeholder(text) => self.unsent.extend(self.fill_in(text, message.is_binary)?),
            }
        }
        Ok(())
    }

    fn fill_in(&self, placeholder: &str, is_binary: bool) -> Result<Vec<u8>> {
        let (name, offset) = match placeholder.find(['+', '-']) {
            Some(sign) => (&placeholder[..sign], placeholder[sign..].parse()?),
            None => (placeholder, 0),
        };
        let (base, width) = match name {
            "now" => (self.server.clock().unix_time().into(), 4),
            _ => (*self.cas.get(name).with_context(|| format!("{name} has no value yet"))?, 8),
        };
        let value = base.wrapping_add_signed(offset);
        Ok(if is_binary { value.to_be_bytes()[8 - width..].into() } else { value.to_string().into() })
    }

    fn flush(&mut self) -> Result<()> {
        let request = std::mem::take(&mut self.unsent);
        match self.delivery {
            _ if request.is_empty() => {}
            Delivery::Whole => self.connection()?.send(&request),
            Delivery::Split => {
                for fragment in fragments(&request) {
                    self.connection()?.send(fragment);
                    // Lets the server read this fragment before the next one joins it.
                    thread::sleep(Duration::from_micros(200));
                }
            }
        }
        Ok(())
    }

    fn expect(&mut self, message: &'case Message) -> Result<()> {
        let reply = match &message.parts[..] {
            _ if message.is_binary => self.connection()?.take_packet()?,
            [Part::Literal(bytes)] => return self.connection()?.take_exactly(bytes),
            _ => self.connection()?.take_line()?,
        };
        self.compare(message, &reply).with_context(|| format!("got {}", shown(&reply)))
    }

    fn compare(&mut self, expected: &'case Message, mut rest: &[u8]) -> Result<()> {
        for (index, part) in expected.parts.iter().enumerate() {
            match part {
                Part::Literal(bytes) => {
                    rest = rest.strip_prefix(&bytes[..]).with_context(|| format!("no {}", shown(bytes)))?;
                }
                Part::Placeholder(name) if name == "*" => {
                    rest = rest.get(1..).context("nothing for ${*}")?;
                    let end = match expected.parts.get(index + 1) {
                        Some(Part::Literal(next)) => memchr::memmem::find(rest, next),
                        _ => None,
                    };
                    rest = &rest[end.unwrap_or(rest.len())..];
                }
                Part::Placeholder(name) if expected.is_binary => self.check(name, rest.try_get_u64()?)?,
                Part::Placeholder(name) => self.check(name, take_decimal(&mut rest)?)?,
            }
        }
        ensure!(rest.is_empty(), "surplus bytes");
        Ok(())
    }

    /// Checks a number against its placeholder, binding a CAS name on first sight.
    fn check(&mut self, name: &'case str, value: u64) -> Result<()> {
        if let Some(seconds) = name.strip_prefix('~') {
            ensure!(value.abs_diff(seconds.parse()?) <= 1, "off by more than a second");
        } else if let Some(&bound) = self.cas.get(name) {
            ensure!(value == bound, "{name} is {bound}");
        } else {
            ensure!(value != 0 && self.cas.values().all(|&bound| bound != value), "{name} must be a new CAS");
            self.cas.insert(name, value);
        }
        Ok(())
    }

    fn expect_stats(&mut self, wanted: &[String]) -> Result<()> {
        let mut stats = BTreeMap::new();
        loop {
            let line = String::from_utf8(self.connection()?.take_line()?)?;
            if line == "END\r\n" {
                break;
            }
            let pair = line.trim_end().strip_prefix("STAT ").and_then(|rest| rest.split_once(' '));
            let (name, value) = pair.with_context(|| format!("got {line:?}"))?;
            stats.insert(name.to_owned(), value.to_owned());
        }
        for word in wanted {
            let (name, expected) = word.split_once('=').unwrap_or((word, ""));
            let value = stats.get(name).with_context(|| format!("{name} is absent"))?;
            ensure!(expected.is_empty() || value == expected, "got {name}={value}");
        }
        Ok(())
    }
}

fn take_decimal(rest: &mut &[u8]) -> Result<u64> {
    let digits;
    (digits, *rest) = rest.split_at(rest.iter().take_while(|byte| byte.is_ascii_digit()).count());
    ensure!(!matches!(digits, [b'0', _, ..]), "a leading zero");
    Ok(str::from_utf8(digits)?.parse()?)
}

/// Cuts at every byte near both ends, where the parser changes state, and at an odd stride between.
fn fragments(request: &[u8]) -> Vec<&[u8]> {
    let length = request.len();
    let stride = (length / 23).max(7) | 1;
    let cuts: Vec<_> =
        (0..=length).filter(|&at| at < 40 || at + 8 >= length || (at - 40) % stride == 0).collect();
    cuts.windows(2).map(|cut| &request[cut[0]..cut[1]]).collect()
}
