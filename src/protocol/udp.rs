//! The frame around each UDP datagram.
//!
//! ```text
//! | request id 2 | sequence number 2 | datagrams in the message 2 | reserved 2 | payload |
//! ```

const FRAME_BYTES: usize = 8;
/// Fits an Ethernet frame with room for tunnels, as in memcached.
const DATAGRAM_BYTES_MAX: usize = 1400;
const PAYLOAD_BYTES_MAX: usize = DATAGRAM_BYTES_MAX - FRAME_BYTES;

/// The most that a frame's 16-bit count can describe.
pub const REPLY_BYTES_MAX: usize = u16::MAX as usize * PAYLOAD_BYTES_MAX;

pub type RequestId = [u8; 2];

/// The id and payload of a request. As in memcached, one that is not a single datagram is ignored.
pub fn open(datagram: &[u8]) -> Option<(RequestId, &[u8])> {
    match datagram.split_first_chunk::<FRAME_BYTES>()? {
        (&[high, low, _, _, 0, 1, _, _], payload) => Some(([high, low], payload)),
        _ => None,
    }
}

/// The frame and payload of each datagram of a reply.
pub fn split(id: RequestId, reply: &[u8]) -> impl ExactSizeIterator<Item = ([u8; FRAME_BYTES], &[u8])> {
    let payloads = reply.chunks(PAYLOAD_BYTES_MAX);
    let count = u16::try_from(payloads.len()).expect("a reply within REPLY_BYTES_MAX").to_be_bytes();
    payloads.enumerate().map(move |(sequence, payload)| {
        let sequence = (sequence as u16).to_be_bytes();
        ([id[0], id[1], sequence[0], sequence[1], count[0], count[1], 0, 0], payload)
    })
}
