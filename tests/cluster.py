"""A real, throw-away SLURM cluster in a network namespace of its own, which has nothing but loopback."""

import contextlib
import os
import pwd
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT, wait_until

PROGRAMS = ("slurmctld", "slurmd", "slurmdbd", "sbatch", "munged", "mariadbd", "ip", "unshare", "nsenter", "setpriv")
NODES = ("n1", "n2")
MAX_ARRAY = 2
USER = pwd.getpwnam("nobody")
AS_USER = "setpriv", f"--reuid={USER.pw_uid}", f"--regid={USER.pw_gid}", "--clear-groups"


def obstacle():
    if os.geteuid():
        return "a SLURM cluster needs root"
    missing = [program for program in PROGRAMS if not shutil.which(program)]
    return f"a SLURM cluster needs {', '.join(missing)}" if missing else None


class Cluster:
    def __init__(self, home, max_array):
        self.home, self._max_array, self._daemons, self.prefix = home, max_array, [], []
        # With no bytecode, every head, node and rank would compile the frozen copy of twinrun again.
        self.env = {"SLURM_CONF": str(home / "slurm.conf"), "PYTHONDONTWRITEBYTECODE": ""}

    def run(self, *command, check=True):
        done = subprocess.run(
            [*self.prefix, *command], env=os.environ | self.env, capture_output=True, text=True, timeout=120
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip() if done.returncode == 0 else ""

    def jobs(self, state=None):
        """The id and the script of each job that has not ended."""
        listing = self.run("squeue", "-h", "-r", "-o", "%i %o", *(["-t", state] if state else []))
        return dict(line.split(" ", 1) for line in listing.splitlines())

    def wait_for_no_job(self):
        wait_until(lambda: not self.jobs(), 120, pause=0.5)

    def cancel_all(self):
        self.run("scancel", "--quiet", "--name=twinrun")
        self.run("scancel", "--quiet", "--user=root")

    def _share_python(self):
        """Lets USER reach Python and twinrun. Where they lie in a private folder, the namespace sees a copy of that
        folder with nothing else in it. The machine's own permissions do not change."""
        private = {}
        for needed in {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT)}:
            if closed := [parent for parent in needed.parents if not parent.stat().st_mode & 0o001]:
                private.setdefault(closed[-1], []).append(needed)
        for number, (closed, needed) in enumerate(private.items()):
            copy = self.home / f"shared-{number}"
            for path in sorted(needed):
                (copy / path.relative_to(closed)).mkdir(parents=True, exist_ok=True)
                self.run("mount", "--bind", path, copy / path.relative_to(closed))
            self.run("mount", "--rbind", copy, closed)

    def _daemon(self, name, *command):
        with (self.home / f"{name}.out").open("w") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
            self._daemons.append(
                subprocess.Popen([*self.prefix, *map(str, command)], env=os.environ | self.env, **options)
            )

    def _write(self, name, settings, more=()):
        (self.home / name).write_text(
            "".join(f"{line}\n" for line in (*(f"{k}={v}" for k, v in settings.items()), *more))
        )

    def _enter_namespace(self):
        (self.home / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()} {' '.join(NODES)}\n")
        # SLURM's name lookups fail while 127.0.0.1 is the only address.
        script = 'ip link set lo up; ip addr add 127.0.0.2/8 dev lo; mount --bind "$0/hosts" /etc/hosts; '
        script += 'touch "$0/ready"; exec sleep infinity'
        self._daemon("namespace", "unshare", "--net", "--mount", "sh", "-ec", script, self.home)
        wait_until((self.home / "ready").exists, 20)
        self.prefix = ["nsenter", "-t", str(self._daemons[0].pid), "--net", "--mount", f"--wdns={self.home}", "--"]

    def _start_munge(self):
        key = self.home / "munge.key"
        key.write_bytes(secrets.token_bytes(128))
        key.chmod(0o600)
        files = {"socket": "munge.sock", "key-file": key.name, "pid-file": "munged.pid", "seed-file": "munge.seed"}
        self._daemon(
            "munged",
            "munged",
            "-F",
            "--origin=127.0.0.1",
            *(f"--{flag}={self.home / name}" for flag, name in files.items()),
        )
        wait_until(lambda: self.run("munge", "-n", "-S", f"{self.home}/munge.sock", check=False), 20)

    def _configure(self, accounting):
        home = self.home
        settings = {
            "ClusterName": "lab",
            "SlurmctldHost": "localhost(127.0.0.1)",
            "SlurmUser": "root",
            "AuthInfo": f"socket={home}/munge.sock,cred_expire=15",  # also how long a requeued job is held
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "StateSaveLocation": home,
            "SlurmdSpoolDir": f"{home}/%n",
            "SlurmctldPidFile": f"{home}/slurmctld.pid",
            "SlurmdPidFile": f"{home}/%n.pid",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "MpiDefault": "none",
            "MailProg": "/bin/true",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,bf_interval=1",
            "MaxArraySize": self._max_array,
            "ReturnToService": 2,
            "KillWait": 3,
            "MessageTimeout": 60,  # other tests may be keeping the machine busy
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "GresTypes": "gpu",
        }
        if accounting:
            settings |= {"AccountingStorageType": "accounting_storage/slurmdbd", "AccountingStorageHost": "127.0.0.1"}
            settings |= {"AccountingStoragePass": f"{home}/munge.sock", "AccountingStorageTRES": "gres/gpu"}
        lines = [
            "PartitionName=main Nodes=ALL Default=YES PriorityTier=1",
            "PartitionName=high Nodes=ALL PriorityTier=2",
            "PartitionName=unlisted Nodes=ALL Hidden=YES DefMemPerCPU=500",
        ]
        for port, node in enumerate(NODES, start=17001):
            lines.append(
                f"NodeName={node} NodeHostname={node} NodeAddr=127.0.0.1 Port={port} CPUs=4 RealMemory=64000 Gres=gpu:2"
            )
            (home / node).mkdir()
        for index in range(2):
            self.run("mknod", f"{home}/gpu{index}", "c", "1", "3")  # /dev/null, as a stand-in
        self._write("slurm.conf", settings, lines)
        self._write("gres.conf", {}, [f"Name=gpu File={home}/gpu[0-1]"])

    def _start_accounting(self):
        home, password = self.home, secrets.token_hex(12)
        database = (
            "--no-defaults",
            "--user=root",
            f"--datadir={home}/db",
            "--innodb-log-file-size=8M",
            "--innodb-flush-log-at-trx-commit=0",
            "--skip-name-resolve",
        )
        self.run("mariadb-install-db", *database, "--skip-test-db")
        self._daemon(
            "mariadbd",
            "mariadbd",
            *database,
            "--bind-address=127.0.0.1",
            f"--socket={home}/db.sock",
            f"--pid-file={home}/db.pid",
        )
        client = "mariadb", "--no-defaults", "-S", f"{home}/db.sock", "-e"
        wait_until(lambda: self.run(*client, "select 1", check=False), 60)
        self.run(
            *client,
            f"grant all on slurm_acct_db.* to slurm@'127.0.0.1' identified by '{password}'",
        )
        settings = {"AuthType": "auth/munge", "AuthInfo": f"socket={home}/munge.sock", "SlurmUser": "root"}
        settings |= {"DbdHost": "localhost", "DbdAddr": "127.0.0.1", "PidFile": f"{home}/slurmdbd.pid"}
        settings |= {"StorageType": "accounting_storage/mysql", "StorageHost": "127.0.0.1", "StorageUser": "slurm"}
        self._write("slurmdbd.conf", settings | {"StoragePass": password})
        (home / "slurmdbd.conf").chmod(0o600)
        self._daemon("slurmdbd", "slurmdbd", "-D")
        wait_until(lambda: self.run("ss", "-Hltn", "sport = :6819"), 60)

    def start(self, accounting):
        self._enter_namespace()
        if not accounting:
            self._share_python()
        self._start_munge()
        self._configure(accounting)
        if accounting:
            self._start_accounting()
        self._daemon("slurmctld", "slurmctld", "-D")
        wait_until(lambda: self.run("ss", "-Hltn", "sport = :6817"), 60)
        for node in NODES:  # each with a host name of its own, as on a real cluster
            self._daemon(node, "unshare", "--uts", "sh", "-ec", f"hostname {node}; exec slurmd -D -N {node}")
        self.wait_until_idle()

    def wait_until_idle(self):
        wait_until(
            lambda: (
                self.run("sinfo", "-h", "-N", "-p", "main", "-o", "%t", check=False).split() == ["idle"] * len(NODES)
            ),
            120,
            pause=0.5,
        )

    def stop(self):
        with contextlib.suppress(AssertionError):
            self.cancel_all()
            wait_until(lambda: not self.jobs(), 20, pause=0.5)
        for daemon in reversed(self._daemons):
            daemon.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                daemon.wait(10)
            daemon.kill()


@contextlib.contextmanager
def running_cluster(*, accounting, max_array=MAX_ARRAY):
    # munged refuses a folder that not everyone may enter, as pytest's are.
    with tempfile.TemporaryDirectory(prefix="twinrun-slurm-") as name:
        Path(name).chmod(0o755)
        cluster = Cluster(Path(name), max_array)
        try:
            cluster.start(accounting)
            yield cluster
        finally:
            cluster.stop()
