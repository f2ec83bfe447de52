//! Plays `tests/transcripts`, whose README gives the format.

mod connection;
mod format;
mod player;

use std::fs;
use std::path::Path;
use std::sync::Mutex;

use crate::support::{Clock, Server, drivers, in_parallel};
use format::Transcript;
use player::Delivery;

/// Far more than the cores, since the time goes on pauses between fragments, and with a release build on expiry.
const SERVERS_AT_ONCE: usize = 10;
const SHARDS: [&str; 4] = ["-t1", "-t2", "-t7", "-t3 --always-forward"];

#[test]
fn whole_requests_get_memcacheds_replies() {
    play_everything(Delivery::Whole);
}

#[test]
fn split_requests_get_the_same_replies() {
    play_everything(Delivery::Split);
}

fn play_everything(delivery: Delivery) {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/transcripts");
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let mut transcripts: Vec<_> = paths
        .filter(|path| path.extension() == Some("txt".as_ref()))
        .map(|path| Transcript::load(&path))
        .collect();
    assert!(!transcripts.is_empty());
    // Runs are taken from the back, so the slowest start first.
    transcripts.sort_by_key(|transcript| (transcript.time_asleep(), transcript.name.clone()));

    let (drivers, mut runs) = (drivers(), Vec::new());
    for (number, transcript) in transcripts.iter().enumerate() {
        for (offset, io) in drivers.iter().enumerate() {
            // Fragments are slow to send, and are joined before a request is routed.
            let shards = match delivery {
                Delivery::Whole => &SHARDS[..],
                Delivery::Split => &SHARDS[(number + 2 * offset) % SHARDS.len()..][..1],
            };
            runs.extend(shards.iter().map(|shards| (transcript, format!("--io {io} {shards}"))));
        }
    }
    let runs = Mutex::new(runs);
    let next_run = || runs.lock().unwrap().pop();
    let failures = in_parallel(SERVERS_AT_ONCE, |_| {
        let mut failures = Vec::new();
        while let Some((transcript, setup)) = next_run() {
            failures.extend(play_file(transcript, &setup, delivery));
        }
        failures
    });
    let failures = failures.concat();
    assert!(failures.is_empty(), "{} cases failed:\n{}", failures.len(), failures.join("\n"));
}

fn play_file(transcript: &Transcript, setup: &str, delivery: Delivery) -> Vec<String> {
    let args: Vec<_> = setup.split(' ').chain(transcript.flags.split_whitespace()).collect();
    let server = Server::start_on(Clock::held(), &args);
    let failures = transcript.cases.iter().filter_map(|case| {
        let error = player::play(case, &server, delivery).err()?;
        Some(format!("{} {} ({}): {error:#}", transcript.name, case.name, args.join(" ")))
    });
    failures.collect()
}
