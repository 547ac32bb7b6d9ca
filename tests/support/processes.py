"""Tests that need processes of their own. JAX fixes its devices when it starts."""

import argparse
import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import jax


def run_together(module, *commands):
    """Runs the module once for each list of arguments, all at once. Gives the exit codes."""
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            process = subprocess.Popen(
                [sys.executable, "-m", module, *map(str, command)], cwd=Path(__file__).parents[2]
            )
            stack.callback(process.kill)
            processes.append(process)
        return [process.wait(timeout=300) for process in processes]


def run_on_four_devices(module, *arguments):
    return run_together(module, [4, *arguments])


def run_as_two_processes(module, *arguments):
    """Each has two devices, and they meet over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return run_together(module, *([2, *arguments, "--rank", r, "--port", port] for r in (0, 1)))


def start_jax(**options):
    """For a module that those run. Gives its own arguments."""
    parser = argparse.ArgumentParser()
    parser.add_argument("devices", type=int)
    parser.add_argument("arguments", nargs="*")
    parser.add_argument("--rank", type=int)
    parser.add_argument("--port", type=int)
    given = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", given.devices)
    if given.port:
        address = f"127.0.0.1:{given.port}"
        jax.distributed.initialize(
            address,
            2,
            given.rank,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            **options,
        )
    return given.arguments
