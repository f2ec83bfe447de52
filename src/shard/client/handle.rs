//! One connection, as its driver sees it.

use std::io::IoSliceMut;

use super::clients::Clients;
use crate::base::counters::Event;
use crate::observe::peer::{CloseReason, Peer};
use crate::shard::context::{ConnectionId, Context};
use crate::transfer::handover::{Detached, InheritedState};

pub struct ConnectionHandle<'a> {
    pub(in crate::shard) id: ConnectionId,
    pub(in crate::shard) clients: &'a mut Clients,
    pub(in crate::shard) cx: &'a mut Context,
}

impl<'a> ConnectionHandle<'a> {
    pub fn peer(self) -> &'a Peer {
        &self.cx.peers[self.id]
    }

    /// How many bytes the driver may read next. After a zero it waits for `Notice::Read`.
    #[inline]
    pub fn read_limit(self) -> usize {
        let has_buffer_room = self.clients.has_buffer_room();
        self.clients.get_mut(self.id).input.read_limit(has_buffer_room)
    }

    /// How much of a large value is still to come, or 0 unless the next bytes are worth a `fill_upload`.
    #[inline]
    pub fn fillable_len(self) -> usize {
        self.clients.get(self.id).input.fillable_len()
    }

    /// Lets `read` put up to `arrived` bytes straight into that value's pages, and the next ones into `after`.
    /// Returns how many went to each. The shard must have had all earlier input, and `after` is the next.
    pub fn fill_upload(
        self,
        arrived: usize,
        after: &mut [u8],
        read: impl FnOnce(&mut [IoSliceMut]) -> usize,
    ) -> (usize, usize) {
        let connection = self.clients.get_mut(self.id);
        let (paged_len, after_len) = connection.input.fill_upload((arrived, after), read);
        if paged_len > 0 {
            connection.count_input(paged_len, self.cx.now.micros);
            self.cx.counters.add(Event::BytesRead, paged_len);
        }
        (paged_len, after_len)
    }

    /// Says that its socket can take more. It may have closed since.
    pub fn note_writable(self) {
        self.clients.note_writable(self.id);
    }

    /// Drops its input and unsent replies, and closes it once its round has ended.
    pub fn close(self, reason: CloseReason) {
        self.clients.ask_to_close(self.id, reason, self.cx);
    }

    /// Makes it close once it has been answered, unless it is in the middle of a request.
    pub fn end_between_requests(self) {
        self.clients.get_mut(self.id).input.end_between_requests();
        self.clients.settle(self.id, self.cx);
    }

    /// `None` if it cannot go to a successor. No turn may follow.
    pub fn detach(self) -> Option<Detached> {
        self.clients.get_mut(self.id).detach(&self.cx.peers[self.id])
    }

    /// Call it for a new connection, once any handshake is over. `names` gives those of its certificate.
    pub fn admit(self, names: impl FnOnce() -> Vec<String>) {
        let Self { id, clients, cx } = self;
        let (gate, connection) = clients.at_gate(id);
        if !gate.has_tenants() || !connection.is_open() {
            return;
        }
        let mut peer = cx.peers[id].clone();
        peer.certify(names());
        // A datagram's input is on its way, and finds the parser locked.
        if let Err(exclusion) = gate.admit((id, connection), peer, false, cx)
            && cx.peers[id].listener.is_some()
        {
            connection.turn_away(exclusion.line());
            clients.note_writable(id);
            clients.settle(id, cx);
        }
    }

    /// Makes a connection that has just been opened go on where it stood in the predecessor.
    pub fn attach(self, mut inherited: InheritedState) {
        let Self { id, clients, cx } = self;
        inherited.session.user.as_ref().inspect(|user| cx.peers[id].stay_logged_in(user));
        let tenant = inherited.session.tenant.take();
        clients.get_mut(id).attach(inherited, cx.now.micros);
        clients.note_writable(id);
        let (gate, connection) = clients.at_gate(id);
        let is_admitted = gate.admit((id, connection), cx.peers[id].clone(), true, cx).is_ok();
        if !is_admitted || connection.tenant_name() != tenant || gate.is_revoked(id, connection, cx) {
            clients.ask_to_close(id, CloseReason::Revoked, cx);
        }
        clients.settle(id, cx);
    }
}
