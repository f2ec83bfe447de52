#!/usr/bin/env python3
"""Compare shardcached with other servers under memtier_benchmark, and write a table and a chart."""

import argparse
import html
import json
import os
import re
import shlex
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KEYS = 1_000_000
VALUE_BYTES = 100
DEPTHS = (1, 16)
# Mid tones, which read on white and on near-black.
OUR_COLOUR = "#2f81f7"
RIVAL_COLOURS = ("#9aa0a6", "#d29922")
INK = "#768390"


class Failure(Exception):
    """A reason to stop that needs no traceback."""


@dataclass(frozen=True)
class Layout:
    server_cpus: list[int]
    client_cpus: list[int]

    @property
    def clients_per_thread(self) -> int:
        return max(16, 64 // len(self.client_cpus))


@dataclass(frozen=True)
class Server:
    name: str
    port: int
    pid: int
    has_tls: bool

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class Figures:
    keys_per_second: float
    cpu_ns_per_key: float
    p99_ms: float


Results = dict[str, dict[str, Figures]]


def choose_layout(threads: int | None) -> Layout:
    """Give the server a third of the CPUs, since memtier needs more than the server does."""
    cpus = sorted(os.sched_getaffinity(0))
    threads = threads or max(1, len(cpus) // 3)
    if threads > len(cpus):
        raise Failure(f"--threads {threads} is more than the {len(cpus)} CPUs available")
    return Layout(cpus[:threads], cpus[threads:] or cpus)


def pinned(cpus: list[int], command: list[str]) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cpus)), *command]


def make_certificate(directory: Path) -> list[str]:
    """Return the flags that turn TLS on, with a new self-signed certificate."""
    cert, key = directory / "cert.pem", directory / "key.pem"
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=localhost"
    )
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], capture_output=True, check=True)
    return ["-Z", "-o", f"ssl_chain_cert={cert},ssl_key={key}"]


def server_commands(options: argparse.Namespace, layout: Layout, directory: Path) -> dict[str, list[str]]:
    connections = len(layout.client_cpus) * layout.clients_per_thread + 1024
    # memcached will not run as root without -u, and both ignore it for other users.
    flags = f"-l 127.0.0.1 -p {{port}} -u root -m 1024 -c {connections} -t {{threads}}".split()
    if options.tls:
        flags += make_certificate(directory)
    commands = {"memcached": [options.memcached, *flags]}
    if options.other:
        name = Path(options.other[0]).name
        commands[f"other {name}" if name in ("memcached", "shardcached") else name] = options.other
    ours = [options.server or build_server(), *flags, *shlex.split(options.server_flags)]
    return commands | {"shardcached": ours}


@contextmanager
def serve(name: str, command: list[str], layout: Layout, has_tls: bool) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    threads = str(len(layout.server_cpus))
    command = [word.replace("{port}", str(port)).replace("{threads}", threads) for word in command]
    with subprocess.Popen(pinned(layout.server_cpus, command), stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 20
            while not is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise Failure(f"{shlex.join(command)} did not start")
                time.sleep(0.05)
            yield Server(name, port, process.pid, has_tls)
        finally:
            process.kill()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def run_memtier(memtier: str, server: Server, layout: Layout, flags: str) -> Figures:
    with tempfile.NamedTemporaryFile(suffix=".json") as report:
        common = (
            f"-s 127.0.0.1 -p {server.port} -d {VALUE_BYTES} --key-minimum 1 --key-maximum {KEYS}"
            " --hide-histogram --distinct-client-seed"
        )
        command = [memtier, *common.split(), *flags.split(), "--json-out-file", report.name]
        if server.has_tls:
            command += ["--tls", "--tls-skip-verify"]
        cpu_before = server.cpu_seconds()
        run = subprocess.run(pinned(layout.client_cpus, command), capture_output=True, text=True, check=False)
        cpu_seconds = server.cpu_seconds() - cpu_before
        # memtier reports an error reply or a lost connection, and still exits with 0.
        errors = [
            line for line in run.stderr.splitlines() if re.search("error|fail|dropped", line, re.IGNORECASE)
        ]
        if run.returncode != 0 or errors:
            raise Failure(f"memtier against {server.name}:\n" + ("\n".join(errors[:10]) or run.stderr))
        totals = json.loads(Path(report.name).read_text())["ALL STATS"]["Totals"]
    if totals["Count"] == 0 or totals["Misses/sec"] > 0:
        raise Failure(f"{server.name} did not return the keys that were stored")
    p99_ms = totals["Percentile Latencies"]["p99.00"]
    return Figures(totals["Ops/sec"], cpu_seconds * 1e9 / totals["Count"], p99_ms)


def measure(options: argparse.Namespace, servers: list[Server], layout: Layout) -> Results:
    for server in servers:
        progress(f"{server.name}: storing {KEYS:,} keys")
        fill = "-P memcache_text -t 1 -c 1 --pipeline 100 --ratio 1:0 --key-pattern P:P -n allkeys"
        run_memtier(options.memtier, server, layout, fill)

    results: Results = {}
    workloads = [(protocol, depth) for protocol in options.protocols for depth in DEPTHS]
    done, total = 0, len(workloads) * options.repeats * len(servers)
    for protocol, depth in workloads:
        label = f"{protocol.capitalize()}, pipeline {depth}"
        flags = (
            f"-P memcache_{protocol} --pipeline {depth} --ratio 1:9 --test-time {options.seconds}"
            f" -t {len(layout.client_cpus)} -c {layout.clients_per_thread}"
        )
        runs: dict[str, list[Figures]] = {server.name: [] for server in servers}
        # The servers take turns, so that a drift in the host's speed touches both.
        for server in servers * options.repeats:
            figures = run_memtier(options.memtier, server, layout, flags)
            runs[server.name].append(figures)
            done += 1
            progress(f"[{done}/{total}] {label}, {server.name}: {figures.keys_per_second:,.0f} keys/s")
        results[label] = {name: medians(figures) for name, figures in runs.items()}
    return results


def medians(runs: list[Figures]) -> Figures:
    return Figures(
        statistics.median(run.keys_per_second for run in runs),
        statistics.median(run.cpu_ns_per_key for run in runs),
        statistics.median(run.p99_ms for run in runs),
    )


def table(results: Results, caption: str) -> str:
    lines = [
        caption,
        "",
        "| Workload | Server | Keys/s | Server CPU per key, ns | p99, ms |",
        "| --- | --- | ---: | ---: | ---: |",
    ]
    lines += [
        f"| {label} | {name} | {it.keys_per_second:,.0f} | {it.cpu_ns_per_key:,.0f} | {it.p99_ms:.2f} |"
        for label, servers in results.items()
        for name, it in servers.items()
    ]
    return "\n".join(lines) + "\n"


def svg_text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{html.escape(words)}</text>'


def svg_bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="14" rx="2" fill="{colour}"/>'


def chart(results: Results, caption: str) -> str:
    *rivals, ours = next(iter(results.values()))
    colours = dict(zip(rivals, RIVAL_COLOURS, strict=False)) | {ours: OUR_COLOUR}
    top, row_height, bar_width_max = 72, 14 + 17 * len(colours), 250
    bottom = top + row_height * len(results)
    parts = [svg_text(10, bottom + 14, caption, 'font-size="11"')]
    for column, (name, colour) in enumerate(colours.items()):
        parts += [svg_bar(150 + 120 * column, 10, 14, colour), svg_text(170 + 120 * column, 22, name)]
    for row, label in enumerate(results):
        parts.append(svg_text(138, top + row * row_height + 20, label, 'text-anchor="end"'))
    panels = [
        (150, "Thousand keys a second (more is better)", "keys_per_second", 1000),
        (490, "Server CPU per key, ns (less is better)", "cpu_ns_per_key", 1),
    ]
    for left, title, field, unit in panels:
        parts.append(svg_text(left, top - 16, title, 'font-weight="bold"'))
        largest = max(getattr(it, field) for servers in results.values() for it in servers.values())
        for row, servers in enumerate(results.values()):
            for place, (name, figures) in enumerate(servers.items()):
                value, y = getattr(figures, field), top + row * row_height + place * 17
                width = bar_width_max * value / largest
                parts += [
                    svg_bar(left, y, width, colours[name]),
                    svg_text(left + width + 6, y + 12, f"{value / unit:,.0f}"),
                ]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="820" height="{bottom + 26}" role="img"'
        f' viewBox="0 0 820 {bottom + 26}" font-family="Arial, sans-serif" font-size="13" fill="{INK}">'
    )
    return "\n".join([opening, "<title>shardcached beside memcached</title>", *parts, "</svg>\n"])


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def executable(name: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise argparse.ArgumentTypeError(f"cannot find the program {name!r}")
    return path


def server_command(text: str) -> list[str]:
    words = shlex.split(text)
    if not any("{port}" in word for word in words[1:]):
        raise argparse.ArgumentTypeError("give a program and its flags, with {port} in place of the port")
    return [executable(words[0]), *words[1:]]


def build_server() -> str:
    command = [
        "cargo",
        "build",
        "--release",
        "--bin",
        "shardcached",
        "--message-format=json-render-diagnostics",
    ]
    build = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    messages = map(json.loads, build.stdout.splitlines())
    return next(str(message["executable"]) for message in messages if message.get("executable"))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--memcached", type=executable, default="memcached", metavar="PATH", help="default: from PATH")
    add("--memtier", type=executable, default="memtier_benchmark", metavar="PATH", help="default: from PATH")
    add("--server", type=executable, metavar="PATH", help="default: a release build of this checkout")
    add(
        "--server-flags",
        default="",
        metavar="FLAGS",
        help="more flags for it, as in --server-flags='--io epoll'",
    )
    add(
        "--other",
        type=server_command,
        metavar="COMMAND",
        help="a third server, such as 'pogocache -h 127.0.0.1 -p {port} --threads {threads}'",
    )
    add("--protocols", nargs="+", choices=("text", "binary"), help="default: both, or text with --other")
    add("--tls", action="store_true", help="needs openssl, and TLS in memcached and memtier")
    add("--threads", type=positive, help="threads of each server; default: a third of the CPUs")
    add("--seconds", type=positive, default=1, help="length of one run; default: %(default)s")
    add("--repeats", type=positive, default=15, help="runs of each workload; default: %(default)s")
    add(
        "--out",
        type=Path,
        default=ROOT / "target",
        metavar="DIR",
        help="for compare.md and .svg; default: target",
    )
    options = parser.parse_args()
    options.protocols = options.protocols or (["text"] if options.other else ["text", "binary"])
    return options


def main() -> None:
    options = parse_options()
    layout = choose_layout(options.threads)
    options.out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        commands = server_commands(options, layout, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        servers = [stack.enter_context(serve(name, it, layout, options.tls)) for name, it in commands.items()]
        results = measure(options, servers, layout)

    version = subprocess.check_output([options.memcached, "-V"], text=True).strip()
    caption = (
        f"memtier_benchmark -t {len(layout.client_cpus)} -c {layout.clients_per_thread}, {KEYS:,} keys,"
        f" {VALUE_BYTES} B values, a tenth writes{', TLS' if options.tls else ''}."
        f" Servers at -t {len(layout.server_cpus)} on a host with {len(os.sched_getaffinity(0))} CPUs;"
        f" {version}."
    )
    (options.out / "compare.md").write_text(table(results, caption))
    (options.out / "compare.svg").write_text(chart(results, caption))
    print(table(results, caption))
    progress(f"Wrote compare.md and compare.svg in {options.out}")


if __name__ == "__main__":
    try:
        main()
    except (Failure, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"compare.py: {error}")
