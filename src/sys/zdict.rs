//! Trains a zstd dictionary. The crate's safe call tries many parameters, in some ten MiB of tables.

#![allow(unsafe_code)]

use zstd::zstd_safe::zstd_sys::{
    ZDICT_fastCover_params_t, ZDICT_isError, ZDICT_params_t, ZDICT_trainFromBuffer_fastCover,
};

/// A dictionary is made of stretches of this length.
const STRETCH_BYTES: u32 = 400;
/// Stretches are rated by how often their strings of this length occur, as counted in a table with so many bits.
const STRING_BYTES: u32 = 8;
const TABLE_BITS: u32 = 17;

/// `samples` lie end to end, with these `lens`. `None` if they are too few, or memory is lacking.
pub fn train(samples: &[u8], lens: &[usize], bytes_max: usize, level: i32) -> Option<Vec<u8>> {
    let count = u32::try_from(lens.len()).ok()?;
    assert!(lens.iter().try_fold(samples.len(), |left, &len| left.checked_sub(len)).is_some());
    let parameters = ZDICT_fastCover_params_t {
        k: STRETCH_BYTES,
        d: STRING_BYTES,
        f: TABLE_BITS,
        steps: 0,
        nbThreads: 0,
        splitPoint: 1.0,
        accel: 1,
        shrinkDict: 0,
        shrinkDictMaxRegression: 0,
        zParams: ZDICT_params_t { compressionLevel: level, notificationLevel: 0, dictID: 0 },
    };
    let mut dictionary = vec![0; bytes_max];
    let (target, source) = (dictionary.as_mut_ptr().cast(), samples.as_ptr().cast());
    // SAFETY: it writes at most `bytes_max` bytes to `target`, and reads `count` lengths and as many bytes of
    // `source` as those add up to, which was checked above.
    let len = unsafe {
        ZDICT_trainFromBuffer_fastCover(target, bytes_max, source, lens.as_ptr(), count, parameters)
    };
    // SAFETY: it takes any number.
    let has_failed = unsafe { ZDICT_isError(len) } != 0;
    dictionary.truncate(len);
    (!has_failed).then_some(dictionary)
}
