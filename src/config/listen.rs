//! The grammar of `-l`: `[notls:|btls:|mtls:][proto[NAME]:][tag[NAME]:]HOST[:PORT]`, comma separated.

use super::failure::Failure;
use super::settings::{Listen, Protocol, Security};

pub fn parse(lists: &[String], notes: &mut Vec<String>) -> Result<Vec<Listen>, Failure> {
    let mut entries = Vec::new();
    for text in lists.iter().flat_map(|list| list.split([',', ';'])).map(str::trim) {
        if text.is_empty() {
            continue;
        }
        // memcached finds these mistakes when it binds, hence the exit code.
        let entry = entry(text, notes).map_err(|why| Failure::system(format!("-l {text:?}: {why}")))?;
        if !entries.contains(&entry) {
            entries.push(entry);
        }
    }
    // An unset variable in a start script must not open the cache to every interface.
    if entries.is_empty() && !lists.is_empty() {
        return Err(Failure::system("-l names no address"));
    }
    Ok(entries)
}

pub fn entry(text: &str, notes: &mut Vec<String>) -> Result<Listen, &'static str> {
    let (security, rest) = match text.split_once(':') {
        Some(("notls", rest)) => (Some(Security::Plain), rest),
        Some(("btls", rest)) => (Some(Security::BasicTls), rest),
        Some(("mtls", rest)) => (Some(Security::MutualTls), rest),
        _ => (None, text),
    };
    let (name, rest) = prefix(rest, "proto[", "]:")?;
    let protocol = name.map(protocol).transpose()?;
    let (tag, rest) = match prefix(rest, "tag[", "]:")? {
        (None, rest) => prefix(rest, "tag_", "_:")?,
        bracketed => bracketed,
    };
    if let Some(tag) = tag {
        notes.push(format!("-l tag {tag:?} has no effect: only memcached's proxy reads tags"));
    }
    let (host, port) = address(rest)?;
    Ok(Listen { host: (host != "*").then(|| host.to_owned()), port, protocol, security })
}

/// What stands between `open` and `close` at the start of `text`, and the rest.
fn prefix<'a>(text: &'a str, open: &str, close: &str) -> Result<(Option<&'a str>, &'a str), &'static str> {
    let Some(opened) = text.strip_prefix(open) else { return Ok((None, text)) };
    let (inside, rest) =
        opened.split_once(close).ok_or("prefixes are written proto[NAME]: and tag[NAME]:")?;
    Ok((Some(inside), rest))
}

fn protocol(name: &str) -> Result<Protocol, &'static str> {
    match name {
        "ascii" => Ok(Protocol::Text),
        "binary" => Ok(Protocol::Binary),
        "negotiating" | "auto" => Ok(Protocol::Auto),
        "proxy" => Err("there is no built-in proxy"),
        _ => Err("the protocol must be ascii, binary or negotiating"),
    }
}

fn address(text: &str) -> Result<(&str, Option<u16>), &'static str> {
    let (host, port) = if let Some(opened) = text.strip_prefix('[') {
        match opened.split_once(']').ok_or("the IPv6 address lacks its closing bracket")? {
            (host, "") => (host, None),
            (host, rest) => (host, Some(rest.strip_prefix(':').ok_or("only :PORT may follow the bracket")?)),
        }
    } else {
        match text.split_once(':') {
            // A second colon makes it a bare IPv6 address.
            Some((host, port)) if !port.contains(':') => (host, Some(port)),
            _ => (text, None),
        }
    };
    if host.is_empty() {
        return Err("the address is missing; * stands for every interface");
    }
    let port = port.map(str::parse).transpose().map_err(|_| "the port must be a number up to 65535")?;
    Ok((host, port))
}
