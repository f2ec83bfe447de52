//! Items that are larger than a block of the file, and are loaded a piece at a time.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::{Home, assert_holds, assert_logged, count_held, fill, stop};

const VALUE_BYTES: usize = 12_000_001;

fn saved(items: usize) -> Home {
    let home = Home::new();
    let server = home.start("-t 2 -m 128 -I 16m");
    fill(&mut server.client(), 0..items, VALUE_BYTES);
    stop(server);
    home
}

#[test]
fn loading_them_stays_within_the_limit_whether_or_not_all_fit() {
    let home = saved(10);
    let server = home.start("-t 8 -m 128 -I 16m");
    server.assert_peak_within(128, 8);
    assert_holds(&server, 0..10, VALUE_BYTES);

    let server = home.restart(server, "-t 8 -m 40 -I 16m");
    server.assert_peak_within(40, 8);
    assert!((1..=3).contains(&count_held(&mut server.client(), 0..10, VALUE_BYTES)));
}

#[test]
fn damage_anywhere_in_one_is_noticed() {
    // In the first record's value length, expiry and key, and far into its value.
    for offset in [2, 10, 30, VALUE_BYTES as u64] {
        let home = saved(1);
        let file = File::options().read(true).write(true).open(home.path("cache")).unwrap();
        let (mut byte, at) = ([0], 4096 + 16 + offset);
        file.read_exact_at(&mut byte, at).and_then(|()| file.write_all_at(&[!byte[0]], at)).unwrap();
        let server = home.start("-t 3 -m 128 -I 16m");
        assert_logged(&server, "the block at byte 4096 is damaged");
        assert_holds(&server, 0..0, VALUE_BYTES);
    }
}
