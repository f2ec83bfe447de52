//! Writes one reply into memory that the caller provides.

use crate::base::keys;
use crate::base::operation::{Item, PAGE_BYTES};

/// The room that any one reply needs, apart from the pages of a large value.
pub const REPLY_BYTES_MAX: usize = PAGE_BYTES + 1024;

/// From 10 to 999: the digits, and in the last byte their count.
static DIGITS: [[u8; 4]; 1000] = {
    let (mut table, mut number) = ([[0; 4]; 1000], 10);
    while number < 1000 {
        let [a, b, c] =
            [b'0' + (number / 100) as u8, b'0' + (number / 10 % 10) as u8, b'0' + (number % 10) as u8];
        table[number] = if number < 100 { [b, c, 0, 2] } else { [a, b, c, 3] };
        number += 1;
    }
    table
};

pub type ReplyBuffer = [u8; REPLY_BYTES_MAX];

pub struct Writer<'a> {
    room: &'a mut ReplyBuffer,
    len: usize,
    body_at: Option<usize>,
}

#[derive(Clone, Copy)]
pub struct Rendered {
    pub len: usize,
    /// Where the pages of the value belong, if the reply has a value.
    pub body_at: Option<usize>,
}

impl<'a> Writer<'a> {
    #[inline(always)]
    pub fn render(room: &'a mut ReplyBuffer, write: impl FnOnce(&mut Self)) -> Rendered {
        let mut writer = Self { room, len: 0, body_at: None };
        write(&mut writer);
        Rendered { len: writer.len, body_at: writer.body_at }
    }

    #[inline(always)]
    pub fn put(&mut self, bytes: &[u8]) {
        self.room[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }

    #[inline(always)]
    pub fn put_key(&mut self, key: &[u8]) {
        // A length known to fit a byte spares the bounds checks of what follows.
        let key = &key[..usize::from(key.len() as u8)];
        keys::copy(&mut self.room[self.len..], key);
        self.len += key.len();
    }

    #[inline(always)]
    pub fn put_number(&mut self, number: u64) {
        match number {
            ..10 => self.put(&[b'0' + number as u8]),
            10..1000 => {
                let digits = &DIGITS[number as usize];
                self.room[self.len..][..4].copy_from_slice(digits);
                self.len += usize::from(digits[3]);
            }
            _ => self.len += usize::from(write_long_number(&mut self.room[self.len..], number)),
        }
    }

    #[inline(always)]
    pub fn put_value(&mut self, item: &Item) {
        self.body_at = Some(self.len);
        self.put(item.inline);
    }

    #[inline(always)]
    pub fn put_line(&mut self, line: &str) {
        self.put(line.as_bytes());
        self.put(b"\r\n");
    }
}

#[inline(never)]
fn write_long_number(room: &mut [u8], number: u64) -> u8 {
    let mut digits = itoa::Buffer::new();
    let digits = digits.format(number).as_bytes();
    room[..digits.len()].copy_from_slice(digits);
    digits.len() as u8
}
