//! Copies and compares keys. Most are so short that a call to the C library costs more than the work.

#[inline(always)]
fn ends<const N: usize>(bytes: &[u8]) -> ([u8; N], [u8; N]) {
    (*bytes.first_chunk().expect("long enough"), *bytes.last_chunk().expect("long enough"))
}

#[inline(always)]
fn copy_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
    let (first, last) = ends::<N>(from);
    *to.first_chunk_mut().expect("long enough") = first;
    *to.last_chunk_mut().expect("long enough") = last;
}

/// Copies `from` to the start of `to`.
#[inline(always)]
pub fn copy(to: &mut [u8], from: &[u8]) {
    let to = &mut to[..from.len()];
    match from.len() {
        16..=32 => copy_ends::<16>(to, from),
        33..=64 => copy_ends::<32>(to, from),
        8..16 => copy_ends::<8>(to, from),
        _ => to.copy_from_slice(from),
    }
}

#[inline(always)]
pub fn equal(left: &[u8], right: &[u8]) -> bool {
    left.len() == right.len()
        && match left.len() {
            16..=32 => ends::<16>(left) == ends::<16>(right),
            33..=64 => ends::<32>(left) == ends::<32>(right),
            8..16 => ends::<8>(left) == ends::<8>(right),
            _ => left == right,
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_counts_at_every_length() {
        for len in 0..70 {
            let key: Vec<u8> = (1..=len).collect();
            let mut room = vec![0; key.len() + 1];
            copy(&mut room, &key);
            assert_eq!(room, [&key[..], &[0]].concat());
            assert!(equal(&key, &room[..key.len()]) && !equal(&key, &room));
            for at in 0..key.len() {
                let mut other = key.clone();
                other[at] = 0;
                assert!(!equal(&key, &other), "length {len}, byte {at}");
            }
        }
    }
}
