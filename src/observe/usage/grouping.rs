//! What a key's prefix is.

#[derive(Clone, Copy)]
pub struct Grouping {
    pub delimiter: u8,
    pub depth: u8,
}

impl Grouping {
    /// The key up to the end of its first parts. Empty parts do not count, nor does the last, which
    /// names the item.
    pub fn prefix(self, key: &[u8]) -> &[u8] {
        let ends_a_part = |&at: &usize| key[at] == self.delimiter && key[at - 1] != self.delimiter;
        &key[..(1..key.len()).filter(ends_a_part).take(self.depth.into()).last().unwrap_or(0)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_is_the_first_parts_that_are_neither_empty_nor_last() {
        let cases = [
            ("user:7:name", 1, "user"),
            ("user:7:name", 2, "user:7"),
            ("user:7:name", 3, "user:7"),
            (":1:views:home", 1, ":1"),
            (":1:views:home", 2, ":1:views"),
            ("a::b:c", 2, "a::b"),
            ("user:", 1, "user"),
            ("plain", 1, ""),
            ("::plain", 1, ""),
        ];
        for (key, depth, prefix) in cases {
            assert_eq!(
                Grouping { delimiter: b':', depth }.prefix(key.as_bytes()),
                prefix.as_bytes(),
                "{key}"
            );
        }
    }
}
