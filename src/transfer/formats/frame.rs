//! The framing of a handover and of a peer fill. Numbers are little-endian.
//!
//! ```text
//! frame:  | kind 1 | length 4 | payload |
//! ```
//!
//! A payload with several parts is a list of fields, which look like frames with a tag for a kind. A
//! reader passes over the tags that it does not know, so a later release can add some.

use std::io::{self, ErrorKind};

pub const HEAD_BYTES: usize = 5;

pub fn head(kind: u8, len: usize) -> [u8; HEAD_BYTES] {
    let [a, b, c, d] = u32::try_from(len).expect("an item has at most a gigabyte").to_le_bytes();
    [kind, a, b, c, d]
}

pub fn decode_head([kind, len @ ..]: [u8; HEAD_BYTES]) -> (u8, usize) {
    (kind, u32::from_le_bytes(len) as usize)
}

pub fn put(bytes: &mut Vec<u8>, kind: u8, payload: &[u8]) {
    bytes.extend_from_slice(&head(kind, payload.len()));
    bytes.extend_from_slice(payload);
}

pub fn put_number(bytes: &mut Vec<u8>, tag: u8, number: impl Into<u64>) {
    put(bytes, tag, &number.into().to_le_bytes());
}

/// Takes the frame or field at the start of `bytes`.
#[inline]
pub fn take<'a>(bytes: &mut &'a [u8]) -> io::Result<(u8, &'a [u8])> {
    let (head, rest) = bytes.split_first_chunk().ok_or_else(|| malformed("frame"))?;
    let (kind, len) = decode_head(*head);
    let (payload, rest) = rest.split_at_checked(len).ok_or_else(|| malformed("frame"))?;
    *bytes = rest;
    Ok((kind, payload))
}

pub fn malformed(what: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("it sent a malformed {what}"))
}

pub struct Fields<'a>(Vec<(u8, &'a [u8])>);

impl<'a> Fields<'a> {
    pub fn decode(mut payload: &'a [u8]) -> io::Result<Self> {
        let fields = std::iter::from_fn(|| (!payload.is_empty()).then(|| take(&mut payload)));
        fields.collect::<io::Result<_>>().map(Self)
    }

    pub fn all(&self, tag: u8) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter(move |field| field.0 == tag).map(|field| field.1)
    }

    pub fn bytes(&self, tag: u8) -> Option<&'a [u8]> {
        self.all(tag).next()
    }

    pub fn text(&self, tag: u8) -> Option<String> {
        self.bytes(tag).map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }

    /// An absent number is zero.
    pub fn number<T: TryFrom<u64>>(&self, tag: u8) -> io::Result<T> {
        let bytes = self.bytes(tag).map_or(Ok([0; 8]), <[u8; 8]>::try_from).ok();
        bytes.and_then(|bytes| u64::from_le_bytes(bytes).try_into().ok()).ok_or_else(|| malformed("number"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_found_among_unknown_ones_and_a_cut_one_is_an_error() {
        let mut bytes = Vec::new();
        put(&mut bytes, 200, b"from a later release");
        let first_len = bytes.len();
        put_number(&mut bytes, 1, 300_u32);
        let fields = Fields::decode(&bytes).unwrap();
        assert_eq!((fields.number::<u32>(1).unwrap(), fields.number::<u32>(2).unwrap()), (300, 0));
        assert!(fields.number::<u8>(1).is_err() && fields.number::<u64>(200).is_err());
        assert!((1..bytes.len()).all(|len| Fields::decode(&bytes[..len]).is_err() || len == first_len));
    }
}
