//! Makes the bytes of users safe to show.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode};

/// A key as one printable word, escaped as in a URI and as memcached's `metadump` does.
pub fn escape(key: &[u8]) -> PercentEncode<'_> {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    percent_encoding::percent_encode(key, ESCAPED)
}
