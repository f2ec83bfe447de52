//! A command that takes many reads to arrive, and holds memory until it has.

use super::charge::Charge;
use super::upload::Upload;

pub struct Transfer {
    pub charge: Charge,
    pub content: Content,
}

#[allow(clippy::large_enum_variant, reason = "a transfer is boxed, and most are uploads")]
pub enum Content {
    Upload(Upload),
    /// A long line of keys, which lies in the connection's input until its last key has run.
    Line {
        is_refused: bool,
    },
}

impl Transfer {
    pub fn refuse(&mut self) {
        match &mut self.content {
            Content::Upload(upload) => upload.refuse(),
            Content::Line { is_refused } => *is_refused = true,
        }
        self.charge.release();
    }

    pub fn upload(&self) -> Option<&Upload> {
        if let Content::Upload(upload) = &self.content { Some(upload) } else { None }
    }

    pub fn is_line(&self) -> bool {
        matches!(self.content, Content::Line { .. })
    }

    /// How much more it has memory for, given the input that its connection holds.
    pub fn room(&self, unparsed_len: usize) -> usize {
        self.upload().map_or(self.charge.bytes(), Upload::room).saturating_sub(unparsed_len)
    }
}
