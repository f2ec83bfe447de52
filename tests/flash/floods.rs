//! Values that nobody reads do not push out small items that were read, in RAM or by way of flash.

use crate::{Home, count_held, fill};

#[test]
fn sessions_that_were_read_outlast_a_flood_that_overfills_flash() {
    for (sessions, session_len, values, value_len, flash) in [
        (6_000, 200, 1_000, 50_000, 32),
        // Sessions that could move to flash, values that cannot, and values whose stubs fill RAM.
        (1_500, 1_000, 1_000, 50_000, 32),
        (6_000, 200, 160_000, 200, 32),
        (6_000, 200, 160_000, 520, 128),
    ] {
        let home = Home::new();
        let server = home.start(&format!("-t 2 -m 8 -o ext_path=flash:{flash}m"));
        let mut client = server.client();
        fill(&mut client, 0..sessions, session_len);
        assert_eq!(count_held(&mut client, 0..sessions, session_len), sessions);
        fill(&mut client, 100_000..100_000 + values, value_len);
        let kept = count_held(&mut client, 0..sessions, session_len);
        assert!(kept * 10 >= sessions * 9, "{kept} of {session_len} bytes after values of {value_len}");
        assert!(count_held(&mut client, 100_000..100_100, value_len) < 100, "the flood fitted");
    }
}
