//! Renders outcomes, answers and stats in each dialect.

mod binary;
mod classic;
mod meta;
mod writer;

pub use writer::{REPLY_BYTES_MAX, Rendered, ReplyBuffer};

use self::writer::Writer;
use super::answer::Answer;
use super::dialect::{BASE64, Dialect};
use super::packet::ResponseHeader;
use super::request::Options;
use crate::base::operation::{Now, Outcome};

#[inline(always)]
pub fn render(
    room: &mut ReplyBuffer,
    key: &[u8],
    options: &Options,
    outcome: &Outcome,
    now: Now,
) -> Rendered {
    Writer::render(
        room,
        #[inline(always)]
        |out| match options.dialect {
            Dialect::Retrieval { with_cas, is_last } => {
                if let Outcome::Found(item) = outcome {
                    classic::put_retrieved(out, key, item, with_cas);
                }
                if is_last {
                    out.put(b"END\r\n");
                }
            }
            Dialect::Text { noreply: true } => {}
            Dialect::Text { noreply: false } => match outcome {
                Outcome::Stored { .. } => out.put(b"STORED\r\n"),
                Outcome::Counted { number, .. } => {
                    out.put_number(*number);
                    out.put(b"\r\n");
                }
                _ => out.put_line(classic::line(&options.op, outcome)),
            },
            Dialect::Meta(ref wants) => meta::put(out, key, options, wants, outcome, now),
            Dialect::Binary { opcode, opaque } => binary::put(out, opcode, opaque, key, outcome),
        },
    )
}

pub fn answer(room: &mut ReplyBuffer, answer: &Answer, dialect: &Dialect) -> Rendered {
    Writer::render(room, |out| match *dialect {
        Dialect::Text { noreply: true } => {}
        Dialect::Binary { opcode, opaque } => {
            binary::put_status(out, opcode, opaque, answer.status, answer.body)
        }
        _ => out.put_line(answer.line),
    })
}

pub fn answer_bytes(text: &Answer, dialect: &Dialect) -> Vec<u8> {
    let room = &mut [0; REPLY_BYTES_MAX];
    let len = answer(room, text, dialect).len;
    room[..len].to_vec()
}

/// Neither a name nor a value may hold a line end, nor a name a space.
pub fn stats(dialect: &Dialect, stats: impl IntoIterator<Item = (String, String)>) -> Vec<u8> {
    let mut out = Vec::new();
    if let Dialect::Binary { opcode, opaque } = *dialect {
        for (name, value) in stats.into_iter().chain([Default::default()]) {
            let header = ResponseHeader { key_len: name.len(), value_len: value.len(), ..Default::default() };
            out.extend(
                [&header.bytes(opcode, opaque), name.as_bytes(), value.as_bytes()].into_iter().flatten(),
            );
        }
    } else {
        for (name, value) in stats {
            out.extend([b"STAT ", name.as_bytes(), b" ", value.as_bytes(), b"\r\n"].into_iter().flatten());
        }
        out.extend(b"END\r\n");
    }
    out
}

/// A key as `mgdump` lists it: a command that fetches it.
pub fn put_fetch_command(out: &mut Vec<u8>, key: &[u8]) {
    use base64::Engine;
    out.extend(b"mg ");
    if key.iter().all(u8::is_ascii_graphic) {
        out.extend(key);
    } else {
        out.extend(BASE64.encode(key).bytes().chain(*b" b"));
    }
    out.extend(b"\r\n");
}
