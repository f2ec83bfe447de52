//! What the safe crate cannot ask of zstd: contexts and tables in mappings of their own, and a modest training.
//!
//! In the heap, blocks of this size that come and go leave holes. Small blocks then settle in those, and keep
//! them resident.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::{self, NonNull};

pub use zstd::zstd_safe::zstd_sys::ZSTD_cParameter as Parameter;
use zstd::zstd_safe::zstd_sys::*;

use super::mapping::{self, system_page_bytes};

/// It holds the mapping's length, and leaves the block aligned to a cache line.
const HEADER_BYTES: usize = 64;
const MAPPED: ZSTD_customMem =
    ZSTD_customMem { customAlloc: Some(map_block), customFree: Some(unmap_block), opaque: ptr::null_mut() };
const BY_COPY: ZSTD_dictLoadMethod_e = ZSTD_dictLoadMethod_e::ZSTD_dlm_byCopy;
const ANY_CONTENT: ZSTD_dictContentType_e = ZSTD_dictContentType_e::ZSTD_dct_auto;
/// The length that zstd expects of values when it is not told.
const USUAL_VALUE_BYTES: u64 = 513;

extern "C" fn map_block(_: *mut c_void, len: usize) -> *mut c_void {
    let len = len.saturating_add(HEADER_BYTES);
    let Some(start) = mapping::map(len, libc::PROT_READ | libc::PROT_WRITE, libc::MADV_NOHUGEPAGE) else {
        return ptr::null_mut();
    };
    // SAFETY: the new mapping is aligned, writable, and at least as long as the header.
    unsafe {
        start.cast().write(len);
        start.add(HEADER_BYTES).as_ptr().cast()
    }
}

unsafe extern "C" fn unmap_block(_: *mut c_void, block: *mut c_void) {
    // SAFETY: zstd frees each block of `map_block` once, and never a null pointer.
    unsafe {
        let start = block.byte_sub(HEADER_BYTES);
        libc::munmap(start, start.cast::<usize>().read());
    }
}

/// Defines the owner of one of zstd's objects, each of which has at most two blocks.
macro_rules! owner {
    ($name:ident, $object:ty, $size:ident, $free:ident) => {
        pub struct $name(NonNull<$object>);

        // SAFETY: the object has this one owner, and is tied to no thread.
        unsafe impl Send for $name {}
        // SAFETY: zstd only reads it through `&self`.
        unsafe impl Sync for $name {}

        impl $name {
            /// The memory that it takes, with about what its blocks leave of their last pages.
            pub fn bytes(&self) -> usize {
                // SAFETY: the object lives.
                unsafe { $size(self.0.as_ptr()) + system_page_bytes() }
            }
        }

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: the object lives, and is not used again.
                unsafe { $free(self.0.as_ptr()) };
            }
        }
    };
}

owner!(EncodingTables, ZSTD_CDict, ZSTD_sizeof_CDict, ZSTD_freeCDict);
owner!(DecodingTables, ZSTD_DDict, ZSTD_sizeof_DDict, ZSTD_freeDDict);
owner!(EncodingContext, ZSTD_CCtx, ZSTD_sizeof_CCtx, ZSTD_freeCCtx);
owner!(DecodingContext, ZSTD_DCtx, ZSTD_sizeof_DCtx, ZSTD_freeDCtx);

impl EncodingTables {
    pub fn new(dictionary: &[u8], level: i32) -> Option<Self> {
        let (start, len) = (dictionary.as_ptr().cast(), dictionary.len());
        // SAFETY: it copies the `len` bytes at `start`.
        let tables = unsafe {
            let parameters = ZSTD_getCParams(level, USUAL_VALUE_BYTES, len);
            ZSTD_createCDict_advanced(start, len, BY_COPY, ANY_CONTENT, parameters, MAPPED)
        };
        NonNull::new(tables).map(Self)
    }
}

impl DecodingTables {
    pub fn new(dictionary: &[u8]) -> Option<Self> {
        let (start, len) = (dictionary.as_ptr().cast(), dictionary.len());
        // SAFETY: it copies the `len` bytes at `start`.
        NonNull::new(unsafe { ZSTD_createDDict_advanced(start, len, BY_COPY, ANY_CONTENT, MAPPED) }).map(Self)
    }
}

impl EncodingContext {
    pub fn new() -> Option<Self> {
        // SAFETY: the allocator's two functions belong together.
        NonNull::new(unsafe { ZSTD_createCCtx_advanced(MAPPED) }).map(Self)
    }

    /// Replaces what `frame` holds. `None` if its capacity is too small, or memory is lacking.
    pub fn compress(&mut self, frame: &mut Vec<u8>, plain: &[u8], tables: &EncodingTables) -> Option<()> {
        let (context, source, tables) = (self.0.as_ptr(), plain.as_ptr().cast(), tables.0.as_ptr());
        // SAFETY: it keeps to both lengths, returns how much it has written, and uses the tables only meanwhile.
        unsafe {
            fill(frame, |target, room| {
                ZSTD_compress_usingCDict(context, target, room, source, plain.len(), tables)
            })
        }
    }
}

impl DecodingContext {
    pub fn new() -> Option<Self> {
        // SAFETY: the allocator's two functions belong together.
        NonNull::new(unsafe { ZSTD_createDCtx_advanced(MAPPED) }).map(Self)
    }

    /// Replaces what `plain` holds. `None` if its capacity is too small, or the frame is damaged.
    pub fn expand(&mut self, plain: &mut Vec<u8>, frame: &[u8], tables: &DecodingTables) -> Option<()> {
        let (context, source, tables) = (self.0.as_ptr(), frame.as_ptr().cast(), tables.0.as_ptr());
        // SAFETY: as in `compress`.
        unsafe {
            fill(plain, |target, room| {
                ZSTD_decompress_usingDDict(context, target, room, source, frame.len(), tables)
            })
        }
    }
}

/// Whether `plain` makes a frame of at most `bytes_max`, without a dictionary.
pub fn fits(plain: &[u8], bytes_max: usize, parameters: &[(Parameter, i32)]) -> bool {
    let (Some(owner), Some(mut room)) = (EncodingContext::new(), mapping::Mapping::try_new(bytes_max)) else {
        return false;
    };
    let (context, target) = (owner.0.as_ptr(), room.bytes_mut().as_mut_ptr().cast());
    // SAFETY: the context lives, checks the parameters, and keeps to both lengths.
    unsafe {
        parameters.iter().all(|&(name, value)| !is_error(ZSTD_CCtx_setParameter(context, name, value)))
            && !is_error(ZSTD_compress2(context, target, bytes_max, plain.as_ptr().cast(), plain.len()))
    }
}

/// # Safety
/// `write` is given a place and its length. It must keep to those, and return an error or how much it has written.
unsafe fn fill(bytes: &mut Vec<u8>, write: impl FnOnce(*mut c_void, usize) -> usize) -> Option<()> {
    bytes.clear();
    let len = write(bytes.as_mut_ptr().cast(), bytes.capacity());
    // SAFETY: so many bytes have been written.
    (!is_error(len)).then(|| unsafe { bytes.set_len(len) })
}

fn is_error(result: usize) -> bool {
    // SAFETY: it takes any number.
    unsafe { ZSTD_isError(result) != 0 }
}

/// A dictionary is made of stretches of this length.
const STRETCH_BYTES: u32 = 400;
/// Stretches are rated by how often their strings of this length occur, as counted in a table.
const STRING_BYTES: u32 = 8;

/// What `train` takes of the heap: six bytes for each place in that table, and some four for a context.
pub fn training_bytes(table_bits: u32) -> usize {
    10 << table_bits
}

/// `samples` lie end to end, with these `lens`. `None` if they are too few, or memory is lacking.
///
/// The crate's own call tries many parameters, in some ten MiB of tables.
pub fn train(
    samples: &[u8],
    lens: &[usize],
    (bytes_max, table_bits): (usize, u32),
    level: i32,
) -> Option<Vec<u8>> {
    let count = u32::try_from(lens.len()).ok()?;
    assert!(lens.iter().try_fold(samples.len(), |left, &len| left.checked_sub(len)).is_some());
    let parameters = ZDICT_fastCover_params_t {
        k: STRETCH_BYTES,
        d: STRING_BYTES,
        f: table_bits,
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
    dictionary.truncate(len);
    (!is_error(len)).then_some(dictionary)
}
