//! The epoll driver, for hosts that forbid io_uring: it reads with system calls, when a socket is ready.

use mio::event::Event;

use super::inputs::Inputs;
use super::poller::Poller;
use super::stream_table::{DIRECT_BYTES_PER_TURN, ReadState, Received, StreamTable};
use crate::shard::{ConnectionId, Shard};
use crate::tls::RECORD_BYTES_MAX;

/// With less room than this left for input, the other connections wait for the next turn.
const READ_ROOM_BYTES_MIN: usize = 64 << 10;

#[inline]
pub fn note_input(table: &mut StreamTable, id: ConnectionId, event: &Event) {
    let Some(open) = table.open.get_mut(id) else { return };
    open.peer_has_closed |= event.is_read_closed() || event.is_error();
    if open.read_state == ReadState::Idle && (event.is_readable() || open.peer_has_closed) {
        open.read_state = ReadState::Readable;
        table.to_read.push_back(id);
    }
}

/// Reads once from each socket that is ready, for as long as `inputs` has room.
#[inline]
pub fn read(table: &mut StreamTable, shard: &mut Shard, inputs: &mut Inputs, poller: &Poller) {
    let (StreamTable { open, to_read, marks, .. }, mut budget) = (table, DIRECT_BYTES_PER_TURN);
    let mut unfinished = 0;
    for _ in 0..to_read.len() {
        let room = inputs.room();
        let Some(id) = to_read.pop_front_if(|_| room.len() >= READ_ROOM_BYTES_MIN && budget > 0) else {
            break;
        };
        let Some(open) = open.get_mut(id).filter(|it| it.read_state == ReadState::Readable) else { continue };
        let bytes_max @ 1.. = shard.connection(id).read_limit() else { continue };
        let has_tls = open.stream.session.is_some();
        // Records go behind the room for their plaintext.
        let bytes_max = bytes_max.min(if has_tls { (room.len() - RECORD_BYTES_MAX) / 2 } else { room.len() });
        let (plaintext, buffer) = room.split_at_mut(if has_tls { bytes_max + RECORD_BYTES_MAX } else { 0 });
        let Received { mut len, mut has_ended, would_block } =
            open.read(shard, &mut buffer[..bytes_max], &mut budget);
        // A short read has drained the socket, which saves the call that would say so.
        let is_readable = !has_ended && !would_block && (!open.is_drained || open.peer_has_closed);
        if has_tls && len > 0 {
            (len, has_ended) = open.stream.decrypt(id, &buffer[..len], plaintext, shard);
            has_ended |= open.stream.wants_write() && open.await_room(poller).is_err();
        }
        inputs.push_read(id, 0..len, has_ended);
        // Until the end, so that one that is listed twice is read once. Pages must not overtake `inputs`.
        open.read_state = ReadState::Idle;
        if is_readable {
            to_read.push_back(id);
            unfinished += 1;
        } else {
            marks.set(id, &open.stream.socket, open.fillable_len(shard).saturating_sub(len));
        }
    }
    for &id in to_read.iter().rev().take(unfinished) {
        open.get_mut(id).expect("it has just been read").read_state = ReadState::Readable;
    }
}
