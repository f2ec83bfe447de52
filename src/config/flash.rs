//! The `ext_*` options of `-o` that are honoured.

use super::failure::Failure;
use super::settings::{Config, FlashFile};
use super::values::number;
use crate::base::flash::Setting;

pub const OPTIONS: [&str; 6] =
    ["ext_path", "ext_item_size", "ext_item_age", "ext_recache_rate", "ext_max_frag", "ext_threads"];

const FILE_BYTES_MIN: u64 = 4 << 20;
const BUCKETS: [&str; 6] = ["default", "compact", "chunked", "lowttl", "coldcompact", "old"];

/// `name` is one of [`OPTIONS`].
pub fn apply(name: &str, value: &str, config: &mut Config) -> Result<(), Failure> {
    match name {
        "ext_path" => add_file(value, config)?,
        // memcached's default of one would leave most of a disk's speed unused.
        "ext_threads" => {
            config.flash_readers = config.flash_readers.max(number("-o ext_threads", value, 1..=1024)?)
        }
        _ => {
            let (setting, value) = Setting::parse(name.trim_start_matches("ext_"), value.trim())
                .ok_or_else(|| Failure::invalid(format!("-o {name} takes a number, not {value:?}")))?;
            config.flash_settings.0[setting as usize] = value;
            if setting == Setting::RecacheRate && value > 1 {
                config.notes.push(format!(
                    "-o {name} has no effect unless it is 0 or 1: values that are read often return to RAM"
                ));
            }
        }
    }
    Ok(())
}

fn add_file(value: &str, config: &mut Config) -> Result<(), Failure> {
    let malformed = || {
        Failure::invalid(format!(
            "-o ext_path takes FILE:SIZE, such as /data/cache:64G, of 4M or more, not {value:?}"
        ))
    };
    let (path, size) = match value.split(':').collect::<Vec<_>>()[..] {
        [path, size] => (path, size),
        [path, size, bucket] if BUCKETS.contains(&bucket) => {
            config
                .notes
                .push(format!("-o ext_path: the bucket {bucket:?} has no effect: all files take all values"));
            (path, size)
        }
        _ => return Err(malformed()),
    };
    let bytes = file_bytes(size)
        .filter(|&bytes| bytes >= FILE_BYTES_MIN && !path.is_empty())
        .ok_or_else(malformed)?;
    if config.flash_files.iter().any(|file| *file.path == *path) {
        return Err(Failure::invalid(format!("-o ext_path names {path:?} twice")));
    }
    config.flash_files.push(FlashFile { path: path.into(), bytes });
    Ok(())
}

fn file_bytes(size: &str) -> Option<u64> {
    let (digits, unit) = size.split_at_checked(size.len().checked_sub(1)?)?;
    let power = "mgtp".find(&unit.to_ascii_lowercase())?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (20 + 10 * power)).filter(|&bytes| bytes < 1 << 60)
}
