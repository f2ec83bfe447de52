//! Reads accounts as people write them down. No error quotes what it has read.

use super::accounts::Account;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
pub const NO_ACCOUNT: &str = "it holds no account";

/// Reads `user:password` lines, skipping blank ones and `#` comments.
pub fn parse(file: &[u8]) -> Result<Vec<Account>, String> {
    let lines = lines(file).filter(|(_, line)| first_visible(line) != Some('#'));
    let accounts =
        lines.map(|(number, line)| parse_line(line).map_err(|why| format!("line {number}: {why}")));
    Ok(accounts.collect::<Result<Vec<_>, _>>()?.concat())
}

/// What a client sends to log in as the first account of such a file.
pub fn login_token(file: &[u8]) -> Result<Vec<u8>, String> {
    Ok(parse(file)?.first().ok_or(NO_ACCOUNT)?.login_token())
}

/// Reads a file that holds nothing but the password of `user`.
pub fn parse_lone_password(user: &[u8], file: &[u8]) -> Result<Vec<Account>, String> {
    let mut lines = lines(file);
    let Some((number, password)) = lines.next() else { return Ok(Vec::new()) };
    let accounts = check_encoding(password).and_then(|()| spellings(user, password));
    let accounts = accounts.map_err(|why| format!("line {number}: {why}"))?;
    match lines.next() {
        Some((number, _)) => Err(format!("line {number}: the file must hold only the password, on one line")),
        None => Ok(accounts),
    }
}

/// White space around either is mostly a slip, but clients that are given the same bytes send it too.
/// So both spellings log in. The one without comes first.
pub fn spellings(user: &[u8], password: &[u8]) -> Result<Vec<Account>, &'static str> {
    let mut accounts = vec![Account::new(trim(user), trim(password))?];
    if trim(user) != user || trim(password) != password {
        for (user, password) in [(user, password), (trim(user), password), (user, trim(password))] {
            accounts.push(Account::new(user, password)?);
        }
    }
    Ok(accounts)
}

/// Those that are not blank, with their numbers.
fn lines(file: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let lines = file.split(|&byte| byte == b'\n').flat_map(|line| {
        line.strip_suffix(b"\r").unwrap_or(line).split(|&byte| byte == b'\r').map(|mut line| {
            // Files that have been joined each bring their own.
            while let Some(rest) = line.strip_prefix(BYTE_ORDER_MARK) {
                line = rest;
            }
            line
        })
    });
    (1..).zip(lines).filter(|(_, line)| !trim(line).is_empty())
}

fn first_visible(line: &[u8]) -> Option<char> {
    String::from_utf8_lossy(line).chars().find(|&character| !is_invisible(character))
}

fn check_encoding(line: &[u8]) -> Result<(), &'static str> {
    if line.contains(&0) {
        Err("there is a zero byte; save the file as UTF-8")
    } else if memchr::memmem::find(line, BYTE_ORDER_MARK).is_some() {
        Err("there is a byte order mark inside it; end each joined file with a line break")
    } else {
        Ok(())
    }
}

fn parse_line(line: &[u8]) -> Result<Vec<Account>, &'static str> {
    check_encoding(line)?;
    let colon = memchr::memchr(b':', line).ok_or("expected user:password")?;
    spellings(&line[..colon], &line[colon + 1..])
}

/// White space of any kind, and the marks without width that come along when text is pasted.
fn is_invisible(character: char) -> bool {
    character.is_whitespace()
        || character.is_control()
        || matches!(character, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}')
}

pub(super) fn trim(field: &[u8]) -> &[u8] {
    if let Ok(text) = str::from_utf8(field) {
        return text.trim_matches(is_invisible).as_bytes();
    }
    // 0xa0 is the no-break space of Latin-1 and of Windows's code pages.
    let is_visible = |byte: &u8| *byte != 0xa0 && !byte.is_ascii_whitespace();
    let end = field.iter().rposition(is_visible).map_or(0, |last| last + 1);
    &field[field.iter().position(is_visible).unwrap_or(0)..end]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_work_however_they_were_saved() {
        let files = [
            "ann:s3cret\nbob:a:b c\n",
            "ann:s3cret\nbob:a:b c",
            "ann:s3cret\r\nbob:a:b c\r\n",
            "ann:s3cret\rbob:a:b c\r",
            "\u{feff}ann:s3cret\r\n\u{feff}# more\r\n\u{a0}\r\n\u{feff}\u{feff}bob:a:b c\r\n\u{1a}",
            "\u{feff}ann:s3cret\n\n  \n#old:gone\nbob:a:b c\n\n",
        ];
        for file in files {
            let tokens: Vec<_> = parse(file.as_bytes()).unwrap().iter().map(Account::login_token).collect();
            assert_eq!(tokens, [b"ann s3cret".as_slice(), b"bob a:b c"], "{file:?}");
        }
    }

    #[test]
    fn errors_name_the_line_and_never_the_secret() {
        let long = format!("ann:{}", "s3cret".repeat(50));
        let cases = [
            ("", NO_ACCOUNT),
            ("\n# ann:s3cret\n", NO_ACCOUNT),
            ("bob:x\r\n\r\ns3cret\r\n", "line 3: expected user:password"),
            (":s3cret", "line 1: the user or the password is empty"),
            ("s3cret:", "line 1: the user or the password is empty"),
            ("bob:x\ns3cret: ", "line 2: the user or the password is empty"),
            ("ann:s3cret\u{feff}bob:x", "line 1: there is a byte order mark"),
            ("a\0:\0s3cret", "line 1: there is a zero byte"),
            (&long, "line 1: the user or the password is longer"),
        ];
        for (file, expected) in cases {
            let error = login_token(file.as_bytes()).unwrap_err();
            assert!(error.contains(expected) && !error.contains("s3cret"), "{file:?}: {error}");
        }
    }
}
