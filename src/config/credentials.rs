//! The accounts of a password file, and checking a login against them in constant time.

use std::fmt;
use std::sync::{Arc, PoisonError, RwLock};

use subtle::{Choice, ConstantTimeEq};

const FIELD_BYTES_MAX: usize = 255;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A length byte, the text, then zeroes: comparing two takes the same time whatever their lengths.
#[derive(Clone)]
struct Padded([u8; 1 + FIELD_BYTES_MAX]);

impl Padded {
    fn new(text: &[u8]) -> Option<Self> {
        let mut padded = [0; 1 + FIELD_BYTES_MAX];
        padded[0] = u8::try_from(text.len()).ok()?;
        padded[1..=text.len()].copy_from_slice(text);
        Some(Self(padded))
    }

    fn text(&self) -> &[u8] {
        &self.0[1..=usize::from(self.0[0])]
    }
}

#[derive(Clone)]
struct Account {
    user: Padded,
    password: Padded,
}

impl Account {
    fn new(user: &[u8], password: &[u8]) -> Result<Self, &'static str> {
        let field = |text: &[u8]| match text {
            [] => Err("the user or the password is empty"),
            _ => Padded::new(text).ok_or("the user or the password is longer than 255 bytes"),
        };
        Ok(Self { user: field(user)?, password: field(password)? })
    }

    fn parse(line: &[u8]) -> Result<Self, &'static str> {
        if line.contains(&0) {
            return Err("there is a zero byte; save the file as UTF-8");
        }
        if memchr::memmem::find(line, BYTE_ORDER_MARK).is_some() {
            return Err("there is a byte order mark inside it; end each joined file with a line break");
        }
        let colon = memchr::memchr(b':', line).ok_or("expected user:password")?;
        let (user, password) = (&line[..colon], &line[colon + 1..]);
        if has_invisible_end(user) || has_invisible_end(password) {
            return Err("remove the white space or invisible character around the user or the password");
        }
        Self::new(user, password)
    }
}

/// White space of any kind, and the marks without width that come along when text is pasted.
fn is_invisible(character: char) -> bool {
    character.is_whitespace()
        || character.is_control()
        || matches!(character, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}')
}

fn has_invisible_end(field: &[u8]) -> bool {
    match str::from_utf8(field) {
        Ok(text) => text.trim_matches(is_invisible) != text,
        // 0xa0 is the no-break space of Latin-1 and of Windows's code pages.
        Err(_) => {
            [field[0], field[field.len() - 1]].iter().any(|&end| end == 0xa0 || end.is_ascii_whitespace())
        }
    }
}

/// Clones share their accounts, so that a `replace` reaches every shard.
#[derive(Clone)]
pub struct Credentials {
    /// Written only to swap the pointer, so no login waits for a file to be read.
    accounts: Arc<RwLock<Arc<[Account]>>>,
}

impl Credentials {
    fn new(accounts: Vec<Account>) -> Self {
        Self { accounts: Arc::new(RwLock::new(accounts.into())) }
    }

    pub fn single(user: &[u8], password: &[u8]) -> Result<Self, String> {
        Ok(Self::new(vec![Account::new(user, password)?]))
    }

    /// What a client sends to log in as the first account of such a file: the user, a space and the password.
    pub fn login_token(file: &[u8]) -> Result<Vec<u8>, String> {
        let accounts = Self::parse(file)?.accounts;
        let first = &accounts.read().unwrap_or_else(PoisonError::into_inner)[0];
        Ok([first.user.text(), b" ", first.password.text()].concat())
    }

    /// Reads `user:password` lines, skipping blank ones and `#` comments. Errors never quote the file.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let mut accounts = Vec::new();
        for (index, line) in bytes.split(|&byte| byte == b'\n').enumerate() {
            for mut line in line.split(|&byte| byte == b'\r') {
                // Files that have been joined each bring their own.
                while let Some(rest) = line.strip_prefix(BYTE_ORDER_MARK) {
                    line = rest;
                }
                let first = String::from_utf8_lossy(line).chars().find(|&character| !is_invisible(character));
                if !matches!(first, None | Some('#')) {
                    accounts.push(Account::parse(line).map_err(|why| format!("line {}: {why}", index + 1))?);
                }
            }
        }
        if accounts.is_empty() {
            return Err("there is no user:password line".into());
        }
        Ok(Self::new(accounts))
    }

    /// Lets `user@realm` log in as plain `user` too. Cyrus SASL appends the host's name to a bare
    /// user, so password files written for memcached spell their users that way.
    pub fn with_default_realm(self, realm: &str) -> Self {
        let (accounts, suffix) = (self.accounts(), format!("@{realm}"));
        let short = |account: &Account| {
            let user = Padded::new(account.user.text().strip_suffix(suffix.as_bytes())?)?;
            Some(Account { user, password: account.password.clone() })
        };
        Self::new(accounts.iter().cloned().chain(accounts.iter().filter_map(short)).collect())
    }

    fn accounts(&self) -> Arc<[Account]> {
        Arc::clone(&self.accounts.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// From now on, this and all its clones accept only the accounts of `new`.
    pub fn replace(&self, new: &Self) {
        let accounts = new.accounts();
        *self.accounts.write().unwrap_or_else(PoisonError::into_inner) = accounts;
    }

    pub fn accepts(&self, user: &[u8], password: &[u8]) -> bool {
        let (Some(user), Some(password)) = (Padded::new(user), Padded::new(password)) else { return false };
        let matches =
            |account: &Account| account.user.0.ct_eq(&user.0) & account.password.0.ct_eq(&password.0);
        self.accounts().iter().fold(Choice::from(0), |found, account| found | matches(account)).into()
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Credentials({} accounts)", self.accounts().len())
    }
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
            let credentials = Credentials::parse(file.as_bytes()).unwrap();
            assert!(credentials.accepts(b"ann", b"s3cret"), "{file:?}");
            assert!(credentials.accepts(b"bob", b"a:b c"), "{file:?}");
            assert_eq!(format!("{credentials:?}"), "Credentials(2 accounts)");
        }
    }

    #[test]
    fn only_the_exact_pair_is_accepted() {
        let credentials = Credentials::parse(b"ann:s3cret\nbob:other").unwrap();
        let long = format!("s3cret{}", "\0".repeat(256));
        let wrong = ["other", "s3cre", "s3crets", "s3cret\0", "S3cret", "", &long].map(|word| ("ann", word));
        for (user, password) in wrong.into_iter().chain([("an", "s3cret"), ("", "s3cret"), ("", "")]) {
            assert!(!credentials.accepts(user.as_bytes(), password.as_bytes()), "{user:?} {password:?}");
        }
    }

    #[test]
    fn errors_name_the_line_and_never_the_secret() {
        let long = format!("ann:{}", "s3cret".repeat(50));
        let cases = [
            ("", "no user:password line"),
            ("\n# ann:s3cret\n", "no user:password line"),
            ("bob:x\r\n\r\ns3cret\r\n", "line 3: expected user:password"),
            (":s3cret", "line 1: the user or the password is empty"),
            ("s3cret:", "line 1: the user or the password is empty"),
            ("ann: s3cret", "line 1: remove the white space"),
            ("bob:x\nann:s3cret\u{a0}", "line 2: remove the white space"),
            ("\u{200b}ann:s3cret", "line 1: remove the white space or invisible"),
            ("ann:s3cret\u{feff}bob:x", "line 1: there is a byte order mark"),
            ("a\0:\0s3cret", "line 1: there is a zero byte"),
            (&long, "line 1: the user or the password is longer"),
        ];
        for (file, expected) in cases {
            let error = Credentials::parse(file.as_bytes()).unwrap_err();
            assert!(error.contains(expected) && !error.contains("s3cret"), "{file:?}: {error}");
        }
    }

    #[test]
    fn only_the_default_realm_may_be_left_out() {
        let credentials = Credentials::parse(b"ann@here:a\nbob@there:b").unwrap().with_default_realm("here");
        assert!(credentials.accepts(b"ann", b"a") && credentials.accepts(b"ann@here", b"a"));
        assert!(!credentials.accepts(b"bob", b"b"));
    }
}
