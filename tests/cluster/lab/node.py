"""The cluster from outside: starts it, runs commands inside it, and removes it."""

import contextlib
import os
import select
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cluster.lab import images, programs
from specpool.host.cache import cache_folder
from support.programs import conda

CONTROLLERS = ("cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids", "systemd")
_CGROUPS = Path("/sys/fs/cgroup")
_NAMESPACES = ("--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup")
_BOOT_S = 300


def missing_requirement():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "root on Linux"
    if not all((_CGROUPS / name / "cgroup.procs").exists() for name in CONTROLLERS):
        return f"cgroup v1, with these under {_CGROUPS}: {', '.join(CONTROLLERS)}"
    if subprocess.run(["unshare", *_NAMESPACES, "--fork", "true"], capture_output=True).returncode:
        return "the right to make namespaces, which most containers lack"
    return None


class Node:
    """It ends when this process does, however that happens: its first process waits for the end of a pipe."""

    def __init__(self, stack: contextlib.ExitStack, clients: Path):
        programs.debian()
        path = f"{conda(*programs.SERVERS)}:{clients}:{os.environ['PATH']}"
        self.folder = Path(tempfile.mkdtemp(prefix="node-", dir=cache_folder("cluster")))
        stack.callback(shutil.rmtree, self.folder)
        archives = images.build(self.folder)
        groups = [stack.enter_context(_cgroup(name, self.folder.name)) for name in CONTROLLERS]

        def join_groups():
            for group in groups:
                (group / "cgroup.procs").write_text(str(os.getpid()))

        isolate = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc", "--propagation=private"]
        boot = ["catatonit", "--", sys.executable, "-m", "cluster.lab.boot", *archives]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = os.environ | {"PATH": path, "PYTHONPATH": str(Path(__file__).parents[2])}
        self._process = subprocess.Popen(
            [*isolate, *boot], cwd=self.folder, env=environment, preexec_fn=join_groups, start_new_session=True, **pipes
        )
        stack.callback(self._stop)
        self._await_answer()
        first = Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children").read_text().strip()
        self.enter = ["nsenter", f"--target={first}", "--net"]  # goes before a command that talks to the cluster
        self.kubeconfig = self.folder / "admin.conf"

    def tell(self, verb, program):
        """`verb` is "stop" or "start"."""
        print(verb, program, file=self._process.stdin, flush=True)
        self._await_answer()

    def _await_answer(self):
        answered = select.select([self._process.stdout], [], [], _BOOT_S)[0]
        if not answered or self._process.stdout.readline() != "done\n":
            logs = (f"== {log.name}\n{log.read_text()[-1500:]}" for log in self.folder.glob("*.log"))
            raise RuntimeError("the cluster did not start\n" + "\n".join(logs))

    def _stop(self):
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self._process.kill()
        self._process.wait()


@contextlib.contextmanager
def _cgroup(controller, name):
    """Below this process's own, so that any limit on it binds the cluster too."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next(path for _, names, path in rows if controller in names.removeprefix("name=").split(","))
    group = _CGROUPS / controller / own.lstrip("/") / f"specpool-{name}"
    group.mkdir(exist_ok=True)  # cpu and cpuacct may be one hierarchy
    for setting in ("cpuset.cpus", "cpuset.mems") if controller == "cpuset" else ():
        (group / setting).write_text((group.parent / setting).read_text())
    try:
        yield group
    finally:
        deadline_s = time.monotonic() + 30
        while group.exists() and time.monotonic() < deadline_s:
            for folder, _, _ in os.walk(group, topdown=False):
                with contextlib.suppress(OSError):  # its processes are still dying
                    Path(folder).rmdir()
            time.sleep(0.05)
