//! Runs the fuzzers' harness on seeded inputs, and on those with which the fuzzers found faults.

mod harness;

use std::panic;

use fastrand::Rng;
use harness::{Target, check};

const INPUTS: u64 = 300;

fn words(dictionary: &str) -> Vec<Vec<u8>> {
    let unescape = |line: &str| {
        let mut parts = line[1..line.len() - 1].split("\\x");
        let mut word = parts.next().unwrap().as_bytes().to_vec();
        for part in parts {
            word.push(u8::from_str_radix(&part[..2], 16).unwrap());
            word.extend_from_slice(&part.as_bytes()[2..]);
        }
        word
    };
    dictionary.lines().filter(|line| line.starts_with('"')).map(unescape).collect()
}

/// Checks strings of dictionary words with a few bytes changed. `hit` is part of a successful reply,
/// which shows that the inputs get as far as the store.
fn check_seeded(target: Target, dictionary: &str, hit: &[u8]) {
    let (words, mut hits) = (words(dictionary), 0);
    for seed in 0..INPUTS {
        let mut rng = Rng::with_seed(seed);
        let mut input = vec![rng.u8(..), rng.u8(..)];
        for _ in 0..rng.usize(1..40) {
            input.extend_from_slice(rng.choice(&words).unwrap());
        }
        for _ in 0..rng.usize(..4) {
            *rng.choice(&mut input).unwrap() = rng.u8(..);
        }
        let replies = panic::catch_unwind(|| check(target, &input))
            .unwrap_or_else(|_| panic!("seed {seed}: {}", input.escape_ascii()));
        hits += u64::from(replies.concat().windows(hit.len()).any(|window| window == hit));
    }
    assert!(hits > INPUTS / 50, "only {hits} inputs read back a value");
}

#[test]
fn text_input_does_no_harm() {
    check_seeded(Target::Text, include_str!("text.dict"), b"VALUE ");
}

#[test]
fn meta_input_does_no_harm() {
    check_seeded(Target::Meta, include_str!("meta.dict"), b"VA ");
}

#[test]
fn binary_input_does_no_harm() {
    check_seeded(Target::Binary, include_str!("binary.dict"), b"\x81\x05\0\0\0\0\0\0");
}

#[test]
fn datagrams_do_no_harm() {
    check_seeded(Target::Udp, include_str!("udp.dict"), b"VALUE ");
}
