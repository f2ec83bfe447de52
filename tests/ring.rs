//! What the ring assumes of the kernel, forced on a bare ring. `docs/testing.md` has the list.

#[path = "support/skip.rs"]
mod skip;

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{iter, thread};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use shardcached::sys::mapping::Mapping;
use shardcached::sys::ring::{CHUNKS_MAX, Completion, FixedSend, Ring, SUBMISSIONS, Tag, WIDE_BUFFER_BYTES};
use socket2::SockRef;

const PATIENCE: Duration = Duration::from_secs(30);
/// A wait that only a completion or a signal can end before the test gives up.
const FOREVER_MICROS: u64 = 2 * PATIENCE.as_micros() as u64;

/// Runs `test` with multishot receives if the kernel can bound them, and with single shots.
fn on_each_ring(mut test: impl FnMut(&mut Ring)) {
    for allows_multishot in [true, false] {
        if let Err(error) = io_uring::IoUring::<io_uring::squeue::Entry>::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .build(2)
        {
            return skip::skip(&format!("the ring, since this host has no suitable io_uring: {error}"));
        }
        let mut ring = Ring::new().unwrap();
        ring.bounds_multishot &= allows_multishot;
        println!("with bounds_multishot = {}", ring.bounds_multishot);
        test(&mut ring);
    }
}

/// The server's end, as it would be accepted, and the client's.
fn connection() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let theirs = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (ours, _) = listener.accept().unwrap();
    ours.set_nonblocking(true).unwrap();
    ours.set_nodelay(true).unwrap();
    theirs.set_nodelay(true).unwrap();
    theirs.set_read_timeout(Some(PATIENCE)).unwrap();
    (ours, theirs)
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

fn submit(ring: &mut Ring) -> Vec<Completion> {
    let mut done = Vec::new();
    ring.exchange(|_| {}, None, &mut done).unwrap();
    done
}

/// Waits for at least `count` completions.
#[track_caller]
fn await_completions(ring: &mut Ring, count: usize) -> Vec<Completion> {
    let (mut done, deadline) = (Vec::new(), Instant::now() + PATIENCE);
    while done.len() < count {
        assert!(Instant::now() < deadline, "only {} of {count} completions", done.len());
        ring.exchange(|_| {}, Some(100_000), &mut done).unwrap();
    }
    done
}

/// Sends the chunks as the driver would, and returns how much the socket took.
fn send(ring: &mut Ring, socket: &TcpStream, chunks: &[&[u8]]) -> Option<usize> {
    let mut done = Vec::new();
    let exchanged = ring.exchange(
        |sends| match chunks {
            [bytes] => sends.send(socket.as_raw_fd(), 7, bytes),
            _ => sends.send_chunks(socket.as_raw_fd(), 7, chunks.iter().copied()),
        },
        None,
        &mut done,
    );
    exchanged.unwrap();
    let [Completion::Sent { number: 7, accepted }] = done[..] else { panic!("the send did not complete") };
    accepted
}

/// Runs `test` with each way of sending that the kernel has, and with the chunks that take that way.
fn on_each_way_to_send(mut test: impl FnMut(&mut Ring, &[&[u8]])) {
    const LEN: usize = 256 << 10;
    let mut memory = Mapping::new(LEN);
    memory.bytes_mut().copy_from_slice(&noise(LEN));
    let bytes = memory.bytes();
    on_each_ring(|ring| {
        test(ring, &[bytes]);
        test(ring, &[&bytes[LEN / 2..], &bytes[..1000], &bytes[1000..LEN / 2]]);
        if ring.register(&memory, LEN, &mut Vec::new()) > 0 {
            test(ring, &[&bytes[1..]]);
        }
        if ring.fixed_send == FixedSend::Send {
            ring.fixed_send = FixedSend::Write;
            test(ring, &[&bytes[1..]]);
        }
    });
}

#[test]
fn a_call_that_sends_and_waits_ends_with_the_next_input_and_not_with_its_send() {
    on_each_ring(|ring| {
        let ((ours, mut theirs), mut done) = (connection(), Vec::new());
        ring.receive(ours.as_raw_fd(), 1, 1);
        thread::scope(|scope| {
            scope.spawn(|| theirs.read_exact(&mut [0]).and_then(|()| theirs.write_all(b"!")).unwrap());
            ring.exchange(|sends| sends.send(ours.as_raw_fd(), 7, b"?"), Some(FOREVER_MICROS), &mut done)
                .unwrap();
        });
        assert!(matches!(
            done[..],
            [Completion::Sent { accepted: Some(1), .. }, Completion::Received { .. }, ..]
        ));
    });
}

#[test]
fn a_send_to_a_filling_socket_is_short_and_then_takes_nothing_but_never_waits() {
    on_each_way_to_send(|ring, chunks| {
        let (ours, mut theirs) = connection();
        SockRef::from(&ours).set_send_buffer_size(8 << 10).unwrap();
        let offered = chunks.concat();
        let accepted: Vec<_> =
            iter::repeat_with(|| send(ring, &ours, chunks).unwrap()).take_while(|&len| len > 0).collect();
        assert!(accepted.iter().any(|&len| len < offered.len()), "no send was short");
        drop(ours);
        let mut arrived = Vec::new();
        theirs.read_to_end(&mut arrived).unwrap();
        assert!(arrived == accepted.iter().map(|&len| &offered[..len]).collect::<Vec<_>>().concat());
    });
}

#[test]
fn a_send_to_a_reset_socket_says_that_it_is_broken() {
    on_each_way_to_send(|ring, chunks| {
        let (ours, theirs) = connection();
        SockRef::from(&theirs).set_linger(Some(Duration::ZERO)).unwrap();
        drop(theirs);
        ring.poll(ours.as_raw_fd(), 1, libc::POLLIN);
        assert!(matches!(await_completions(ring, 1)[..], [Completion::Ready(1)]));
        // ECONNRESET, then EPIPE.
        assert_eq!([send(ring, &ours, chunks), send(ring, &ours, chunks)], [None, None]);
    });
}

#[test]
fn a_send_of_too_many_chunks_takes_the_first_of_them() {
    on_each_ring(|ring| {
        let ((ours, mut theirs), bytes) = (connection(), noise(4 * CHUNKS_MAX));
        let chunks: Vec<_> = bytes.chunks(1).step_by(2).collect();
        assert_eq!(send(ring, &ours, &chunks), Some(CHUNKS_MAX));
        let mut arrived = [0; CHUNKS_MAX];
        theirs.read_exact(&mut arrived).unwrap();
        assert!(arrived[..] == chunks[..CHUNKS_MAX].concat());
    });
}

#[test]
fn more_sends_than_either_queue_holds_all_complete_in_order() {
    on_each_ring(|ring| {
        let ((ours, mut theirs), bytes) = (connection(), noise(8 * SUBMISSIONS as usize));
        let mut done = Vec::new();
        let numbered = bytes.chunks(1).enumerate();
        ring.exchange(
            |sends| numbered.for_each(|(number, byte)| sends.send(ours.as_raw_fd(), number, byte)),
            None,
            &mut done,
        )
        .unwrap();
        assert_eq!(done.len(), bytes.len());
        for (expected, completion) in done.iter().enumerate() {
            assert!(
                matches!(completion, Completion::Sent { number, accepted: Some(1) } if *number == expected)
            );
        }
        let mut arrived = vec![0; bytes.len()];
        theirs.read_exact(&mut arrived).unwrap();
        assert!(arrived == bytes);
    });
}

#[test]
fn a_receive_without_a_buffer_ends_and_loses_no_data() {
    on_each_ring(|ring| {
        let (ours, mut theirs) = connection();
        let mut receive = |ring: &mut Ring, byte: u8| {
            theirs.write_all(&[byte]).unwrap();
            ring.receive(ours.as_raw_fd(), 1, 1);
            await_completions(ring, 1).remove(0)
        };
        let held: Vec<_> = (0..ring.buffers() as u8).map(|byte| receive(ring, byte)).collect();
        assert!(matches!(receive(ring, b'!'), Completion::Interrupted(1)), "there was a buffer to spare");
        for (completion, byte) in held.into_iter().zip(0..) {
            let Completion::Received { data, goes_on: false, .. } = completion else { panic!("byte {byte}") };
            assert_eq!(ring.bytes(&data), [byte]);
            ring.give_back(data);
        }
        let Completion::Received { data, .. } = receive(ring, b'?') else { panic!("no data") };
        assert!(matches!(ring.bytes(&data), b"!?" | b"!"));
    });
}

#[test]
fn a_receive_ends_near_its_bound_and_the_next_goes_on_from_there() {
    const BOUND: usize = 16 << 10;
    on_each_ring(|ring| {
        // Enough to go round the ring of buffers several times.
        let ((ours, mut theirs), bytes) = (connection(), noise(4 << 20));
        let (mut arrived, mut has_gone_on) = (Vec::new(), false);
        thread::scope(|scope| {
            scope.spawn(|| theirs.write_all(&bytes).and_then(|()| theirs.shutdown(Shutdown::Write)).unwrap());
            let mut started_at = 0;
            ring.receive(ours.as_raw_fd(), 1, BOUND);
            loop {
                for completion in await_completions(ring, 1) {
                    let Completion::Received { data, goes_on, .. } = completion else {
                        return assert!(matches!(completion, Completion::Ended(1)));
                    };
                    assert!(arrived.len() - started_at < BOUND, "the receive outlived its bound");
                    arrived.extend_from_slice(ring.bytes(&data));
                    ring.give_back(data);
                    has_gone_on |= goes_on;
                    if !goes_on {
                        started_at = arrived.len();
                        ring.receive(ours.as_raw_fd(), 1, BOUND);
                    }
                }
            }
        });
        assert!(arrived == bytes);
        assert_eq!(has_gone_on, ring.bounds_multishot);
    });
}

/// The place of a piece follows from the order of the completions, among which some end their receives, some find
/// the buffer used up, and some overflow the queue.
#[test]
fn each_piece_of_the_wide_buffer_is_what_its_own_socket_was_sent() {
    const LEN: usize = 1 << 20;
    on_each_ring(|ring| {
        if !ring.receives_wide() {
            return println!("this kernel has no wide buffer");
        }
        let (ours, theirs): (Vec<_>, Vec<_>) = (0..24).map(|_| connection()).unzip();
        let (sent, (other, _its_peer)) =
            (Vec::from_iter((0..ours.len()).map(|it| noise(LEN + it))), connection());
        let (mut random, mut arrived) = (fastrand::Rng::with_seed(0), vec![0; ours.len()]);
        let (mut to_start, mut open, mut refusals) = (Vec::from_iter(0..ours.len()), ours.len(), 0);
        thread::scope(|scope| {
            for (mut socket, bytes) in theirs.into_iter().zip(&sent) {
                let len = random.usize(1000..50_000);
                scope.spawn(move || bytes.chunks(len).for_each(|chunk| socket.write_all(chunk).unwrap()));
            }
            let mut held = Vec::new();
            while open > 0 {
                let polls = if random.u8(..20) == 0 { 5 * SUBMISSIONS } else { 0 };
                (0..polls).for_each(|_| ring.poll(other.as_raw_fd(), 0, libc::POLLOUT));
                for number in to_start.drain(..) {
                    let (piece, bound) = (random.usize(1..WIDE_BUFFER_BYTES / 4), random.usize(1..100_000));
                    ring.receive_wide(ours[number].as_raw_fd(), number as Tag, piece, bound);
                }
                for completion in await_completions(ring, 1) {
                    match completion {
                        Completion::Received { tag, data, goes_on } => {
                            to_start.extend((!goes_on).then_some(tag as usize));
                            held.push((tag as usize, data));
                        }
                        Completion::Interrupted(tag) => {
                            to_start.push(tag as usize);
                            refusals += 1;
                        }
                        Completion::Ended(_) => open -= 1,
                        _ => {}
                    }
                }
                for (number, data) in held.drain(..if refusals > 0 { held.len() } else { 0 }) {
                    assert!(
                        sent[number][arrived[number]..].starts_with(ring.bytes(&data)),
                        "socket {number}"
                    );
                    arrived[number] += ring.bytes(&data).len();
                    ring.give_back(data);
                }
            }
        });
        assert_eq!(arrived, Vec::from_iter(sent.iter().map(Vec::len)));
    });
}

#[test]
fn a_multishot_that_meets_a_full_completion_queue_ends_and_loses_no_data() {
    on_each_ring(|ring| {
        let ((ours, mut theirs), (other, _its_peer)) = (connection(), connection());
        ring.receive(ours.as_raw_fd(), 1, 1 << 20);
        assert!(submit(ring).is_empty());
        theirs.write_all(b"late").unwrap();
        let polls = 8 * SUBMISSIONS as usize;
        (0..polls).for_each(|_| ring.poll(other.as_raw_fd(), 2, libc::POLLOUT));
        let mut done = await_completions(ring, polls + 1);
        done.retain(|completion| !matches!(completion, Completion::Ready(2)));
        let [Completion::Received { data, goes_on: false, .. }] = &done[..] else { panic!("it did not end") };
        assert_eq!(ring.bytes(data), b"late");
    });
}

#[test]
fn closing_ends_the_receive_that_would_keep_the_socket_open() {
    on_each_ring(|ring| {
        let (ours, mut theirs) = connection();
        ring.receive(ours.as_raw_fd(), 1, 100);
        assert!(submit(ring).is_empty());
        ring.close(ours.into(), 1, true);
        assert!(matches!(await_completions(ring, 1)[..], [Completion::Interrupted(1)]));
        assert_eq!(theirs.read_to_end(&mut Vec::new()).unwrap(), 0);

        // Why it must be cancelled.
        let (ours, mut theirs) = connection();
        ring.receive(ours.as_raw_fd(), 2, 100);
        ring.close(ours.into(), 2, false);
        assert!(submit(ring).is_empty());
        theirs.set_nonblocking(true).unwrap();
        assert_eq!(theirs.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    });
}

#[test]
fn completions_keep_to_their_socket_when_its_descriptor_is_used_again() {
    on_each_ring(|ring| {
        let ((old, mut old_peer), (new, mut new_peer)) = (connection(), connection());
        let mut descriptor = OwnedFd::from(old);
        ring.receive(descriptor.as_raw_fd(), 1, 100);
        assert!(submit(ring).is_empty());
        nix::unistd::dup2(new, &mut descriptor).unwrap();
        ring.receive(descriptor.as_raw_fd(), 2, 100);
        old_peer.write_all(b"old").unwrap();
        new_peer.write_all(b"new").unwrap();
        let done = await_completions(ring, 2);
        let read = |completion: &Completion| match completion {
            Completion::Received { tag, data, .. } => (*tag, ring.bytes(data).to_vec()),
            _ => panic!("no data"),
        };
        let mut received: Vec<(Tag, _)> = done.iter().map(read).collect();
        received.sort();
        assert_eq!(received, [(1, b"old".to_vec()), (2, b"new".to_vec())]);
    });
}

#[test]
#[allow(unsafe_code)]
fn a_signal_ends_a_wait_and_leaves_receives_in_flight() {
    extern "C" fn ignore(_: libc::c_int) {}
    let action = SigAction::new(SigHandler::Handler(ignore), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing, and no other test uses this signal.
    unsafe { sigaction(Signal::SIGUSR2, &action) }.unwrap();
    on_each_ring(|ring| {
        let (ours, mut theirs) = connection();
        ring.receive(ours.as_raw_fd(), 1, 100);
        // A call that submits anything reports that, rather than EINTR.
        let mut done = submit(ring);
        // SAFETY: `pthread_self` has no preconditions.
        let waiter = unsafe { libc::pthread_self() };
        let (has_returned, started) = (AtomicBool::new(false), Instant::now());
        thread::scope(|scope| {
            scope.spawn(|| {
                while !has_returned.load(Relaxed) {
                    // SAFETY: the waiter outlives this scope.
                    assert_eq!(unsafe { libc::pthread_kill(waiter, libc::SIGUSR2) }, 0);
                    thread::sleep(Duration::from_millis(1));
                }
            });
            let exchanged = ring.exchange(|_| {}, Some(FOREVER_MICROS), &mut done);
            has_returned.store(true, Relaxed);
            exchanged.unwrap();
        });
        assert!(done.is_empty() && started.elapsed() < PATIENCE, "the signal did not end the wait");
        theirs.write_all(b"?").unwrap();
        assert!(matches!(await_completions(ring, 1)[..], [Completion::Received { tag: 1, .. }]));
    });
}

#[test]
fn a_wake_that_comes_before_the_wait_still_ends_it() {
    on_each_ring(|ring| {
        let descriptor = ring.duplicate_descriptor().unwrap();
        let wake = move || {
            let mut other = Ring::new().unwrap();
            other.wake(descriptor.as_raw_fd(), 3);
            submit(&mut other).len()
        };
        assert_eq!(thread::spawn(wake).join().unwrap(), 0, "only a failed wake completes");
        let started = Instant::now();
        ring.exchange(|_| {}, Some(FOREVER_MICROS), &mut Vec::new()).unwrap();
        assert!(started.elapsed() < PATIENCE, "the wake was lost");
    });
}

#[test]
fn a_wake_that_fails_says_so() {
    on_each_ring(|ring| {
        let (not_a_ring, _) = connection();
        ring.wake(not_a_ring.as_raw_fd(), 3);
        assert!(matches!(await_completions(ring, 1)[..], [Completion::WakeFailed(3)]));
    });
}

#[test]
fn dropping_a_ring_ends_its_receives_though_others_hold_its_descriptor() {
    on_each_ring(|_| {
        let (mut ring, connections) = (Ring::new().unwrap(), [(); 64].map(|()| connection()));
        let _held_elsewhere = ring.duplicate_descriptor().unwrap();
        connections.iter().zip(0..).for_each(|((ours, _), tag)| ring.receive(ours.as_raw_fd(), tag, 100));
        assert!(submit(&mut ring).is_empty());
        drop(ring);
        for (ours, mut theirs) in connections {
            drop(ours);
            assert_eq!(theirs.read_to_end(&mut Vec::new()).unwrap(), 0);
        }
    });
}
