//! The format as `docs/formats.md` gives it, written here without the server's code.

use std::fs;

use crate::{Home, assert_holds, assert_logged, fill, key, meta_number, stop, unix_time, value};

pub const HEADER_BYTES: usize = 4096;
pub const NEVER: u32 = u32::MAX;
const ANY_AGE: &str = "--max-saved-age 4294967295";

pub fn record(key: &str, value: &[u8], expiry: u32, last_access: u32, cas: u64) -> Vec<u8> {
    let numbers = [value.len() as u32, 0, expiry, last_access].map(u32::to_le_bytes).concat();
    [&[key.len() as u8, 0], &numbers[..], &cas.to_le_bytes(), key.as_bytes(), value].concat()
}

/// A file of one block, from one shard, whose items were all last used `idle_seconds` (under 16) before.
pub struct Saved {
    pub id: u64,
    pub last_cas: u64,
    pub saved_at: u32,
    pub flush_at: u32,
    pub idle_seconds: u32,
    pub limit_bytes: u64,
    pub records: Vec<Vec<u8>>,
}

impl Saved {
    pub fn new(saved_at: u32, records: Vec<Vec<u8>>) -> Self {
        Self { id: 77, last_cas: 100, saved_at, flush_at: NEVER, idle_seconds: 0, limit_bytes: 0, records }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let records = self.records.concat();
        let (length, items) = ((HEADER_BYTES + 16 + records.len()) as u64, self.records.len() as u64);
        let mut file = b"SHRDCACH".to_vec();
        file.extend([1, 1].map(u32::to_le_bytes).concat());
        file.extend([self.id, length, items, self.last_cas].map(u64::to_le_bytes).concat());
        file.extend([self.saved_at, self.flush_at].map(u32::to_le_bytes).concat());
        file.resize(56 + 8 * (2 * self.idle_seconds as usize + 1), 0);
        file.extend((records.len() as u64).to_le_bytes());
        file.resize(3904, 0);
        file.extend([self.limit_bytes; 2].map(u64::to_le_bytes).concat());
        file.push((self.limit_bytes != 0).into());
        file.resize(HEADER_BYTES - 4, 0);
        file.extend(crc32fast::hash(&file).to_le_bytes());

        let head = [records.len() as u32, 0, crc32fast::hash(&records)].map(u32::to_le_bytes).concat();
        let place = [self.id, HEADER_BYTES as u64].map(u64::to_le_bytes).concat();
        let checksum = crc32fast::hash(&[&place[..], &head].concat());
        [&file[..], &head, &checksum.to_le_bytes(), &records].concat()
    }
}

fn home_with(file: &[u8]) -> Home {
    let home = Home::new();
    fs::write(home.path("cache"), file).unwrap();
    home
}

#[test]
fn the_server_writes_the_documented_bytes() {
    let home = Home::new();
    let server = home.start("-t 1");
    fill(&mut server.client(), 0..1, 30);
    stop(server);
    let file = fs::read(home.path("cache")).unwrap();
    let u32_at = |offset: usize| u32::from_le_bytes(*file[offset..].first_chunk().unwrap());
    let (saved_at, last_access) = (u32_at(48), u32_at(HEADER_BYTES + 16 + 14));
    assert!(last_access <= saved_at && saved_at <= unix_time() && last_access > unix_time() - 1000);

    let saved = Saved::new(saved_at, vec![record(&key(0), &value(0, 30), NEVER, last_access, 1)]);
    let id = u64::from_le_bytes(*file[16..].first_chunk().unwrap());
    assert!(
        file == Saved {
            id,
            last_cas: 1,
            idle_seconds: saved_at - last_access,
            limit_bytes: 64 << 20,
            ..saved
        }
        .bytes()
    );
}

/// Never replace this file: a later format gets one of its own beside it.
#[test]
fn a_file_of_version_1_opens() {
    const EXPIRY: u32 = i32::MAX as u32;
    let home = home_with(include_bytes!("version-1.cache"));
    let server = home.start(&format!("-t 3 {ANY_AGE}"));
    let mut client = server.client();
    let cases: [(&str, &str, &[u8]); 7] = [
        ("plain", "f0 c101 t-1 h0", b"hello"),
        ("empty", "f0 c102 t-1 h0", b""),
        ("read", "f4294967295 c103 t-1 h1", b"\0\r\n\xff"),
        ("ACANCv8= b", "f7 c104 t-1 h0", b"binary key"),
        ("large", "f0 c105 t-1 h0", &b"0123456789".repeat(500)),
        ("stale", "f0 c106 t-1 h0 X W", b"old"),
        ("won", "f0 c107 t-1 h1 Z X", b"older"),
    ];
    for (key, facts, value) in cases {
        assert_eq!(client.line(&format!("mg {key} v f c t h")), format!("VA {} {facts}", value.len()));
        assert_eq!(client.read_block(value.len()), value, "{key}");
    }
    assert_eq!(client.get("expired"), None);
    let at_most = u64::from(EXPIRY.saturating_sub(unix_time()));
    let ttl = meta_number(&mut client, "dated", 't').unwrap_or(0);
    assert!((u64::from(EXPIRY.saturating_sub(unix_time()))..=at_most).contains(&ttl), "{ttl}");
    client.set("new", "v");
    assert!(meta_number(&mut client, "new", 'c') > Some(1000));
}

/// Its one block is compressed.
#[test]
fn a_file_of_version_3_opens() {
    let home = home_with(include_bytes!("version-3.cache"));
    let server = home.start(&format!("-t 3 {ANY_AGE}"));
    let mut client = server.client();
    for number in 20_000..20_050 {
        let value = format!("record {number} of a cache that was compressed; ").repeat(6);
        assert_eq!(client.get(&format!("key:{number}")), Some(value.into()));
    }
}

#[test]
fn a_long_downtime_expires_items_and_runs_a_flush_that_fell_due() {
    let saved_at = unix_time() - 5000;
    let expiries = [NEVER, saved_at + 9000, saved_at + 4000].into_iter().enumerate();
    let records =
        expiries.map(|(number, expiry)| record(&key(number), &value(number, 5), expiry, saved_at, 1));
    let saved = Saved::new(saved_at, records.collect());
    let home = home_with(&saved.bytes());
    let server = home.start(ANY_AGE);
    assert_holds(&server, 0..2, 5);
    assert_logged(&server, "1 had expired");

    let home = home_with(&Saved { flush_at: saved_at + 10, ..saved }.bytes());
    assert_holds(&home.start(ANY_AGE), 0..0, 0);
}

#[test]
fn a_clock_set_back_lengthens_no_life() {
    let saved_at = unix_time() + 50_000;
    let home =
        home_with(&Saved::new(saved_at, vec![record("k", b"v", saved_at + 1000, saved_at, 1)]).bytes());
    let ttl = meta_number(&mut home.start(ANY_AGE).client(), "k", 't').unwrap();
    assert!((1..=1000).contains(&ttl), "{ttl}");
}

#[test]
fn a_file_that_is_older_than_allowed_is_discarded() {
    let cases = [(100, 1000, 1), (2000, 1000, 0), (-2000, 1000, 0), (3000, 3600, 1), (90 * 86_400, 3600, 0)];
    for (age, age_max, items) in cases {
        let saved_at = unix_time().saturating_sub_signed(age);
        let home = home_with(&Saved::new(saved_at, vec![record("k", b"v", NEVER, saved_at, 1)]).bytes());
        let server = home.start(if age_max == 1000 { "--max-saved-age 1000" } else { "" });
        assert_eq!(server.client().stat("curr_items"), items);
        assert_eq!(server.log().contains(&format!("--max-saved-age is {age_max}")), items == 0);
        assert!(home.files().is_empty());
    }
}
