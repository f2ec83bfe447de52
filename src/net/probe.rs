//! Tells a client that has gone from one that has only ended its input, without sending it a byte.

use std::io::ErrorKind;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};

const KEEPALIVE_PAUSE: Duration = Duration::from_secs(5);

/// Over TCP, the client's host tells of the close only in answer to data, or to a keepalive once it has
/// forgotten the connection. So ask again later.
pub fn has_peer_gone(socket: &Socket) -> bool {
    // A Unix socket refuses this, and knows of a close at once.
    _ = socket
        .set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_PAUSE).with_interval(KEEPALIVE_PAUSE));
    socket
        .send_with_flags(&[], libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT)
        .is_err_and(|error| !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted))
}
