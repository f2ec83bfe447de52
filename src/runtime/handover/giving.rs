//! Freezes the server, and gives all that it has to its successor.

use std::time::{Duration, Instant};

use socket2::SockRef;

use super::listener::Successor;
use crate::config::Failure;
use crate::disk::flash::SealRecipient;
use crate::host::clock::Clock;
use crate::host::notify;
use crate::net::WorkerGroup;
use crate::transfer::handover::{self, GIVING_TIMEOUT_MICROS, Outgoing};
use crate::transfer::link::block_on;

/// A key that a client waits for queues behind what the socket holds, which the kernel makes twice this.
const SOCKET_BYTES: usize = 64 << 10;

pub fn give(
    Successor { pid, socket, link }: Successor,
    context: &WorkerGroup,
    mut clock: Clock,
) -> Result<(), Failure> {
    let (shared, started) = (context.shared(), Instant::now());
    notify::main_pid(pid);
    let (connections, deleted) = context.freeze();
    let flash_seal = context.flash().map(|(files, _)| files.seal(SealRecipient::Successor));
    let (count, server) = (connections.len(), (&shared.config, &*shared.warming));
    let outgoing = Outgoing { connections, deleted, flash_seal };
    let items = socket
        .set_write_timeout(Some(Duration::from_micros(GIVING_TIMEOUT_MICROS)))
        .and_then(|()| SockRef::from(&socket).set_send_buffer_size(SOCKET_BYTES))
        .and_then(|()| block_on(handover::give(link, shared.idle_stores(), outgoing, server, || clock.now())))
        .map_err(|error| Failure::system(format!("the handover to process {pid} broke off: {error}")))?;
    let seconds = started.elapsed().as_secs_f64();
    log::info!("handed {count} connections and {items} items to process {pid} in {seconds:.2} s");
    Ok(())
}
