//! Packets of the binary protocol, sent and read through a `Client`.

use std::io::{Read, Write};

use bytes::{Buf, BufMut};

use super::{Client, Stats};

pub const HEADER_BYTES: usize = 24;

pub mod opcode {
    pub const GET: u8 = 0x00;
    pub const SET: u8 = 0x01;
    pub const ADD: u8 = 0x02;
    pub const DELETE: u8 = 0x04;
    pub const INCREMENT: u8 = 0x05;
    pub const FLUSH: u8 = 0x08;
    pub const GETQ: u8 = 0x09;
    pub const NOOP: u8 = 0x0a;
    pub const VERSION: u8 = 0x0b;
    pub const GETKQ: u8 = 0x0d;
    pub const APPEND: u8 = 0x0e;
    pub const STAT: u8 = 0x10;
    pub const SETQ: u8 = 0x11;
    pub const TOUCH: u8 = 0x1c;
    pub const GAT: u8 = 0x1d;
    pub const SASL_LIST: u8 = 0x20;
    pub const SASL_AUTH: u8 = 0x21;
}

pub mod status {
    pub const OK: u16 = 0x00;
    pub const NOT_FOUND: u16 = 0x01;
    pub const TOO_LARGE: u16 = 0x03;
    pub const INVALID: u16 = 0x04;
    pub const AUTH_ERROR: u16 = 0x20;
    pub const UNKNOWN_COMMAND: u16 = 0x81;
}

/// A request or a reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Packet {
    pub opcode: u8,
    pub status: u16,
    pub opaque: u32,
    pub cas: u64,
    pub extras: Vec<u8>,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

impl Packet {
    pub fn new(opcode: u8, key: &str) -> Self {
        Self { opcode, key: key.into(), ..Self::default() }
    }

    /// A SET with no flags and no expiry.
    pub fn set(key: &str, value: impl AsRef<[u8]>) -> Self {
        Self::new(opcode::SET, key).with_extras([0; 8]).with_value(value)
    }

    pub fn with_extras(self, extras: impl AsRef<[u8]>) -> Self {
        Self { extras: extras.as_ref().into(), ..self }
    }

    pub fn with_value(self, value: impl AsRef<[u8]>) -> Self {
        Self { value: value.as_ref().into(), ..self }
    }

    pub fn encode(&self) -> Vec<u8> {
        let body = [&self.extras[..], &self.key, &self.value].concat();
        let mut bytes = vec![0x80, self.opcode];
        bytes.put_u16(self.key.len() as u16);
        bytes.put_slice(&[self.extras.len() as u8, 0, 0, 0]);
        bytes.put_u32(body.len() as u32);
        bytes.put_u32(self.opaque);
        bytes.put_u64(self.cas);
        bytes.put_slice(&body);
        bytes
    }
}

impl<S: Read + Write> Client<S> {
    #[track_caller]
    pub fn call(&mut self, request: &Packet) -> Packet {
        self.send(request.encode());
        self.read_packet()
    }

    #[track_caller]
    pub fn read_packet(&mut self) -> Packet {
        let header = self.read_bytes(HEADER_BYTES);
        assert_eq!(header[0], 0x81, "not a binary reply: \"{}\"", header.escape_ascii());
        let mut fields = &header[1..];
        let (opcode, key_bytes, extras_bytes) = (fields.get_u8(), fields.get_u16(), fields.get_u8());
        let (_data_type, status, body_bytes) = (fields.get_u8(), fields.get_u16(), fields.get_u32());
        let (opaque, cas) = (fields.get_u32(), fields.get_u64());
        let mut extras = self.read_bytes(body_bytes as usize);
        let mut key = extras.split_off(extras_bytes.into());
        let value = key.split_off(key_bytes.into());
        Packet { opcode, status, opaque, cas, extras, key, value }
    }

    #[track_caller]
    pub fn binary_stats(&mut self, group: &str) -> Stats {
        self.send(Packet::new(opcode::STAT, group).encode());
        let text = |bytes| String::from_utf8(bytes).expect("a stat in UTF-8");
        let next = || {
            let reply = self.read_packet();
            assert_eq!((reply.opcode, reply.status), (opcode::STAT, status::OK), "stats {group}");
            (!reply.key.is_empty()).then(|| (text(reply.key), text(reply.value)))
        };
        Stats(std::iter::from_fn(next).collect())
    }
}
