"""Runs the steps that the manual gives, on loopback."""

import os
import re
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from processes import HERE, HOST, PATIENCE_SECONDS, Server, reserved_port


def code_blocks(page: str, heading: str, language: str) -> list[str]:
    text = (HERE / "../../docs" / page).read_text()
    section = re.split(r"\n##+ ", text.split(f"## {heading}\n")[1])[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)


@contextmanager
def following_steps(old: Server, directory: Path) -> Iterator[tuple[Callable[[str], str], str]]:
    """Gives a function that runs shell steps and returns their output, and the address of the new server.

    In the steps, 10.0.0.1 is `old`, and 10.0.0.4 is the server that they start.
    """
    (directory / "shardcached").symlink_to(os.environ["SHARDCACHED_BIN"])
    environment = os.environ | {"PATH": f"{directory}:{os.environ['PATH']}", "no_proxy": HOST}
    output, pid_file = directory / "output", directory / "pid"
    with reserved_port() as port, reserved_port() as metrics_port:
        replacements = {
            "10.0.0.1:11211": old.address,
            "10.0.0.4:11211": f"{HOST}:{port}",
            "10.0.0.4:9150": f"{HOST}:{metrics_port}",
            "10.0.0.4 11211": f"{HOST} {port}",
            "10.0.0.4 -p 11211": f"{HOST} -p {port} -P {pid_file}",
        }

        def run_steps(steps: str) -> str:
            for documented, actual in replacements.items():
                steps = steps.replace(documented, actual)
            assert "10.0.0." not in steps
            # A pipe would stay open for as long as the server runs.
            with output.open("w") as file:
                command = ["bash", "-e", "-c", steps]
                subprocess.run(
                    command, cwd=directory, env=environment, stdout=file, check=True, timeout=PATIENCE_SECONDS
                )
            return output.read_text()

        try:
            yield run_steps, f"{HOST}:{port}"
        finally:
            if pid_file.exists():
                os.kill(int(pid_file.read_text()), signal.SIGKILL)
