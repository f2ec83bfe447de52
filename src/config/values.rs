//! The values of single flags: numbers, sizes, lists.
//!
//! White space around a value is dropped, because Helm charts pass `"-m 8192"` as one argument.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

use super::failure::Failure;
use super::settings::{Io, Listen, Protocol, SHARDS_MAX};

/// The most that memcached, which reads its numbers as C integers, accepts.
pub const INT_MAX: u32 = i32::MAX as u32;

pub fn number<T>(flag: &str, text: &str, range: RangeInclusive<T>) -> Result<T, Failure>
where
    T: FromStr + PartialOrd + Display,
{
    text.trim().parse().ok().filter(|value| range.contains(value)).ok_or_else(|| {
        let (low, high) = range.into_inner();
        Failure::invalid(format!("{flag} takes a whole number from {low} to {high}, not {text:?}"))
    })
}

/// 0 is off, and -1 is any free port, which the system calls 0.
pub fn port(flag: &str, text: &str) -> Result<Option<u16>, Failure> {
    let port =
        number(flag, text, -1..=i32::from(u16::MAX)).map_err(|failure| Failure::usage(failure.message))?;
    Ok((port != 0).then_some(port.max(0) as u16))
}

pub fn path(text: OsString) -> Result<PathBuf, &'static str> {
    match text.as_bytes().trim_ascii() {
        [] => Err("the path is empty"),
        bytes => Ok(OsStr::from_bytes(bytes).into()),
    }
}

/// memcached reads `4g` as 4 MiB. Neither that nor 4 GiB is safe to assume, so only `m` may follow.
pub fn memory_bytes(text: &str) -> Result<usize, Failure> {
    let lower = text.trim().to_ascii_lowercase();
    let digits = lower.strip_suffix("mb").or(lower.strip_suffix('m')).unwrap_or(&lower);
    let mebibytes = number("-m", digits, 0..=INT_MAX as usize).map_err(|_| {
        Failure::invalid(format!("-m takes a whole number of megabytes, such as 4096, not {text:?}"))
    })?;
    Ok(mebibytes << 20)
}

pub fn item_bytes(text: &str) -> Result<usize, Failure> {
    let lower = text.trim().to_ascii_lowercase();
    let (digits, unit) = match (lower.strip_suffix('k'), lower.strip_suffix('m')) {
        (Some(digits), _) => (digits, 1 << 10),
        (_, Some(digits)) => (digits, 1 << 20),
        _ => (lower.as_str(), 1),
    };
    let bytes = digits.parse::<usize>().ok().and_then(|count| count.checked_mul(unit));
    bytes
        .filter(|bytes| (1 << 10..=1 << 30).contains(bytes))
        .ok_or_else(|| Failure::usage(format!("-I takes a size from 1k to 1024m, not {text:?}")))
}

pub fn unix_mask(text: &str) -> Result<u32, Failure> {
    u32::from_str_radix(text.trim(), 8)
        .map(|mask| mask & 0o777)
        .map_err(|_| Failure::invalid(format!("-a takes an octal mask, such as 770, not {text:?}")))
}

pub fn protocol(text: &str) -> Result<Protocol, Failure> {
    match text.trim() {
        "auto" => Ok(Protocol::Auto),
        "ascii" => Ok(Protocol::Text),
        "binary" => Ok(Protocol::Binary),
        _ => Err(Failure::usage(format!("-B takes auto, ascii or binary, not {text:?}"))),
    }
}

pub fn io(text: &str) -> Result<Io, Failure> {
    match text.trim() {
        "auto" => Ok(Io::Auto),
        "uring" => Ok(Io::Uring),
        "epoll" => Ok(Io::Epoll),
        _ => Err(Failure::invalid(format!("--io takes auto, uring or epoll, not {text:?}"))),
    }
}

pub fn delimiter(text: &str) -> Result<u8, Failure> {
    text.trim().bytes().next().ok_or_else(|| Failure::invalid("-D takes a character, such as ':'"))
}

/// A list in the kernel's notation, `0-3,8`, in the order given.
pub fn cpus(text: &str) -> Result<Vec<usize>, Failure> {
    let malformed = || Failure::invalid(format!("--cpus takes a list such as 0-3,8, not {text:?}"));
    let cpu = |text| number("--cpus", text, 0..=SHARDS_MAX - 1).map_err(|_| malformed());
    let mut cpus = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let range = cpu(first)?..=cpu(last)?;
        if range.is_empty() {
            return Err(malformed());
        }
        for cpu in range {
            if cpus.contains(&cpu) {
                return Err(Failure::invalid(format!("--cpus names CPU {cpu} twice")));
            }
            cpus.push(cpu);
        }
    }
    Ok(cpus)
}

pub fn metrics_address(text: &str) -> Result<Listen, Failure> {
    let Some((host, Ok(port))) = text.trim().rsplit_once(':').map(|(host, port)| (host, port.parse())) else {
        let example = "such as 127.0.0.1:9150";
        return Err(Failure::invalid(format!("--metrics takes ADDR:PORT, {example}, not {text:?}")));
    };
    // Prometheus exporters spell "every interface" as `:PORT`.
    let host = Some(host.trim_matches(['[', ']'])).filter(|host| !matches!(*host, "" | "*"));
    Ok(Listen { host: host.map(Into::into), port: Some(port), protocol: None, security: None })
}

pub fn source_address(text: &str) -> Result<(String, u16), Failure> {
    if text.contains('@') {
        return Err(Failure::invalid(
            "--warm-from takes HOST:PORT; put the user and the password in the file of --warm-login",
        ));
    }
    let parts =
        text.trim().rsplit_once(':').map(|(host, port)| (host.trim_matches(['[', ']']), port.parse()));
    match parts {
        Some((host, Ok(port @ 1..))) if !host.is_empty() => Ok((host.into(), port)),
        _ => Err(Failure::invalid(format!(
            "--warm-from takes HOST:PORT, such as 10.0.0.1:11211, not {text:?}"
        ))),
    }
}
