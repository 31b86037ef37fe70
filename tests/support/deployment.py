"""Access to the files in deploy/, and network namespaces in which to run them."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def require_programs(*programs):
    """Skip the test unless all ``programs`` are installed."""
    missing_programs = [program for program in programs if not shutil.which(program, path=PATH)]
    if missing_programs:
        pytest.skip(f"not on the PATH: {', '.join(missing_programs)}")


def make_certificates(output_directory):
    """Run deploy/make-certificates.sh, and return ``output_directory``."""
    require_programs("openssl")
    subprocess.run([DEPLOY / "make-certificates.sh", output_directory], check=True, capture_output=True, timeout=60)
    return output_directory


def list_tls_files(role_directory):
    """Return the paths of the CA certificate, the certificate and the key of one role."""
    return [str(role_directory / f"{name}.pem") for name in ("ca", "cert", "key")]


def load_compose_file():
    return yaml.safe_load((DEPLOY / "compose.yaml").read_text())


def get_compose_command(service_name):
    return shlex.split(load_compose_file()["services"][service_name]["command"])


def wait_until(condition, timeout=60):
    """Poll ``condition`` for up to ``timeout`` seconds, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} s"
        time.sleep(0.2)
    return result


class Host:
    """A simulated machine: separate network and PID namespaces, initially with only loopback, on our file system."""

    def __init__(self, directory):
        self.directory = directory
        self.pid = None
        self.address = None
        self.background_processes = []
        # The environment is not inherited, so it has no proxy settings or credentials.
        self.environment = {"PATH": PATH, "HOME": str(directory), "PYTHONPATH": str(Path(__file__).parent)}

    def _wrap_command(self, command):
        return ["nsenter", f"--target={self.pid}", "--all", f"--wd={self.directory}", *map(str, command)]

    def run_command(self, *command, check=True):
        """Run ``command`` on the host, and return its `CompletedProcess`."""
        result = subprocess.run(
            self._wrap_command(command), env=self.environment, capture_output=True, text=True, timeout=120
        )
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def start_process(self, *command):
        """Start ``command`` in the background, and return the path of its log."""
        log_path = self.directory / f"{Path(command[0]).name}-{len(self.background_processes)}.log"
        with log_path.open("w") as log:
            process = subprocess.Popen(self._wrap_command(command), env=self.environment, stdout=log, stderr=log)
        self.background_processes.append(process)
        return log_path

    def list_open_ports(self):
        """Return the ports that listen on an address other than loopback."""
        socket_lines = self.run_command("ss", "-Hlntu").stdout.splitlines()
        endpoints = [line.split()[4].rpartition(":") for line in socket_lines]
        return {int(port) for address, _, port in endpoints if not address.startswith(("127.", "[::1]"))}


@contextmanager
def start_host(directory):
    """Yield a `Host` whose home and working directory is ``directory``."""
    require_programs("unshare", "nsenter", "ip", "ss")
    unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    if os.geteuid() or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("creating network namespaces needs root, and a kernel that allows it")
    directory.mkdir(exist_ok=True)
    # The host's init process exits when its stdin closes, which ends all its processes even if pytest is killed.
    unshare_process = subprocess.Popen([*unshare, "bash", "-c", "read -r"], stdin=subprocess.PIPE)

    def list_init_pids():
        return [child.pid for child in psutil.Process(unshare_process.pid).children() if child.name() == "bash"]

    host = Host(directory)
    try:
        host.pid = wait_until(list_init_pids)[0]
        host.run_command("hostname", "localhost")
        host.run_command("ip", "link", "set", "lo", "up")
        yield host
    finally:
        unshare_process.communicate(timeout=30)
        for process in host.background_processes:
            process.wait(timeout=30)


def connect_hosts(hosts):
    """Attach ``hosts`` to a bridge on the first one, with no external route, and set the ``address`` of each."""
    bridge_host = hosts[0]
    bridge_host.run_command("ip", "link", "add", "eth0", "type", "bridge")
    for number, host in enumerate(hosts, 1):
        if host is not bridge_host:
            add_veth = f"ip link add port{number} netns {bridge_host.pid} type veth peer name eth0 netns {host.pid}"
            subprocess.run(["nsenter", f"--target={bridge_host.pid}", "--net", *add_veth.split()], check=True)
            bridge_host.run_command("ip", "link", "set", f"port{number}", "master", "eth0", "up")
        host.address = f"192.0.2.{number}"
        host.run_command("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
        host.run_command("ip", "link", "set", "eth0", "up")
