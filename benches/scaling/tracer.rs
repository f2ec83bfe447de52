//! Builds `tracer.c`, runs this benchmark under it, and speaks to it from inside.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fs, ptr};

use anyhow::{Context, Result, ensure};
use shardcached::base::counters::Event;
use tempfile::TempDir;

use crate::cluster::Cluster;
use crate::load::Load;

/// A write keeps a line busy as long as this many reloads do, which decides what the busiest line is.
pub const RELOADS_PER_WRITE: usize = 9;
const SHARDS_MAX: usize = 192;
const LINE_BYTES: usize = 64;
/// Valgrind counts an instruction for each byte of a `rep movsb`, and is slow at fused arithmetic.
const TUNABLES: &str = "glibc.cpu.x86_rep_movsb_threshold=0x7fffffff:glibc.cpu.x86_rep_stosb_threshold=0x7fffffff:\
                        glibc.cpu.hwcaps=-FMA";

#[derive(Clone, Copy)]
enum Request {
    Start = 0x5343_0000,
    AddLatch,
    Reset,
    Switch,
    EnterHeap,
    LeaveHeap,
    Read,
    Explain,
}

enum Phase {
    /// The clients run, and nothing counts.
    Outside,
    /// The simulated sockets run, and call the shard now and then.
    Driver,
    Turn,
}

/// Lines that came from another shard's cache.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Moves {
    pub scattered: u64,
    /// Within two lines of one that had just come, as in a copy.
    pub adjacent: u64,
}

/// The sums over the stays in one partition. The latch's own line is not among the moves.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Stays {
    /// The turns that entered it at all.
    pub turns: u64,
    pub instructions: u64,
    pub moves: Moves,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Transfers {
    /// Of a line that another shard has.
    pub writes: u64,
    /// Of a line that another shard has written since.
    pub reloads: u64,
}

#[repr(C)]
pub struct Counts {
    pub all: Transfers,
    /// Of those that hold no latch.
    pub busiest_line: Transfers,
    pub moves: Moves,
    pub atomics: u64,
    /// On lines that most shards write, and that are not one partition's or one shard's.
    pub global_atomics: u64,
    /// In instructions.
    pub longest_stay: u64,
    /// System calls made with a latch held.
    pub calls_in_stays: u64,
    pub partitions: [Stays; SHARDS_MAX],
}

/// Valgrind's client request. The tool answers the size of its `Counts`, and a real processor 0.
#[cfg(target_arch = "x86_64")]
fn ask(request: Request, first: usize, second: usize) -> usize {
    let (words, mut answer) = ([request as usize, first, second, 0, 0, 0], 0);
    // SAFETY: the rotations add up to none. The tool writes only to the `Counts` that `count` lends it.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") words.as_ptr(), inout("rdx") answer, options(nostack),
        );
    }
    answer
}

#[cfg(not(target_arch = "x86_64"))]
fn ask(_: Request, _: usize, _: usize) -> usize {
    0
}

static IS_TRACING: AtomicBool = AtomicBool::new(false);

/// Follows the lines from now on, which makes everything some ten times slower.
///
/// `explain` needs a partition to be `watched`.
pub fn start(cluster: &Cluster, watched: Option<usize>) {
    let answer = ask(Request::Start, watched.is_some().into(), watched.unwrap_or(0));
    assert_eq!(answer, size_of::<Counts>(), "this must run under tracer.c");
    for partition in 0..cluster.shards() {
        ask(Request::AddLatch, ptr::from_ref(cluster.shared.partitions.get(partition).latch()).addr(), 0);
    }
    IS_TRACING.store(true, Relaxed);
}

/// `Cluster::turn`, counted.
pub fn turn(cluster: &mut Cluster, shard: usize) -> bool {
    let switch = |phase: Phase| ask(Request::Switch, phase as usize, shard);
    switch(Phase::Driver);
    let was_due = cluster.begin_turn(shard).map(|mut turn| {
        switch(Phase::Turn);
        turn.run();
        switch(Phase::Driver);
        cluster.end_turn(turn);
    });
    switch(Phase::Outside);
    was_due.is_some()
}

/// Counts what `work` does.
pub fn count(load: &mut Load, work: impl FnOnce(&mut Load)) -> Counts {
    let before = load.cluster.total(Event::Set);
    ask(Request::Reset, RELOADS_PER_WRITE, 0);
    work(load);
    let sets = load.cluster.total(Event::Set) - before;
    // SAFETY: it is made of integers.
    let mut counts: Counts = unsafe { std::mem::zeroed() };
    ask(Request::Read, (&raw mut counts).expose_provenance(), sets as usize);
    counts
}

/// Names the code of the last count's longest stay, and perhaps of its busiest lines, on standard error.
pub fn explain(with_lines: bool) {
    ask(Request::Explain, with_lines.into(), 0);
}

/// Lets one heap stand for one of each thread: no two blocks share a line, and the tool is told of each.
struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

impl Heap {
    fn padded(layout: Layout) -> Layout {
        Layout::from_size_align(layout.size() + LINE_BYTES, layout.align()).expect("a block that can exist")
    }

    fn call(freed: *mut u8, new_bytes: usize, call: impl FnOnce() -> *mut u8) -> *mut u8 {
        if !IS_TRACING.load(Relaxed) {
            return call();
        }
        ask(Request::EnterHeap, freed.addr(), 0);
        let block = call();
        ask(Request::LeaveHeap, block.addr(), new_bytes);
        block
    }
}

// SAFETY: every call goes to the system's allocator, always with the same padding.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        Self::call(ptr::null_mut(), layout.size(), || unsafe { System.alloc(Self::padded(layout)) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        Self::call(block, 0, || {
            // SAFETY: as above.
            unsafe { System.dealloc(block, Self::padded(layout)) };
            ptr::null_mut()
        });
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as above.
        Self::call(block, bytes, || unsafe {
            System.realloc(block, Self::padded(layout), bytes + LINE_BYTES)
        })
    }
}

/// The compiled tool.
pub struct Tracer(TempDir);

fn output_of(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output().with_context(|| format!("running {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

impl Tracer {
    pub fn build() -> Result<Self> {
        ensure!(cfg!(target_arch = "x86_64"), "lines are followed on x86-64 only");
        let directory = TempDir::new_in(env!("CARGO_TARGET_TMPDIR"))?;
        let setting = |flag| output_of(Command::new("pkg-config").args([flag, "valgrind"]));
        output_of(
            Command::new("cc")
                .args(["-O2", "-Wall", "-fno-strict-aliasing", "-fno-builtin", "-fno-stack-protector"])
                .args(["-DVGA_amd64", "-DVGO_linux", "-DVGP_amd64_linux", "-DVGPV_amd64_linux_vanilla"])
                .args(["-static", "-no-pie", "-nodefaultlibs", "-nostartfiles", "-u", "_start"])
                .arg(format!("-Wl,-Ttext-segment={}", setting("--variable=valt_load_address")?))
                .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/scaling/tracer.c"))
                .args(setting("--cflags")?.split_whitespace())
                .args(setting("--libs")?.split_whitespace())
                .arg("-o")
                .arg(directory.path().join("tracer-amd64-linux")),
        )?;
        // Valgrind looks for this beside the tool.
        let preload = "vgpreload_core-amd64-linux.so";
        let installed = PathBuf::from(setting("--variable=prefix")?).join("libexec/valgrind").join(preload);
        fs::copy(&installed, directory.path().join(preload))
            .with_context(|| installed.display().to_string())?;
        Ok(Self(directory))
    }

    /// Runs a case of this benchmark, and returns the numbers that it prints.
    pub fn run<const N: usize>(&self, case: &str, arguments: &[String]) -> Result<[f64; N]> {
        let printed = output_of(
            Command::new("valgrind")
                .env("VALGRIND_LIB", self.0.path())
                .env("GLIBC_TUNABLES", TUNABLES)
                .args(["--tool=tracer", "--quiet", "--num-callers=8", "--vgdb=no"])
                .args(["--read-inline-info=yes", "--fullpath-after="])
                .arg(std::env::current_exe()?)
                .arg(case)
                .args(arguments),
        )?;
        let numbers: Vec<f64> = printed.lines().map(str::parse).collect::<Result<_, _>>()?;
        numbers.try_into().ok().with_context(|| format!("{case} printed {printed:?}"))
    }
}
