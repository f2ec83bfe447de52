//! The one set of accounts that all protocols log in to, and checking a login in constant time.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, PoisonError, RwLock};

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

/// A user and a password. A user may have several of these.
#[derive(Clone)]
pub struct Account {
    user: Padded,
    password: Padded,
}

impl Account {
    pub(super) fn new(user: &[u8], password: &[u8]) -> Result<Self, &'static str> {
        let field = |text: &[u8]| match text {
            [] => Err("the user or the password is empty"),
            _ => Padded::new(text).ok_or("the user or the password is longer than 255 bytes"),
        };
        Ok(Self { user: field(user)?, password: field(password)? })
    }

    /// What a client of the text protocol sends to log in: the user, a space and the password.
    pub(super) fn login_token(&self) -> Vec<u8> {
        [self.user.text(), b" ", self.password.text()].concat()
    }

    /// The account of plain `user`, if this is that of `user@realm`.
    pub fn without_realm(&self, realm: &str) -> Option<Self> {
        let user = self.user.text().strip_suffix(realm.as_bytes())?.strip_suffix(b"@")?;
        Self::new(user, self.password.text()).ok()
    }
}

impl fmt::Debug for Account {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Account").finish_non_exhaustive()
    }
}

pub struct Accounts {
    /// Sorted by user. Written only to swap the pointer, so no login waits for a file to be read.
    current: RwLock<Arc<[Account]>>,
    version: AtomicU64,
}

impl Accounts {
    pub fn new(accounts: Vec<Account>) -> Arc<Self> {
        Arc::new(Self { current: RwLock::new(sorted(accounts)), version: AtomicU64::new(0) })
    }

    pub fn replace(&self, accounts: Vec<Account>) {
        let accounts = sorted(accounts);
        *self.current.write().unwrap_or_else(PoisonError::into_inner) = accounts;
        // After the swap, so that whoever sees the new version looks for its users among the new accounts.
        self.version.fetch_add(1, Release);
    }

    /// Those of `accounts` whose users it has now.
    pub fn known(&self, mut accounts: Vec<Account>) -> Vec<Account> {
        accounts.retain(|account| self.has_user(account.user.text()));
        accounts
    }

    /// Changes with each `replace`.
    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    fn current(&self) -> Arc<[Account]> {
        Arc::clone(&self.current.read().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn accepts(&self, user: &[u8], password: &[u8]) -> bool {
        let (Some(user), Some(password)) = (Padded::new(user), Padded::new(password)) else { return false };
        let matches =
            |account: &Account| account.user.0.ct_eq(&user.0) & account.password.0.ct_eq(&password.0);
        self.current().iter().fold(Choice::from(0), |found, account| found | matches(account)).into()
    }

    /// For users who have logged in, so it need not take constant time.
    pub fn has_user(&self, user: &[u8]) -> bool {
        self.current().binary_search_by(|account| account.user.text().cmp(user)).is_ok()
    }
}

fn sorted(mut accounts: Vec<Account>) -> Arc<[Account]> {
    accounts.sort_unstable_by(|first, second| first.user.text().cmp(second.user.text()));
    accounts.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn account(user: &str, password: &str) -> Account {
        Account::new(user.as_bytes(), password.as_bytes()).unwrap()
    }

    #[test]
    fn only_the_exact_pair_is_accepted() {
        let accounts = Accounts::new(vec![account("bob", "other"), account("ann", "s3cret")]);
        assert!(accounts.accepts(b"ann", b"s3cret"));
        let long = format!("s3cret{}", "\0".repeat(256));
        let wrong = ["other", "s3cre", "s3crets", "s3cret\0", "S3cret", "", &long].map(|word| ("ann", word));
        for (user, password) in wrong.into_iter().chain([("an", "s3cret"), ("", "s3cret"), ("", "")]) {
            assert!(!accounts.accepts(user.as_bytes(), password.as_bytes()), "{user:?} {password:?}");
        }
    }

    #[test]
    fn only_the_given_realm_may_be_left_out() {
        assert_eq!(account("ann@here", "a").without_realm("here").unwrap().login_token(), b"ann a");
        assert!(account("bob@there", "b").without_realm("here").is_none());
    }
}
