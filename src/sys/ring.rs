//! A shard's io_uring, behind a safe interface.
//!
//! Sends are told not to wait, so each completes during the call that submits it, and `exchange`
//! does not return before all have. The kernel therefore never refers to a reply after that call,
//! and the only operations that stay in flight, receives and polls, refer to no connection's memory.
//! A read of a file takes over the memory that it fills.

#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{mem, process, ptr};

use io_uring::types::{CancelBuilder, Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};

use super::file_reads::FileReads;
pub use super::file_reads::{CHUNKS_MAX, ReadTarget};
pub use super::receive_buffers::{BUFFER_BYTES, Filled};
use super::receive_buffers::{GROUP, ReceiveBuffers};
use super::wide_buffer;
pub use super::wide_buffer::WIDE_BUFFER_BYTES;
use crate::sys::mapping::Mapping;

pub const SUBMISSIONS: u32 = 256;
/// Beyond this the kernel keeps completions in a list, and ends the multishot receives concerned.
const COMPLETIONS: u32 = 1024;

/// `IORING_RECVSEND_POLL_FIRST` and `IORING_RECVSEND_FIXED_BUF`.
const POLL_FIRST: u16 = 1 << 0;
const FIXED_BUFFER: u16 = 1 << 2;
const SEND_FLAGS: i32 = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

/// The caller's name for a socket. It must differ from that of a closed one whose completions may
/// still come, and have at most 56 bits.
pub type Tag = u64;

/// Waits of just this length share one timer, and so may end early. Starting and cancelling one for each
/// is a good part of what a lone request costs.
pub const SHARED_TIMER_MICROS: u64 = 20_000;
static SHARED_TIMER: Timespec = Timespec::new().nsec(SHARED_TIMER_MICROS as u32 * 1000);

const KIND_SHIFT: u32 = 56;
const RECEIVE: u64 = 1 << KIND_SHIFT;
const SEND: u64 = 2 << KIND_SHIFT;
const POLL: u64 = 3 << KIND_SHIFT;
const WAKE: u64 = 4 << KIND_SHIFT;
const IGNORED: u64 = 5 << KIND_SHIFT;
const READ: u64 = 6 << KIND_SHIFT;
const TIMER: u64 = 7 << KIND_SHIFT;

pub enum Completion {
    Received {
        tag: Tag,
        data: Filled,
        goes_on: bool,
    },
    /// The socket of an `await_input` has some, or has ended.
    Readable(Tag),
    /// The receive has ended for want of buffers, or was interrupted. Start another.
    Interrupted(Tag),
    /// The stream has ended or is broken.
    Ended(Tag),
    /// How much the socket took, or `None` if it is broken.
    Sent {
        number: usize,
        accepted: Option<usize>,
    },
    Ready(Tag),
    /// The wake-up with this number did not get through.
    WakeFailed(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FixedSend {
    Unregistered,
    /// Works wherever buffers can be registered, but takes the longer way through the file layer.
    Write,
    Send,
}

pub struct Ring {
    ring: IoUring,
    buffers: ReceiveBuffers,
    reads: FileReads,
    /// Whether a multishot receive can be told to end after so many bytes (Linux 6.17). One that
    /// cannot would let a single socket take every buffer, so older kernels receive a shot at a time.
    pub bounds_multishot: bool,
    receives_wide: bool,
    pub fixed_send: FixedSend,
    has_timer: bool,
    registered: std::ops::Range<usize>,
    headers: Vec<libc::msghdr>,
    chunks: Vec<libc::iovec>,
    vectored: Vec<(RawFd, usize)>,
}

/// Takes the sends of one `exchange`.
pub struct Sends<'ring, 'data> {
    ring: &'ring mut Ring,
    count: usize,
    data: std::marker::PhantomData<&'data mut &'data [u8]>,
}

impl<'data> Sends<'_, 'data> {
    #[inline]
    pub fn send(&mut self, socket: RawFd, number: usize, bytes: &'data [u8]) {
        let (socket, start, len) = (Fd(socket), bytes.as_ptr(), bytes.len() as u32);
        let registered = &self.ring.registered;
        let is_registered = start.addr() >= registered.start && start.addr() + bytes.len() <= registered.end;
        let send = opcode::Send::new(socket, start, len).flags(SEND_FLAGS);
        let entry = match self.ring.fixed_send {
            FixedSend::Send if is_registered => send.ioprio(FIXED_BUFFER).build(),
            FixedSend::Write if is_registered => {
                opcode::WriteFixed::new(socket, start, len, 0).rw_flags(libc::RWF_NOWAIT).build()
            }
            _ => send.build(),
        };
        self.count += 1;
        // SAFETY: `'data` outlives `exchange`, which waits for this completion.
        unsafe { self.ring.push(&entry.user_data(SEND | number as u64)) };
    }

    /// Sends the first `CHUNKS_MAX` chunks.
    pub fn send_chunks(&mut self, socket: RawFd, number: usize, chunks: impl Iterator<Item = &'data [u8]>) {
        let start = self.ring.chunks.len();
        let describe =
            |chunk: &[u8]| libc::iovec { iov_base: chunk.as_ptr().cast_mut().cast(), iov_len: chunk.len() };
        self.ring.chunks.extend(chunks.take(CHUNKS_MAX).map(describe));
        // SAFETY: all zeros is a valid, empty header.
        let mut header: libc::msghdr = unsafe { mem::zeroed() };
        header.msg_iovlen = (self.ring.chunks.len() - start) as _;
        self.ring.headers.push(header);
        self.ring.vectored.push((socket, number));
        self.count += 1;
    }
}

impl Ring {
    /// Fails unless a receive and a send really work: a sandbox may offer rings but not sockets.
    pub fn new() -> io::Result<Self> {
        let mut builder = IoUring::builder();
        builder.setup_single_issuer().setup_defer_taskrun().setup_submit_all().setup_cqsize(COMPLETIONS);
        let ring = builder
            .build(SUBMISSIONS)
            .map_err(|error| io::Error::other(format!("io_uring_setup: {error}")))?;
        // SAFETY: deferred work runs only inside this thread's calls to the ring, and `drop` cancels
        // every receive before the buffers go.
        let buffers = unsafe { ReceiveBuffers::register(&ring.submitter())? };
        let mut ring = Self {
            ring,
            buffers,
            reads: FileReads::default(),
            bounds_multishot: true,
            receives_wide: false,
            fixed_send: FixedSend::Unregistered,
            has_timer: false,
            registered: 0..0,
            headers: Vec::new(),
            chunks: Vec::new(),
            vectored: Vec::new(),
        };
        let receive = |ring: &mut Self, socket| ring.receive(socket, 0, 1);
        ring.bounds_multishot = ring.can_receive(b"?", receive)?;
        if !((ring.bounds_multishot || ring.can_receive(b"?", receive)?)
            && ring.can_send(b"?", &mut Vec::new())?)
        {
            return Err(io::Error::other("its socket operations do not work"));
        }
        ring.receives_wide = ring.bounds_multishot && ring.can_receive_wide()?;
        if !ring.receives_wide {
            ring.buffers.add_rest();
        }
        Ok(ring)
    }

    /// Kernels that bound a multishot also keep completions in the order that the wide buffer needs. That it
    /// starts over shows in the second receive.
    fn can_receive_wide(&mut self) -> io::Result<bool> {
        let receive = |ring: &mut Self, socket| ring.receive_wide(socket, 0, 1, 1);
        // SAFETY: as for the other buffers.
        let is_registered = unsafe { self.buffers.add_wide(&self.ring.submitter()) }.is_ok();
        Ok(is_registered && self.can_receive(b"?", receive)? && self.can_receive(b"!", receive)?)
    }

    fn can_receive(&mut self, byte: &[u8], receive: impl Fn(&mut Self, RawFd)) -> io::Result<bool> {
        let (ours, mut theirs) = UnixStream::pair()?;
        theirs.write_all(byte)?;
        drop(theirs);
        receive(self, ours.as_raw_fd());
        let (mut works, mut goes_on, mut done) = (false, true, Vec::new());
        while goes_on {
            self.exchange(|_| {}, Some(1_000_000), &mut done)?;
            goes_on = false;
            for completion in done.drain(..) {
                goes_on = matches!(completion, Completion::Received { goes_on: true, .. });
                if let Completion::Received { data, .. } = completion {
                    works = self.bytes(&data) == byte;
                    self.give_back(data);
                }
            }
        }
        Ok(works)
    }

    fn can_send(&mut self, byte: &[u8], done: &mut Vec<Completion>) -> io::Result<bool> {
        let ((ours, mut theirs), earlier) = (UnixStream::pair()?, done.len());
        ours.set_nonblocking(true)?;
        self.exchange(|sends| sends.send(ours.as_raw_fd(), 0, byte), None, done)?;
        let sent = done.extract_if(earlier.., |it| matches!(it, Completion::Sent { .. })).last();
        Ok(matches!(sent, Some(Completion::Sent { accepted: Some(1), .. })) && theirs.read(&mut [0])? == 1)
    }

    /// Registers the first `len` bytes of `memory`, if nothing is registered yet and the memlock limit
    /// allows. Returns the bytes registered. `done` gets what completes meanwhile.
    pub fn register(&mut self, memory: &Mapping, len: usize, done: &mut Vec<Completion>) -> usize {
        let bytes = &memory.bytes()[..len];
        let region = libc::iovec { iov_base: memory.base().as_ptr().cast(), iov_len: len };
        // SAFETY: the kernel pins the pages, and only reads them, for sends of slices that lie there.
        if unsafe { self.ring.submitter().register_buffers(&[region]) }.is_err() {
            return 0;
        }
        // The kernel would go on sending from the old pages if others came to lie at these addresses.
        memory.pin(len);
        self.registered = bytes.as_ptr().addr()..bytes.as_ptr().addr() + len;
        for way in [FixedSend::Send, FixedSend::Write] {
            self.fixed_send = way;
            if self.can_send(&bytes[..1], done).unwrap_or(false) {
                return len;
            }
        }
        (self.fixed_send, self.registered) = (FixedSend::Unregistered, 0..0);
        _ = self.ring.submitter().unregister_buffers();
        0
    }

    pub fn duplicate_descriptor(&self) -> io::Result<OwnedFd> {
        // SAFETY: the ring owns the descriptor, and outlives this borrow.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }.try_clone_to_owned()
    }

    /// # Safety
    /// The memory that `entry` names must stay valid until it completes.
    #[inline]
    unsafe fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: the caller's promise.
        while unsafe { self.ring.submission().push(entry) }.is_err() {
            if let Err(error) = self.ring.submit() {
                assert!(is_transient(&error), "io_uring_enter: {error}");
            }
        }
    }

    fn push_unborrowed(&mut self, entry: squeue::Entry, user_data: u64) {
        // SAFETY: every caller's entry names no memory, or only a static or the ring's own buffers.
        unsafe { self.push(&entry.user_data(user_data)) }
    }

    /// Receives until about `bytes_max` have come: the last buffer may go beyond.
    pub fn receive(&mut self, socket: RawFd, tag: Tag, bytes_max: usize) {
        let entry = if self.bounds_multishot {
            opcode::RecvMulti::new(Fd(socket), GROUP).total_len(bytes_max as u32).build()
        } else {
            let receive = opcode::Recv::new(Fd(socket), ptr::null_mut(), 0).buf_group(GROUP);
            receive.ioprio(POLL_FIRST).build().flags(squeue::Flags::BUFFER_SELECT)
        };
        self.push_unborrowed(entry, RECEIVE | tag);
    }

    /// How many buffers `receive` has.
    pub fn buffers(&self) -> usize {
        self.buffers.count()
    }

    /// Whether it has `receive_wide`.
    pub fn receives_wide(&self) -> bool {
        self.receives_wide
    }

    /// Like `receive`, but in pieces of up to `piece_bytes`. Their buffer is used again only once all are back.
    pub fn receive_wide(&mut self, socket: RawFd, tag: Tag, piece_bytes: usize, bytes_max: usize) {
        let receive = opcode::RecvMulti::new(Fd(socket), wide_buffer::GROUP).len(piece_bytes as u32);
        self.push_unborrowed(receive.total_len(bytes_max as u32).build(), RECEIVE | tag);
    }

    /// A receive that takes nothing, for a caller that then reads the socket itself.
    pub fn await_input(&mut self, socket: RawFd, tag: Tag) {
        self.push_unborrowed(opcode::PollAdd::new(Fd(socket), libc::POLLIN as u32).build(), RECEIVE | tag);
    }

    /// Completes once, when the descriptor has one of `events` or an error, or its peer has half-closed.
    pub fn poll(&mut self, descriptor: RawFd, tag: Tag, events: i16) {
        self.push_unborrowed(opcode::PollAdd::new(Fd(descriptor), events as u32).build(), POLL | tag);
    }

    /// Fills `target`, or its first `CHUNKS_MAX` parts, from a file. It comes back through `pop_read`.
    pub fn read(&mut self, file: RawFd, offset: u64, target: Box<dyn ReadTarget>) {
        let (entry, number) = self.reads.begin(file, offset, target);
        // SAFETY: `reads` keeps that memory until `reap` has seen this completion.
        unsafe { self.push(&entry.user_data(READ | number as u64)) };
    }

    /// A read that has ended, with the number of bytes, or `None` after an error.
    pub fn pop_read(&mut self) -> Option<(Box<dyn ReadTarget>, Option<usize>)> {
        self.reads.pop_finished()
    }

    /// Ends the wait of another ring.
    pub fn wake(&mut self, ring: RawFd, number: usize) {
        let message = opcode::MsgRingData::new(Fd(ring), 0, IGNORED, None).build();
        self.push_unborrowed(message.flags(squeue::Flags::SKIP_SUCCESS), WAKE | number as u64);
    }

    /// The receive ends as `Interrupted`, after any data that it has taken.
    pub fn cancel_receive(&mut self, tag: Tag) {
        let cancel = opcode::AsyncCancel::new(RECEIVE | tag).build();
        self.push_unborrowed(cancel.flags(squeue::Flags::SKIP_SUCCESS), IGNORED);
    }

    /// A receive in flight would keep the socket open, so it is cancelled first.
    pub fn close(&mut self, socket: OwnedFd, tag: Tag, is_receiving: bool) {
        let cancel = is_receiving.then(|| opcode::AsyncCancel::new(RECEIVE | tag).build());
        for entry in cancel.into_iter().chain([opcode::Close::new(Fd(socket.into_raw_fd())).build()]) {
            self.push_unborrowed(entry.flags(squeue::Flags::SKIP_SUCCESS), IGNORED);
        }
    }

    #[inline]
    pub fn bytes<'a>(&'a self, data: &'a Filled) -> &'a [u8] {
        self.buffers.bytes(data)
    }

    #[inline]
    pub fn give_back(&mut self, data: Filled) {
        self.buffers.give_back(data);
    }

    /// Submits all that is queued and the sends that `fill` adds, and collects completions: in one
    /// system call, as a rule. It waits up to `wait_micros` for a completion beside those of the sends.
    #[inline]
    pub fn exchange<'data>(
        &mut self,
        fill: impl FnOnce(&mut Sends<'_, 'data>),
        wait_micros: Option<u64>,
        done: &mut Vec<Completion>,
    ) -> io::Result<()> {
        // Unwinding would free memory that a queued send refers to.
        let exchange = AssertUnwindSafe(|| self.exchange_or_panic(fill, wait_micros, done));
        catch_unwind(exchange).unwrap_or_else(|_| process::abort())
    }

    #[inline]
    fn exchange_or_panic<'data>(
        &mut self,
        fill: impl FnOnce(&mut Sends<'_, 'data>),
        wait_micros: Option<u64>,
        done: &mut Vec<Completion>,
    ) -> io::Result<()> {
        let mut sends = Sends { ring: self, count: 0, data: std::marker::PhantomData };
        fill(&mut sends);
        let mut unfinished = sends.count;
        self.push_vectored();
        let mut wait = wait_micros.map(|micros| (unfinished + 1, micros));
        loop {
            match self.enter(wait.take()) {
                Err(error) if !is_transient(&error) => {
                    // Returning would free memory that a queued send refers to.
                    assert_eq!(unfinished, 0, "io_uring_enter: {error}");
                    return Err(error);
                }
                _ => unfinished -= self.reap(done),
            }
            if unfinished == 0 {
                self.headers.clear();
                self.chunks.clear();
                return Ok(());
            }
        }
    }

    /// Only now have the vectors stopped growing, so only now can they be pointed to.
    fn push_vectored(&mut self) {
        let mut chunks = self.chunks.as_mut_ptr();
        for index in 0..self.vectored.len() {
            let ((socket, number), header) = (self.vectored[index], &mut self.headers[index]);
            header.msg_iov = chunks;
            chunks = chunks.wrapping_add(header.msg_iovlen as _);
            let entry = opcode::SendMsg::new(Fd(socket), header).flags(SEND_FLAGS as u32).build();
            // SAFETY: `exchange` keeps the headers, the chunks and their data until this completes.
            unsafe { self.push(&entry.user_data(SEND | number as u64)) };
        }
        self.vectored.clear();
    }

    /// `wait` is for how many completions, and for how many microseconds at most.
    #[inline]
    fn enter(&mut self, wait: Option<(usize, u64)>) -> io::Result<usize> {
        let Some((completions, micros)) = wait else {
            let queued = self.ring.submission().len() as u32;
            // SAFETY: there is no argument. `GETEVENTS` runs the deferred work, which is what receives.
            return unsafe {
                self.ring.submitter().enter::<libc::sigset_t>(queued, 0, EnterFlags::GETEVENTS.bits(), None)
            };
        };
        if micros == SHARED_TIMER_MICROS && !mem::replace(&mut self.has_timer, true) {
            self.push_unborrowed(opcode::Timeout::new(&SHARED_TIMER).build(), TIMER);
        }
        let timeout = Timespec::from(std::time::Duration::from_micros(micros));
        let is_timed = self.has_timer && micros >= SHARED_TIMER_MICROS;
        let args = if is_timed { SubmitArgs::new() } else { SubmitArgs::new().timespec(&timeout) };
        // Otherwise an idle server shows as a host whose every core waits for a disk.
        let flags = if self.ring.params().is_feature_no_iowait() {
            EnterFlags::NO_IOWAIT
        } else {
            EnterFlags::empty()
        };
        self.ring.submitter().submit_with_args_and_flags(completions, &args, flags)
    }

    /// Returns the number of sends among the completions.
    #[inline]
    fn reap(&mut self, done: &mut Vec<Completion>) -> usize {
        let mut sends = 0;
        for entry in self.ring.completion() {
            let (tag, result) = (entry.user_data() & ((1 << KIND_SHIFT) - 1), entry.result());
            match entry.user_data() - tag {
                RECEIVE => {
                    let goes_on = cqueue::more(entry.flags());
                    // SAFETY: both come from this completion.
                    let data = cqueue::buffer_select(entry.flags())
                        .map(|id| unsafe { self.buffers.take(id, result.max(0) as u32) });
                    let may_retry =
                        matches!(-result, libc::ENOBUFS | libc::EINTR | libc::EAGAIN | libc::ECANCELED);
                    done.push(match data {
                        Some(data) if result > 0 => Completion::Received { tag, data, goes_on },
                        None if result > 0 => Completion::Readable(tag),
                        unused => {
                            unused.into_iter().for_each(|data| self.buffers.give_back(data));
                            if may_retry { Completion::Interrupted(tag) } else { Completion::Ended(tag) }
                        }
                    });
                }
                SEND => {
                    let is_full = matches!(-result, libc::EAGAIN | libc::EINTR);
                    let accepted = if is_full { Some(0) } else { usize::try_from(result).ok() };
                    done.push(Completion::Sent { number: tag as usize, accepted });
                    sends += 1;
                }
                // SAFETY: this is the completion of that entry.
                READ => unsafe { self.reads.finish(tag as usize, result) },
                TIMER => self.has_timer = false,
                POLL => done.push(Completion::Ready(tag)),
                WAKE => done.push(Completion::WakeFailed(tag as usize)),
                _ => {}
            }
        }
        sends
    }
}

/// A signal, a timeout, or a shortage that collecting completions relieves.
fn is_transient(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINTR | libc::ETIME | libc::EBUSY | libc::EAGAIN))
}

impl Drop for Ring {
    fn drop(&mut self) {
        // Other shards hold descriptors for the ring, so closing ours would not end its operations.
        _ = self.enter(None);
        _ = self.ring.submitter().register_sync_cancel(None, CancelBuilder::any());
        // A call runs only so much deferred work, and each receive holds its socket until its turn.
        while self.enter(None).is_ok() && self.ring.completion().count() > 0 {}
        for group in [GROUP, wide_buffer::GROUP] {
            _ = self.ring.submitter().unregister_buf_ring(group);
        }
    }
}
