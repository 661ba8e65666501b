"""Run a command with local servers at its disposal.

    python -m tests.services.run [--home DIR] [--only NAME...] [--install | -- COMMAND...]

SAGA_SERVICES tells the command where they are, as JSON: {name: {"url", "options", "port"}}.
Unless --only is given, DJANGO_WHEELS names a folder with the wheels that the upgrade tests need.
With no command, print the variables as a shell line and stay until signalled.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.services.servers import SERVERS

ROOT = Path(__file__).parents[2]
CONDA = [
    "seaweedfs=4.18",
    "minio-server=2025.01.20.14.49.07",
    "rclone=1.73.3",
    "temporalio-cli=1.7.0",
]
NPM = ["azurite@3.35.0", "@modelcontextprotocol/server-filesystem@2026.8.31"]
DJANGO = ["4.2.16", "5.2.1"]
# Without these, cloud clients look for credentials on the network.
OFFLINE = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
START_SECONDS = 120


def install(home, program):
    """Install the packages that provide a program, if it belongs under home and is missing."""
    conda, npm = home / "conda", home / "npm"
    if program.exists() or not (program.is_relative_to(conda) or program.is_relative_to(npm)):
        return
    if program.is_relative_to(conda):
        verb = "install" if (conda / "conda-meta").exists() else "create"
        channel = ["--override-channels", "-c", "conda-forge"]
        command = ["micromamba", verb, "-y", "-p", conda, *channel, *CONDA]
    else:
        command = ["npm", "install", "--no-audit", "--no-fund", "--prefix", npm, *NPM]
    if not shutil.which(command[0]):
        sys.exit(f"{command[0]} is needed to install {program.name}, and is not on PATH")
    home.mkdir(parents=True, exist_ok=True)
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"{command[0]} could not install {program.name}")


def installed(names, home, data):
    servers = {name: SERVERS[name](home, data / name) for name in names}
    for server in servers.values():
        for word in server.command:
            install(home, Path(word))
    return servers


def django_wheels(home):
    folder = home / "wheels"
    for version in DJANGO:
        if not any(folder.glob(f"[Dd]jango-{version}-*.whl")):
            download = ["pip", "download", "-q", "--no-deps", "--dest", folder]
            if subprocess.run([sys.executable, "-m", *download, f"django=={version}"]).returncode:
                sys.exit(f"pip could not download Django {version}")
    return str(folder)


def wait_until_writable(name, server, process, log):
    deadline = time.monotonic() + START_SECONDS
    while True:
        try:
            return server.prepare(server)
        except Exception as error:
            if process.poll() is not None or time.monotonic() > deadline:
                output = log.read_text(errors="replace")[-4000:]
                sys.exit(f"{name} accepts no write: {error!r}\n{output}")
        time.sleep(0.2)


def stop(process, grace=0):
    if grace:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(grace)
    process.kill()
    process.wait()


def on_signals(handler):
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


@contextlib.contextmanager
def running(names, home):
    """Start the named servers, and yield the value of SAGA_SERVICES."""
    with contextlib.ExitStack() as stack:
        data = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="saga-"))).resolve()
        servers = installed(names, home, data)
        processes = {}
        for name, server in servers.items():
            (data / name).mkdir()
            # A bare environment keeps the user's own cloud settings away from the servers.
            env = {"PATH": os.environ["PATH"], "HOME": data, "TMPDIR": data, "PYTHONPATH": ROOT}
            with open(data / f"{name}.log", "wb") as log:
                processes[name] = subprocess.Popen(
                    server.command,
                    cwd=data,
                    env=env | OFFLINE | server.env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            for path in server.litter:
                stack.callback(Path(path).unlink, missing_ok=True)
            stack.callback(stop, processes[name])
        for name, server in servers.items():
            wait_until_writable(name, server, processes[name], data / f"{name}.log")
        yield json.dumps(
            {n: {"url": s.url, "options": s.options, "port": s.port} for n, s in servers.items()}
        )


def leave(number, frame):
    on_signals(signal.SIG_IGN)  # A second signal must not cut the cleanup short.
    sys.exit(128 + number)


def main(argv):
    split = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--home", type=Path, default="~/.cache/saga-overlay/services")
    parser.add_argument("--only", nargs="+", choices=SERVERS)
    parser.add_argument("--install", action="store_true", help="only install the servers")
    args, command = parser.parse_args(argv[:split]), argv[split + 1 :]
    if command and not shutil.which(command[0]):
        parser.error(f"command not found: {command[0]}")

    on_signals(leave)
    os.environ.update(OFFLINE)
    home = args.home.expanduser().resolve()
    if args.install:
        with tempfile.TemporaryDirectory() as data:
            installed(args.only or SERVERS, home, Path(data))
        return 0
    wheels = {} if args.only else {"DJANGO_WHEELS": django_wheels(home)}
    if not args.only:
        install(home, reference := home / "npm/node_modules/.bin/mcp-server-filesystem")
        wheels["MCP_REFERENCE"] = str(reference)
    with running(args.only or SERVERS, home) as services:
        env = {"SAGA_SERVICES": services, **wheels, **OFFLINE}
        if not command:
            print("export", *(f"{k}={shlex.quote(v)}" for k, v in env.items()), flush=True)
            while True:
                signal.pause()
        process = subprocess.Popen(command, env=os.environ | env)
        try:
            code = process.wait()
        finally:
            on_signals(signal.SIG_IGN)
            stop(process, grace=5)
        return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
