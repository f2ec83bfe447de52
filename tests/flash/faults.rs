//! A disk that loses, damages or refuses data costs misses, and nothing else.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use crate::support::{PATIENCE, eventually, on_each_driver};
use crate::{Home, count_held, fill, move_to_disk};

#[test]
fn a_damaged_or_unreadable_value_is_a_miss_and_its_item_goes() {
    on_each_driver(|io| {
        for counter in ["badcrc_from_extstore", "flash_read_errors"] {
            let home = Home::new();
            let server = home.start(&format!("-t 2 --io {io} -o ext_path=flash:16m"));
            let mut client = server.client();
            fill(&mut client, 0..20, 9000);
            move_to_disk(&mut client, 20);
            let file = File::options().write(true).open(home.path("flash")).unwrap();
            match counter {
                "flash_read_errors" => file.set_len(0).unwrap(),
                _ => (0..2048).for_each(|block| file.write_all_at(b"damage", block * 4096 + 7).unwrap()),
            }
            assert_eq!(client.line("mg key:0 v k"), "EN kkey:0");
            assert_eq!(client.line("append key:1 0 0 1\r\nx"), "NOT_STORED");
            assert_eq!(client.line("incr key:2 1"), "NOT_FOUND");
            assert_eq!(count_held(&mut client, 0..20, 9000), 0);
            eventually(PATIENCE, || client.stat("curr_items") == 0);
            assert_eq!((client.stat(counter), client.stat("miss_from_extstore")), (20, 18));
        }
    });
}

#[test]
fn a_disk_that_fails_its_writes_leaves_a_working_cache_in_ram() {
    let home = Home::new();
    let server = home.start("-t 2 -m 16 -o ext_path=flash:64m");
    let mut client = server.client();
    fill(&mut client, 10_000..70_000, 600);
    let on_flash = client.stat("extstore_objects_used");
    let limited =
        Command::new("prlimit").args(["--fsize=100000", "--pid", &server.pid().to_string()]).status();
    assert!(limited.unwrap().success());
    fill(&mut client, 0..5000, 10_000);
    assert!(client.stat("extstore_objects_used") >= on_flash, "what was written before stays");
    assert_eq!(count_held(&mut client, 4200..5000, 10_000), 800);
    assert!(count_held(&mut client, 0..4200, 10_000) < 1500);
    assert!(client.stat("flash_write_errors") > 0 && client.stat("evictions") > 0);
    assert_eq!(server.log().matches("cannot write to \"flash\"").count(), 1);
}
