//! Files that are truncated, damaged or not ours.

use std::fs;

use crate::format::{HEADER_BYTES, NEVER, Saved, record};
use crate::{Home, assert_holds, assert_logged, count_held, fill, key, unix_time, value};

/// Several blocks from each of three shards, so that some are loaded before the damage is met.
fn saved_file() -> Vec<u8> {
    fs::read(Home::new().holding(0..7000, 1000).path("cache")).unwrap()
}

fn block_offsets(file: &[u8]) -> Vec<usize> {
    let next = |&offset: &usize| {
        let end = offset + 16 + u32::from_le_bytes(*file[offset..].first_chunk().unwrap()) as usize;
        (end < file.len()).then_some(end)
    };
    std::iter::successors(Some(HEADER_BYTES), next).collect()
}

/// Returns what was set aside.
#[track_caller]
fn assert_set_aside(file: &[u8], cause: &str) -> Vec<u8> {
    let home = Home::new();
    fs::write(home.path("cache"), file).unwrap();
    let server = home.start("-t 2");
    assert_logged(&server, &format!("aside as {:?}: {cause}", home.path("cache.damaged")));
    assert_holds(&server, 0..0, 0);
    assert_eq!(server.client().get(&key(0)), None);
    assert_eq!(home.files(), ["cache.damaged"]);
    fs::read(home.path("cache.damaged")).unwrap()
}

#[track_caller]
fn assert_loses(file: &[u8], block: usize, items: usize) {
    let home = Home::new();
    fs::write(home.path("cache"), file).unwrap();
    let server = home.start("-t 2");
    assert_logged(&server, &format!("starting without {items} items"));
    assert_logged(&server, &format!("the block at byte {block} is damaged"));
    assert_eq!(count_held(&mut server.client(), 0..7000, 1000), 7000 - items);
    assert_eq!(server.client().stat("curr_items") as usize, 7000 - items);
    assert_eq!(home.files(), ["cache.damaged"]);
}

#[test]
fn a_file_of_the_wrong_length_is_set_aside_untouched() {
    let mut file = saved_file();
    let (length, blocks) = (file.len(), block_offsets(&file));
    file.push(0);
    for cut in [8, 11, HEADER_BYTES - 1] {
        assert!(assert_set_aside(&file[..cut], "its header is damaged") == file[..cut]);
    }
    for cut in [HEADER_BYTES, blocks[1], blocks[2] + 5, length - 1, length + 1] {
        let cause = format!("it has {cut} bytes instead of {length}");
        assert!(assert_set_aside(&file[..cut], &cause) == file[..cut]);
    }
}

#[test]
fn one_wrong_bit_anywhere_costs_its_block_or_with_the_header_all() {
    let mut file = saved_file();
    let (blocks, mut random) = (block_offsets(&file), fastrand::Rng::with_seed(1));
    let middle = blocks[blocks.len() / 2];
    let mut offsets =
        vec![12, 16, 24, 32, 40, 48, 52, 56, 4000, 4095, 4096, blocks[blocks.len() - 1], file.len() - 1];
    // Each field of a block's head and of a record's.
    offsets.extend([0, 4, 8, 12, 16, 17, 18, 22, 26, 30, 34, 42].map(|field| middle + field));
    offsets.extend((0..8).map(|_| random.usize(HEADER_BYTES..file.len())));
    for offset in offsets {
        let block = blocks.iter().rfind(|&&block| block <= offset).map(|&block| {
            let records_bytes = u32::from_le_bytes(*file[block..].first_chunk().unwrap()) as usize;
            (block, records_bytes / record(&key(0), &value(0, 1000), NEVER, 0, 1).len())
        });
        let bit = 1 << random.u8(..8);
        file[offset] ^= bit;
        match block {
            Some((block, items)) => assert_loses(&file, block, items),
            None => _ = assert_set_aside(&file, "its header is damaged"),
        }
        file[offset] ^= bit;
    }
}

#[test]
fn a_block_of_another_save_or_a_hole_is_noticed() {
    let saved = |id, value| Saved { id, ..Saved::new(unix_time(), vec![record("k", value, NEVER, 0, 1)]) };
    let (older, newer) = (saved(1, b"old").bytes(), saved(2, b"new").bytes());
    let (header, cause) = (&newer[..HEADER_BYTES], "the block at byte 4096 is damaged");
    assert_set_aside(&[header, &older[HEADER_BYTES..]].concat(), cause);
    assert_set_aside(&[header, &vec![0; newer.len() - HEADER_BYTES]].concat(), cause);
}

#[test]
fn malformed_records_under_good_checksums_yield_no_item() {
    let good = |key: &str| record(key, b"value", NEVER, 0, 1);
    let bad_block = "the block at byte 4096 is damaged";
    let cases = [
        (good(""), bad_block),
        (good(&"k".repeat(251)), bad_block),
        (good("cut")[..30].to_vec(), bad_block),
        (good("cut")[..10].to_vec(), bad_block),
        (Vec::new(), "it has 1 items instead of 2"),
    ];
    for (second, cause) in cases {
        assert_set_aside(&Saved::new(unix_time(), vec![good("first"), second]).bytes(), cause);
    }
    let saved = Saved { last_cas: u64::MAX, ..Saved::new(unix_time(), vec![good("first")]) };
    assert_set_aside(&saved.bytes(), "its header is damaged");
}

#[test]
fn a_foreign_file_is_set_aside_untouched() {
    // memcached's own memory file starts as zeros.
    for file in [&b""[..], b"SHRD", b"root:x:0:0\n", &vec![0; 1 << 20], &value(0, 10_000)] {
        assert!(assert_set_aside(file, "it is not a cache that shardcached saved") == file);
    }
    let mut later = Saved::new(unix_time(), vec![record("k", b"v", NEVER, 0, 1)]).bytes();
    later[8] = 5;
    assert!(assert_set_aside(&later, "it has format version 5") == later);
}

#[test]
fn a_server_that_set_a_file_aside_overwrites_none_and_saves_as_usual() {
    let (home, mut file) = (Home::new(), saved_file());
    *file.last_mut().unwrap() ^= 1;
    fs::write(home.path("cache"), file).unwrap();
    fs::write(home.path("cache.damaged"), "earlier").unwrap();
    let server = home.start("-t 2");
    assert_eq!(server.client().line("flush_all"), "OK");
    fill(&mut server.client(), 0..100, 10);
    assert_holds(&home.restart(server, "-t 2"), 0..100, 10);
    assert_eq!(home.files(), ["cache.damaged", "cache.damaged.1"]);
    assert_eq!(fs::read(home.path("cache.damaged")).unwrap(), b"earlier");
}
