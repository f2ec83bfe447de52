//! Replies to the meta commands.

use base64::Engine;

use super::classic;
use super::writer::Writer;
use crate::base::classes::class_of;
use crate::base::operation::{Item, Lifetime, NEVER, Now, Op, Outcome};
use crate::protocol::dialect::{BASE64, ECHOES, Wants};
use crate::protocol::request::Options;

/// What a reply can tell of its item. A flag whose fact is missing is left out.
#[derive(Default)]
struct Facts<'a> {
    cas: Option<u64>,
    value_len: Option<u32>,
    /// Before the request's `T` and `N`, which take effect in the order of the flags.
    expiry: Option<u32>,
    lifetime: Lifetime,
    item: Option<&'a Item<'a>>,
}

#[inline(always)]
pub fn put(out: &mut Writer, key: &[u8], options: &Options, wants: &Wants, outcome: &Outcome, now: Now) {
    let lifetime_of =
        |lifetime: Lifetime, created| Lifetime { create: lifetime.create.filter(|_| created), ..lifetime };
    let mut facts = Facts::default();
    let code = match (&options.op, outcome) {
        (Op::Fetch(fetch), Outcome::Found(item)) => {
            let has_value = wants.value && (wants.known_cas == 0 || wants.known_cas != item.cas);
            put_code(out, has_value.then_some(item.value_len));
            if wants.echoes != 0 {
                let (cas, value_len, expiry) = (Some(item.cas), Some(item.value_len), Some(item.expiry));
                let lifetime = lifetime_of(fetch.lifetime, item.created);
                put_echoes(
                    out,
                    key,
                    options,
                    wants,
                    Facts { cas, value_len, expiry, lifetime, item: Some(item) },
                    now,
                );
            }
            for (is_set, flag) in [(item.claimed, b" Z"), (item.stale, b" X"), (item.won, b" W")] {
                if is_set {
                    out.put(flag);
                }
            }
            out.put(b"\r\n");
            if has_value {
                out.put_value(item);
                out.put(b"\r\n");
            }
            return;
        }
        (Op::Fetch(_), Outcome::Missing)
        | (_, Outcome::Stored { .. } | Outcome::Deleted | Outcome::Counted { .. })
            if wants.quiet =>
        {
            return;
        }
        (_, Outcome::Stored { cas, value_len }) => {
            (facts.cas, facts.value_len) = (Some(*cas), Some(*value_len));
            b"HD"
        }
        (Op::Count(count), Outcome::Counted { number, cas, expiry, created }) => {
            let lifetime = lifetime_of(count.lifetime, *created);
            let facts = Facts { cas: Some(*cas), expiry: Some(*expiry), lifetime, ..facts };
            return put_counted(out, key, options, wants, *number, facts, now);
        }
        (Op::Inspect, Outcome::Found(item)) => return put_inspection(out, key, wants, item, now),
        (Op::Fetch(_) | Op::Inspect, Outcome::Missing) => b"EN",
        (_, Outcome::Deleted) => b"HD",
        (_, Outcome::Missing) => b"NF",
        (_, Outcome::NotStored) => b"NS",
        (_, Outcome::Exists) => b"EX",
        _ => return out.put_line(classic::line(&options.op, outcome)),
    };
    out.put(code);
    if wants.echoes != 0 {
        if let (Op::Write(_), None) = (&options.op, facts.cas) {
            (facts.cas, facts.value_len) = (Some(0), Some(wants.offered_len));
        }
        put_echoes(out, key, options, wants, facts, now);
    }
    out.put(b"\r\n");
}

#[inline(always)]
fn put_code(out: &mut Writer, value_len: Option<u32>) {
    match value_len {
        Some(len) => {
            out.put(b"VA ");
            out.put_number(len.into());
        }
        None => out.put(b"HD"),
    }
}

#[inline(never)]
fn put_counted(
    out: &mut Writer,
    key: &[u8],
    options: &Options,
    wants: &Wants,
    number: u64,
    facts: Facts,
    now: Now,
) {
    let mut digits = itoa::Buffer::new();
    let digits = digits.format(number);
    put_code(out, wants.value.then_some(digits.len() as u32));
    put_echoes(out, key, options, wants, facts, now);
    out.put(b"\r\n");
    if wants.value {
        out.put_line(digits);
    }
}

#[inline(never)]
fn put_echoes(out: &mut Writer, key: &[u8], options: &Options, wants: &Wants, mut facts: Facts, now: Now) {
    let mut echoes = wants.echoes;
    while echoes != 0 {
        let letter = ECHOES[echoes as usize & 0xf];
        echoes >>= 4;
        let number = match letter {
            b'k' => {
                out.put(b" k");
                put_key(out, key, wants);
                if wants.base64 {
                    out.put(b" b");
                }
                None
            }
            b'O' => {
                out.put(b" O");
                out.put(options.opaque());
                None
            }
            b't' if facts.expiry == Some(NEVER) => {
                out.put(b" t-1");
                None
            }
            b't' => facts.expiry.map(|expiry| expiry.saturating_sub(now.seconds).into()),
            b'c' => facts.cas,
            b's' => facts.value_len.map(u64::from),
            b'f' => facts.item.map(|item| item.flags.into()),
            b'h' => facts.item.map(|item| item.fetched.into()),
            b'l' => facts.item.map(|item| now.seconds.saturating_sub(item.last_access).into()),
            _ => {
                let ttl = if letter == b'T' { facts.lifetime.touch } else { facts.lifetime.create };
                facts.expiry = ttl.map(|ttl| ttl.expiry(now)).or(facts.expiry);
                None
            }
        };
        if let Some(number) = number {
            out.put(&[b' ', letter]);
            out.put_number(number);
        }
    }
}

fn put_key(out: &mut Writer, key: &[u8], wants: &Wants) {
    if wants.base64 {
        let mut encoded = [0; 336];
        let len = BASE64.encode_slice(key, &mut encoded).expect("room for the longest key");
        out.put(&encoded[..len]);
    } else {
        out.put(key);
    }
}

#[cold]
fn put_inspection(out: &mut Writer, key: &[u8], wants: &Wants, item: &Item, now: Now) {
    out.put(b"ME ");
    put_key(out, key, wants);
    let remaining = if item.expiry == NEVER { -1 } else { i64::from(item.expiry - now.seconds) };
    let (idle, fetched) =
        (now.seconds.saturating_sub(item.last_access), if item.fetched { "yes" } else { "no" });
    let (cas, class, size) = (item.cas, class_of(item.size), item.whole_size());
    out.put_line(&format!(" exp={remaining} la={idle} cas={cas} fetch={fetched} cls={class} size={size}"));
}
