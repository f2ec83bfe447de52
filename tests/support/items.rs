//! Keys and values made from a number, for tests that fill a cache and see what is left of it.

use std::ops::Range;

use super::Client;

pub fn key(number: usize) -> String {
    format!("key:{number}")
}

pub fn value(number: usize, len: usize) -> Vec<u8> {
    format!("{number},").bytes().cycle().take(len).collect()
}

pub fn fill(client: &mut Client, numbers: Range<usize>, len: usize) {
    client.set_all(numbers.map(|number| (key(number), value(number, len))));
}

/// Every item that is there must have its own value.
pub fn count_held(client: &mut Client, numbers: Range<usize>, len: usize) -> usize {
    let keys: Vec<_> = numbers.map(key).collect();
    let found = keys.chunks(200).flat_map(|keys| client.get_many(keys));
    found.inspect(|(key, found)| assert!(*found == value(key[4..].parse().unwrap(), len), "{key}")).count()
}
