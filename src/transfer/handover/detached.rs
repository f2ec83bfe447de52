//! A connection on its way from a server to its successor.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use crate::store::Body;
use crate::transfer::formats::handover::ConnectionState;

/// Large values stay where they are until they are sent, so that detaching copies little.
pub enum DetachedBytes {
    Bytes(Bytes),
    Pages(Arc<Body>, Range<usize>),
}

impl DetachedBytes {
    pub fn chunks(&self) -> impl Iterator<Item = &[u8]> {
        let (bytes, pages) = match self {
            Self::Bytes(bytes) => (&bytes[..], None),
            Self::Pages(body, range) => (&[][..], Some((body, range))),
        };
        let pages = pages.into_iter().flat_map(|(body, range)| {
            body.chunks(range.start).scan(range.len(), |left, page| {
                let chunk = &page[..page.len().min(*left)];
                *left -= chunk.len();
                (!chunk.is_empty()).then_some(chunk)
            })
        });
        bytes.chunks(32 << 10).chain(pages)
    }

    fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Pages(_, range) => range.len(),
        }
    }
}

pub struct Detached {
    pub session: ConnectionState,
    /// What has not run, as a client would have sent it.
    pub input: Vec<DetachedBytes>,
    pub unsent: Vec<DetachedBytes>,
}

impl Detached {
    pub fn bytes(&self) -> usize {
        self.input.iter().chain(&self.unsent).map(DetachedBytes::len).sum()
    }
}

pub struct DetachedSocket {
    pub socket: OwnedFd,
    pub connection: Detached,
}

/// What a connection brings from the server's predecessor.
pub struct InheritedState {
    pub session: ConnectionState,
    pub input: BytesMut,
    pub unsent: Vec<DetachedBytes>,
}
