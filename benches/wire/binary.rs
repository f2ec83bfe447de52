//! Packets of the binary protocol.

use crate::items::push_all;

pub const HEADER_BYTES: usize = 24;
pub const CAS_OFFSET: usize = 16;

pub const REQUEST: u8 = 0x80;
pub const RESPONSE: u8 = 0x81;

pub const GET: u8 = 0x00;
pub const SET: u8 = 0x01;
pub const DELETE: u8 = 0x04;
pub const INCREMENT: u8 = 0x05;
pub const NO_OP: u8 = 0x0a;
pub const APPEND: u8 = 0x0e;
pub const TOUCH: u8 = 0x1c;

/// Appends a packet up to its value, with status, opaque and CAS all zero.
pub fn push_head(out: &mut Vec<u8>, magic: u8, opcode: u8, extras: &[u8], key: &[u8], size: usize) {
    let mut header = [0; HEADER_BYTES];
    header[0] = magic;
    header[1] = opcode;
    header[2..4].copy_from_slice(&(key.len() as u16).to_be_bytes());
    header[4] = extras.len() as u8;
    header[8..12].copy_from_slice(&((extras.len() + key.len() + size) as u32).to_be_bytes());
    push_all(out, &[&header, extras, key]);
}
