//! A stretch of a connection's replies, and where its bytes are.

use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use crate::base::operation::PAGE_BYTES;
use crate::store::Body;
use crate::store::flash::Pinned;

#[derive(Clone)]
pub enum Piece {
    /// In the output of this turn.
    Buffered(Range<usize>),
    Owned(Bytes),
    /// The pages of a value, from an offset on.
    Body(Arc<Body>, usize),
    /// A range of a value whose pages were let go while its client did not read. It is never in the output.
    Unloaded(Arc<Pinned>, Range<usize>),
}

impl Piece {
    pub fn len(&self) -> usize {
        match self {
            Self::Buffered(range) | Self::Unloaded(_, range) => range.len(),
            Self::Owned(bytes) => bytes.len(),
            Self::Body(body, offset) => body.len() - offset,
        }
    }

    pub fn advance(&mut self, count: usize) {
        match self {
            Self::Buffered(range) | Self::Unloaded(_, range) => range.start += count,
            Self::Owned(bytes) => bytes.advance(count),
            Self::Body(_, offset) => *offset += count,
        }
    }

    pub fn is_unloaded(&self) -> bool {
        matches!(self, Self::Unloaded(..))
    }

    /// Its value, if that has left the cache.
    pub fn orphan(&self) -> Option<&Arc<Body>> {
        match self {
            Self::Body(body, _) if body.is_orphan() => Some(body),
            _ => None,
        }
    }

    /// Whether it has such a value, and cannot read it from flash again.
    pub fn has_last_copy(&self) -> bool {
        self.orphan().is_some_and(|body| body.source().is_none())
    }

    /// Lets go of a value's pages if it can be read from flash again.
    pub fn unload(&mut self) {
        let Self::Body(body, offset) = self else { return };
        let Some(source) = body.source().clone() else { return };
        let skipped = if body.is_from_flash() { source.locator().address as usize % PAGE_BYTES } else { 0 };
        *self = Self::Unloaded(source, *offset - skipped..body.len() - skipped);
    }

    /// Gives up an extent that writes are waiting for. False if the value must first be read from it.
    pub fn try_unpin(&self) -> bool {
        match self {
            Self::Body(body, _) => _ = body.source().take_if(|source| source.holds_up_writes()),
            Self::Unloaded(source, _) => return !source.holds_up_writes(),
            _ => {}
        }
        true
    }
}
