//! The epoll driver, for hosts that forbid io_uring: it reads with system calls, when a socket is ready.

use std::io::{ErrorKind, Read};

use mio::event::Event;

use super::inputs::Inputs;
use super::poller::Poller;
use super::stream_table::{DIRECT_BYTES_PER_TURN, ReadState, StreamTable};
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
    // These come first, because they must not overtake a connection's bytes in `inputs`.
    to_read.iter().filter_map(|&id| open.get(id)).for_each(|it| it.read_directly(shard, &mut budget));
    for _ in 0..to_read.len() {
        let room = inputs.room();
        let Some(id) = to_read.pop_front_if(|_| room.len() >= READ_ROOM_BYTES_MIN) else { return };
        let Some(open) = open.get_mut(id).filter(|it| it.read_state == ReadState::Readable) else { continue };
        let bytes_max @ 1.. = shard.connection(id).read_limit() else { continue };
        let has_tls = open.stream.session.is_some();
        // Records go behind the room for their plaintext.
        let bytes_max = bytes_max.min(if has_tls { (room.len() - RECORD_BYTES_MAX) / 2 } else { room.len() });
        let (plaintext, buffer) = room.split_at_mut(if has_tls { bytes_max + RECORD_BYTES_MAX } else { 0 });
        let (mut len, mut has_ended, is_readable) = match open.stream.socket.read(&mut buffer[..bytes_max]) {
            // A short read has drained the socket, which saves the call that would say so.
            Ok(len @ 1..) => (len, false, len == bytes_max || open.peer_has_closed),
            Err(error) if error.kind() == ErrorKind::Interrupted => (0, false, true),
            result => (0, !result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock), false),
        };
        if has_tls && len > 0 {
            (len, has_ended) = open.stream.decrypt(id, &buffer[..len], plaintext, shard);
            has_ended |= open.stream.wants_write() && open.await_room(poller).is_err();
        }
        inputs.push_read(id, 0..len, has_ended);
        if is_readable {
            to_read.push_back(id);
        } else {
            open.read_state = ReadState::Idle;
            let coming = if has_tls { 0 } else { shard.connection(id).fillable_len().saturating_sub(len) };
            marks.set(id, &open.stream.socket, coming);
        }
    }
}
