//! Values that compress as a cache's records do, made from a number so that any reply can be checked.

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordKind {
    /// JSON of about 200 bytes.
    Profile,
    /// JSON of the same size, with other fields.
    Order,
    /// HTML of 3 to 15 KiB.
    Page,
    /// 200 random bytes.
    Noise,
}

/// One of a vocabulary of `count` words.
fn word(random: &mut Rng, count: u64) -> String {
    let mut letters = Rng::with_seed(count << 32 | random.u64(..count));
    (0..letters.usize(4..12)).map(|_| letters.lowercase()).collect()
}

impl RecordKind {
    pub fn value(self, number: usize) -> Vec<u8> {
        let random = &mut Rng::with_seed(number as u64);
        match self {
            Self::Profile => format!(
                r#"{{"user_id":{number},"name":"{}","country":"{}","preferences":{{"language":"{}","newsletter":{},"theme":"{}"}},"created_at":"2024-{:02}-{:02}T00:00:00Z","roles":["customer","reviewer"]}}"#,
                word(random, 500), word(random, 30), word(random, 8), random.bool(), word(random, 3), random.u8(1..13), random.u8(1..29)
            ).into(),
            Self::Order => format!(
                r#"{{"OrderNo":{number},"Warehouse":"{}","Lines":[{{"Sku":"{}","Quantity":{},"Discounted":{}}}],"Shipping":{{"Carrier":"{}","Method":"STANDARD_GROUND","Insured":null}},"Status":"AWAITING_PICKUP"}}"#,
                word(random, 12), word(random, 400), random.u8(1..9), random.bool(), word(random, 5)
            ).into(),
            Self::Page => {
                let row = |random: &mut Rng| format!(r#"<tr class="{}"><td><a href="/item/{}">{}</a></td></tr>"#, word(random, 4), random.u128(..), word(random, 200));
                format!("<html><title>{number}</title>{}</html>", (0..random.usize(30..150)).map(|_| row(random)).collect::<String>()).into()
            }
            Self::Noise => (0..200).map(|_| random.u8(..)).collect(),
        }
    }
}
