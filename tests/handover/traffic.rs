//! Checked traffic through one handover after another.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use crate::support::{Client, drivers};
use crate::{Site, count_held, fill, key, value};

const BACKGROUND_ITEMS: usize = 50_000;

/// Returns how often it has incremented the counter that all clients share.
fn run_client(mut client: Client, number: usize, is_over: &AtomicBool) -> u64 {
    let (mut random, mut increments) = (fastrand::Rng::with_seed(number as u64), 0);
    let mut own: Vec<Option<Vec<u8>>> = vec![None; 300];
    while !is_over.load(Relaxed) {
        let (mut requests, mut replies) = (Vec::new(), Vec::new());
        for _ in 0..random.usize(1..8) {
            let slot = random.usize(..own.len());
            let (name, item) = (format!("own:{number}:{slot}"), &mut own[slot]);
            let mut read = |name: &str, value: Option<&Vec<u8>>| {
                requests.extend(format!("mg {name} v\r\n").bytes());
                match value {
                    Some(value) => replies
                        .extend([format!("VA {}\r\n", value.len()).as_bytes(), value, b"\r\n"].concat()),
                    None => replies.extend(b"EN\r\n"),
                }
            };
            match random.u8(..8) {
                0 | 1 => read(&name, item.as_ref()),
                2 | 3 => {
                    let other = random.usize(..BACKGROUND_ITEMS);
                    read(&key(other), Some(&value(other, 100)));
                }
                4 => {
                    requests.extend(format!("delete {name}\r\n").bytes());
                    replies
                        .extend(if item.take().is_some() { "DELETED\r\n" } else { "NOT_FOUND\r\n" }.bytes());
                }
                5 => {
                    requests.extend(b"incr counter 1 noreply\r\nmn\r\n");
                    replies.extend(b"MN\r\n");
                    increments += 1;
                }
                _ => {
                    let new = item.insert(value(random.usize(..), random.choice([5, 300, 9000]).unwrap()));
                    requests.extend(
                        [format!("set {name} 0 0 {}\r\n", new.len()).as_bytes(), new, b"\r\n"].concat(),
                    );
                    replies.extend(b"STORED\r\n");
                }
            }
        }
        client.send(&requests);
        assert!(client.read_bytes(replies.len()) == replies, "a wrong reply to client {number}");
    }
    increments
}

/// Also ends the clients if the test fails.
struct EndOnDrop<'a>(&'a AtomicBool);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn clients_see_no_error_miss_old_value_or_lost_increment() {
    let (site, is_over) = (&Site::new(), &AtomicBool::new(false));
    let (mut server, mut client) = (site.start(""), site.client());
    fill(&mut client, 0..BACKGROUND_ITEMS, 100);
    client.set("counter", "0");
    let (increments, _server) = thread::scope(|scope| {
        let end = EndOnDrop(is_over);
        let clients: Vec<_> =
            (0..4).map(|number| scope.spawn(move || run_client(site.client(), number, is_over))).collect();
        let newcomers = scope.spawn(|| {
            while !is_over.load(Relaxed) {
                assert_eq!(site.client().get(&key(1)), Some(value(1, 100)));
                thread::sleep(std::time::Duration::from_millis(1));
            }
        });
        let changes = ["-t 1", "-t 4", "-t 3 --always-forward", "-m 200", "", "-t 5"];
        for (flags, io) in changes.into_iter().zip(drivers().into_iter().flat_map(|io| [io; 2]).cycle()) {
            server = site.replace(server, &format!("{flags} --io {io}"));
        }
        drop(end);
        newcomers.join().unwrap();
        (clients.into_iter().map(|client| client.join().unwrap()).sum::<u64>(), server)
    });
    assert!(increments > 0);
    assert_eq!(client.get("counter").unwrap(), increments.to_string().as_bytes());
    assert_eq!(count_held(&mut client, 0..BACKGROUND_ITEMS, 100), BACKGROUND_ITEMS);
}
