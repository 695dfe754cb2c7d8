"""Three hosts on a bridge. All of it lies in this process's own namespaces, and ends with them."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

# Each host's namespace is named by its address.
HOSTS = ["10.77.0.1", "10.77.0.2", "10.77.0.3"]
_OUTER = "SPARSUM_OUTER_NETWORK"
# The kernel ends every process of a PID namespace with its first, and then frees the network, whatever the exit.
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def skip(reason):
    print(f"skipped: {reason}")
    sys.exit(0)


def _run(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


def enter_own_namespaces():
    """Start this script again inside them. Only there does the call return."""
    network = os.readlink("/proc/self/ns/net") if sys.platform == "linux" else skip("namespaces need Linux")
    if os.getpid() == 1 and os.environ.get(_OUTER, network) != network:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # A first process ignores it otherwise.
        return
    if os.geteuid():
        skip("making network namespaces needs root")
    try:
        _run(" ".join([*_UNSHARE, "ip link add name bridge0 type bridge"]))
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        skip(f"this needs unshare, iproute2 and leave to make namespaces: {getattr(error, 'stderr', error)}")
    os.execvpe("unshare", [*_UNSHARE, sys.executable, *sys.argv], os.environ | {_OUTER: network})


def _port(host):
    return f"port{HOSTS.index(host)}"


def build(delay_ms):
    """A packet is delayed once, as it leaves the bridge."""
    _run("mount -t tmpfs tmpfs /run")  # `ip netns` keeps its names there.
    _run("ip link add name bridge0 up type bridge")
    for host in HOSTS:
        _run(f"ip netns add {host}")
        _run(f"ip link add name {_port(host)} type veth peer name eth0 netns {host}")
        _run(f"ip link set dev {_port(host)} master bridge0 up")
        for command in (f"address add {host}/24 dev eth0", "link set dev eth0 up", "link set dev lo up"):
            _run(f"ip -netns {host} {command}")
        if delay_ms:
            try:
                _run(f"tc qdisc add dev {_port(host)} root netem delay {delay_ms}ms")
            except subprocess.CalledProcessError as error:
                skip(f"the system refuses netem ({error.stderr.strip()}). --delay-ms 0 runs without delay")


def on(host):
    return ["ip", "netns", "exec", host]


def processes(host):
    return [int(pid) for pid in _run(f"ip netns pids {host}").split()]


def kill(host):
    for pid in processes(host):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def cut(host):
    """The host keeps its carrier, so packets vanish and nobody is told."""
    _run(f"ip link set dev {_port(host)} nomaster")


def reconnect(host):
    _run(f"ip link set dev {_port(host)} master bridge0")
