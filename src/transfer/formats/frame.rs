//! The framing of a handover and of a peer fill. Numbers are little-endian.
//!
//! ```text
//! frame:  | kind 1 | length 4 | payload |
//! ```
//!
//! A payload with several parts is a list of fields, which look like frames with a tag for a kind. A
//! reader passes over the tags that it does not know, so a later release can add some.

use std::io::{self, ErrorKind};
use std::iter;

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

/// The payload of the first field with `tag`. [`message!`] has checked the list.
pub fn find(fields: &[u8], tag: u8) -> Option<&[u8]> {
    all(fields).find(|field| field.0 == tag).map(|field| field.1)
}

/// The frames or fields in `bytes`, up to one that is cut short.
pub fn all(mut bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    iter::from_fn(move || take(&mut bytes).ok())
}

/// What a [`message!`] can hold. An absent field is zero, false or empty.
pub trait Field: Sized {
    fn put(&self, bytes: &mut Vec<u8>, tag: u8);
    fn get(fields: &[u8], tag: u8) -> Option<Self>;
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Field for $type {
            fn put(&self, bytes: &mut Vec<u8>, tag: u8) {
                put(bytes, tag, &(*self as u64).to_le_bytes());
            }

            fn get(fields: &[u8], tag: u8) -> Option<Self> {
                u64::from_le_bytes(find(fields, tag).unwrap_or(&[0; 8]).try_into().ok()?).try_into().ok()
            }
        }
    )*};
}
numbers!(u32, u64, usize);

/// 0.2.0 writes some as a number, and others as an empty field that is there or not. It reads this as both.
impl Field for bool {
    fn put(&self, bytes: &mut Vec<u8>, tag: u8) {
        self.then_some(1_u64).put(bytes, tag);
    }

    fn get(fields: &[u8], tag: u8) -> Option<Self> {
        Some(find(fields, tag).is_some_and(|payload| payload != [0; 8]))
    }
}

impl Field for String {
    fn put(&self, bytes: &mut Vec<u8>, tag: u8) {
        put(bytes, tag, self.as_bytes());
    }

    fn get(fields: &[u8], tag: u8) -> Option<Self> {
        Some(String::from_utf8_lossy(find(fields, tag).unwrap_or_default()).into())
    }
}

impl Field for Vec<String> {
    fn put(&self, bytes: &mut Vec<u8>, tag: u8) {
        self.iter().for_each(|text| text.put(bytes, tag));
    }

    fn get(fields: &[u8], tag: u8) -> Option<Self> {
        Some(all(fields).filter(|it| it.0 == tag).map(|it| String::from_utf8_lossy(it.1).into()).collect())
    }
}

impl<T: Field> Field for Option<T> {
    fn put(&self, bytes: &mut Vec<u8>, tag: u8) {
        self.iter().for_each(|value| value.put(bytes, tag));
    }

    fn get(fields: &[u8], tag: u8) -> Option<Self> {
        find(fields, tag).map_or(Some(None), |_| T::get(fields, tag).map(Some))
    }
}

/// Defines a struct whose payload is a list of fields, each given as `TAG name: Type`.
macro_rules! message {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $tag:literal $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl $name {
            pub fn encode(&self) -> Vec<u8> {
                let mut bytes = Vec::new();
                $(frame::Field::put(&self.$field, &mut bytes, $tag);)*
                bytes
            }

            pub fn decode(fields: &[u8]) -> std::io::Result<Self> {
                let len: usize = frame::all(fields).map(|field| frame::HEAD_BYTES + field.1.len()).sum();
                let get = || Some(Self { $($field: frame::Field::get(fields, $tag)?,)* });
                get().filter(|_| len == fields.len()).ok_or_else(|| frame::malformed("message"))
            }
        }
    };
}
pub(super) use message;
