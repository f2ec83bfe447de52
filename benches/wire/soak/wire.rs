//! The soak test's commands and their outcomes, in each of the three protocols.

use std::io::Write;

use anyhow::{Result, bail, ensure};

use crate::binary::{self, HEADER_BYTES, REQUEST, RESPONSE};
use crate::client::Client;
use crate::items::{key, push_all};
use crate::load::Protocol;

pub enum Command {
    Get,
    Set { value: Vec<u8>, flags: u32, ttl: u32 },
    Append { value: Vec<u8> },
    Increment { by: u64 },
    Touch { ttl: u32 },
    Delete,
}

pub enum Outcome {
    Value { value: Vec<u8>, flags: u32 },
    Number(u64),
    Done,
    Absent,
    OutOfMemory,
}

pub fn queue(client: &mut Client, protocol: Protocol, id: u64, command: &Command) -> Result<()> {
    let (out, key) = (&mut client.queued, key(id));
    let line = match protocol {
        Protocol::Text => text_line(str::from_utf8(&key)?, command),
        Protocol::Meta => meta_line(str::from_utf8(&key)?, command),
        Protocol::Binary => {
            push_packet(out, &key, command);
            return Ok(());
        }
    };
    write!(out, "{line}\r\n")?;
    if let Command::Set { value, .. } | Command::Append { value } = command {
        push_all(out, &[value, b"\r\n"]);
    }
    Ok(())
}

fn text_line(key: &str, command: &Command) -> String {
    match command {
        Command::Get => format!("get {key}"),
        Command::Set { value, flags, ttl } => format!("set {key} {flags} {ttl} {}", value.len()),
        Command::Append { value } => format!("append {key} 0 0 {}", value.len()),
        Command::Increment { by } => format!("incr {key} {by}"),
        Command::Touch { ttl } => format!("touch {key} {ttl}"),
        Command::Delete => format!("delete {key}"),
    }
}

fn meta_line(key: &str, command: &Command) -> String {
    match command {
        Command::Get => format!("mg {key} f v"),
        Command::Set { value, flags, ttl } => format!("ms {key} {} F{flags} T{ttl}", value.len()),
        Command::Append { value } => format!("ms {key} {} MA", value.len()),
        Command::Increment { by } => format!("ma {key} D{by} v"),
        Command::Touch { ttl } => format!("mg {key} T{ttl}"),
        Command::Delete => format!("md {key}"),
    }
}

fn push_packet(out: &mut Vec<u8>, key: &[u8], command: &Command) {
    const DO_NOT_CREATE: [u8; 4] = [0xff; 4];
    let (opcode, extras, value): (u8, Vec<u8>, &[u8]) = match command {
        Command::Get => (binary::GET, vec![], &[]),
        Command::Set { value, flags, ttl } => {
            (binary::SET, [flags.to_be_bytes(), ttl.to_be_bytes()].concat(), value)
        }
        Command::Append { value } => (binary::APPEND, vec![], value),
        Command::Increment { by } => {
            (binary::INCREMENT, [&by.to_be_bytes()[..], &[0; 8], &DO_NOT_CREATE].concat(), &[])
        }
        Command::Touch { ttl } => (binary::TOUCH, ttl.to_be_bytes().into(), &[]),
        Command::Delete => (binary::DELETE, vec![], &[]),
    };
    binary::push_head(out, REQUEST, opcode, &extras, key, value.len());
    out.extend_from_slice(value);
}

pub fn read(client: &mut Client, protocol: Protocol, id: u64, command: &Command) -> Result<Outcome> {
    if let Protocol::Binary = protocol {
        return read_packet(client, command);
    }
    let line = client.line()?;
    Ok(match (command, &line.split(' ').collect::<Vec<_>>()[..]) {
        (Command::Get, ["VALUE", name, flags, size]) if name.as_bytes() == key(id) => {
            let value = client.data_block(size.parse()?)?;
            client.expect("END")?;
            Outcome::Value { value, flags: flags.parse()? }
        }
        (Command::Get, ["VA", size, flags]) => Outcome::Value {
            value: client.data_block(size.parse()?)?,
            flags: flags.trim_start_matches('f').parse()?,
        },
        (Command::Increment { .. }, ["VA", _]) => Outcome::Number(client.line()?.parse()?),
        (_, ["STORED" | "TOUCHED" | "DELETED" | "HD"]) => Outcome::Done,
        (_, ["END" | "NOT_FOUND" | "NOT_STORED" | "EN" | "NF" | "NS"]) => Outcome::Absent,
        (_, ["SERVER_ERROR", "out", "of", "memory", ..]) => Outcome::OutOfMemory,
        (Command::Increment { .. }, [number]) => Outcome::Number(number.parse()?),
        _ => bail!("key {id} was answered {line:?}"),
    })
}

fn read_packet(client: &mut Client, command: &Command) -> Result<Outcome> {
    const SUCCESS: u16 = 0x00;
    const NOT_FOUND: u16 = 0x01;
    const NOT_STORED: u16 = 0x05;
    const OUT_OF_MEMORY: u16 = 0x82;
    let header = client.bytes(HEADER_BYTES)?;
    ensure!(header[0] == RESPONSE, "not a response: {}", header.escape_ascii());
    let body = client.bytes(u32::from_be_bytes(header[8..12].try_into()?) as usize)?;
    Ok(match (command, u16::from_be_bytes([header[6], header[7]]), body.split_first_chunk()) {
        (Command::Get, SUCCESS, Some((flags, value))) => {
            Outcome::Value { value: value.into(), flags: u32::from_be_bytes(*flags) }
        }
        (Command::Increment { .. }, SUCCESS, _) => Outcome::Number(u64::from_be_bytes(body[..].try_into()?)),
        (_, SUCCESS, _) => Outcome::Done,
        (_, NOT_FOUND | NOT_STORED, _) => Outcome::Absent,
        (_, OUT_OF_MEMORY, _) => Outcome::OutOfMemory,
        (_, status, _) => bail!("status {status:#x}: {}", body.escape_ascii()),
    })
}
