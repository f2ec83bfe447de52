//! The accounts of a password file, and checking a login against them in constant time.

use std::fmt;

use subtle::{Choice, ConstantTimeEq};

const FIELD_BYTES_MAX: usize = 255;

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
    fn parse(line: &[u8]) -> Result<Self, &'static str> {
        if line.contains(&0) {
            return Err("there is a zero byte; save the file as UTF-8");
        }
        let colon = memchr::memchr(b':', line).ok_or("expected user:password")?;
        let field = |text: &[u8]| match text.trim_ascii() {
            [] => Err("the user or the password is empty"),
            trimmed if trimmed != text => Err("remove the white space around the user or the password"),
            _ => Padded::new(text).ok_or("the user or the password is longer than 255 bytes"),
        };
        Ok(Self { user: field(&line[..colon])?, password: field(&line[colon + 1..])? })
    }
}

#[derive(Clone)]
pub struct Credentials {
    accounts: Vec<Account>,
}

impl Credentials {
    /// Reads `user:password` lines, skipping blank ones and `#` comments. Errors never quote the file.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let mut accounts = Vec::new();
        for (index, line) in bytes.split(|&byte| byte == b'\n').enumerate() {
            for line in line.split(|&byte| byte == b'\r') {
                if !matches!(line.trim_ascii(), [] | [b'#', ..]) {
                    accounts.push(Account::parse(line).map_err(|why| format!("line {}: {why}", index + 1))?);
                }
            }
        }
        if accounts.is_empty() {
            return Err("there is no user:password line".into());
        }
        Ok(Self { accounts })
    }

    /// Lets `user@realm` log in as plain `user` too. Cyrus SASL appends the host's name to a bare
    /// user, so password files written for memcached spell their users that way.
    pub fn with_default_realm(mut self, realm: &str) -> Self {
        let suffix = format!("@{realm}");
        let short = |account: &Account| {
            let user = Padded::new(account.user.text().strip_suffix(suffix.as_bytes())?)?;
            Some(Account { user, password: account.password.clone() })
        };
        let aliases: Vec<_> = self.accounts.iter().filter_map(short).collect();
        self.accounts.extend(aliases);
        self
    }

    pub fn accepts(&self, user: &[u8], password: &[u8]) -> bool {
        let (Some(user), Some(password)) = (Padded::new(user), Padded::new(password)) else { return false };
        let matches =
            |account: &Account| account.user.0.ct_eq(&user.0) & account.password.0.ct_eq(&password.0);
        self.accounts.iter().fold(Choice::from(0), |found, account| found | matches(account)).into()
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Credentials({} accounts)", self.accounts.len())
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
