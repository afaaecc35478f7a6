"""Runs a job's runs in turn with `srun`, and writes how each ended.

It writes nothing for a run that SLURM itself stopped. The driver learns of that from the job's state.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from orchestrator.config.schema import LauncherConfig
from orchestrator.launchers.faults import exits_in_log, find_fault
from orchestrator.launchers.slurm import job_files
from orchestrator.launchers.slurm.node import refusal_in
from orchestrator.launchers.watch import Watch
from orchestrator.plan.stored import load_plan
from orchestrator.record import files
from orchestrator.record.run import BadRecord, Fault

_STEP_CANCELLED = re.compile(r"\*\*\* (STEP|JOB) .* CANCELLED AT|[Nn]ode failure")
_SLURMS_OWN_REASON = re.compile(r"DUE TO (TIME LIMIT|PREEMPTION|NODE FAILURE|JOB REQUEUE)")
_TASK_FAILED = re.compile(r"tasks? [\d,-]+: Exited with exit code")
_OUT_OF_MEMORY = re.compile(r"oom.kill|Out Of Memory|exceeded memory limit", re.IGNORECASE)
_SETTLE = 1.0  # seconds for SLURM's own signal to arrive, if it was SLURM that ended the step


class JobEnding(Exception):
    """SLURM is taking the allocation away."""


def stopped_by_slurm(log: str) -> bool:
    """Whether SLURM ended a step from outside. srun also cancels a step itself, once one of its tasks has failed."""
    if _SLURMS_OWN_REASON.search(log):
        return True
    if "DUE TO TASK FAILURE" in log:  # from SLURM 25.05 on
        return False
    cancelled, failed = _STEP_CANCELLED.search(log), _TASK_FAILED.search(log)
    return cancelled is not None and (failed is None or cancelled.start() < failed.start())


def _allocated_cpus() -> int:
    """The fewest on any node of this job, from a list such as `8(x2),4`; 0 outside a job."""
    return min(map(int, re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))), default=0)


def _step_environment() -> dict[str, str]:
    """This process's own, without the binding to CPUs of a step that it may be in."""
    return {name: value for name, value in os.environ.items() if not name.startswith("SLURM_CPU_BIND")}


class Head:
    def __init__(self, output: Path, settings: LauncherConfig) -> None:
        self._output, self._settings = output, settings

    def _srun(self, folder: Path, attempt: Path, task: job_files.Task) -> list[str]:
        options = [f"--nodes={task.nodes}", f"--ntasks={task.nodes}", "--ntasks-per-node=1", "--kill-on-bad-exit=1"]
        cpus = task.cpus
        if self._settings.in_allocation:
            options.append("--overlap")  # the shell of `srun --pty` is a step too, and holds the whole allocation
            cpus = min(cpus, _allocated_cpus() or cpus)
        return [
            *("srun", *options, f"--cpus-per-task={cpus}", "--export=ALL", *self._settings.srun_args),
            *(sys.executable, str(self._output / job_files.CODE / "slurm_role.py"), "node"),
            *(str(folder), str(attempt), str(self._settings.file_timeout)),
        ]

    def _failure(self, attempt: Path, task: job_files.Task) -> Fault:
        time.sleep(_SETTLE)
        log = files.tail(attempt / files.LAUNCHER_LOG)
        if refusal := refusal_in(log):
            return refusal
        if _OUT_OF_MEMORY.search(log):
            return Fault(
                "out_of_memory", "SLURM killed it for exceeding its memory. Raise launcher.mem", files.LAUNCHER_LOG
            )
        if stopped_by_slurm(log):
            raise JobEnding
        return find_fault(attempt, task.world_size, exits_in_log(log), killed_for_memory=False)

    def _attempt(self, folder: Path, attempt: Path, task: job_files.Task) -> job_files.Ending:
        (attempt / files.LOGS).mkdir(parents=True)
        watch, fault = Watch(attempt, self._settings), None
        with (attempt / files.LAUNCHER_LOG).open("ab") as log:
            step = subprocess.Popen(
                self._srun(folder, attempt, task),
                env=_step_environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            while step.poll() is None and not (fault := watch.overdue()):
                time.sleep(0.2)
                watch.look()
        finally:
            step.terminate()
            if not job_files.wait_for(lambda: step.poll() is not None, 60):
                step.kill()
        if fault is None and step.returncode:
            fault = self._failure(attempt, task)
        elif fault is None:
            visible = job_files.record_visible(folder)
            job_files.wait_for(lambda: visible(attempt), self._settings.file_timeout)
        return job_files.Ending(fault, watch.seconds)

    def _run(self, folder: Path) -> None:
        """Each attempt has a folder of its own, so a rank left over from another cannot write into its record."""
        try:
            task, retries = job_files.read_task(folder), self._settings.retries
        except BadRecord as error:
            return job_files.write_ending(folder, job_files.Ending(Fault("bad_record", str(error))))
        if task.after and (before := job_files.read_ending(self._output / task.after)) and before.fault:
            return  # the driver reports it with its predecessor's fault
        while (number := len(job_files.attempts(folder)) + 1) <= retries + 1:
            attempt = folder / job_files.ATTEMPTS / str(number)
            ending = self._attempt(folder, attempt, task)
            if not (ending.fault and ending.fault.kind == "port_taken" and number <= retries):
                for name in (files.LOGS, files.SCRATCH, files.SCRIPT_OUTPUT, files.PROBE):
                    shutil.rmtree(folder / name, ignore_errors=True)
                    if (attempt / name).exists():
                        (attempt / name).rename(folder / name)
                return job_files.write_ending(folder, ending)
        message = f"it was interrupted {retries + 1} times, and launcher.retries={retries}"
        return job_files.write_ending(folder, job_files.Ending(Fault("preempted", message, job_files.ATTEMPTS)))

    def run(self, folders: list[str]) -> None:
        for name in folders:
            # Decided before a requeue, or cancelled while this job waited.
            if not (job_files.read_ending(self._output / name) or (self._output / job_files.CANCELLED).exists()):
                self._run(self._output / name)


def run_head(output: Path, batch: str) -> int:
    tasks = files.read_json(output / job_files.HOME / f"{batch}.json")
    try:
        Head(output, load_plan(output)[0].launcher).run(tasks[int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))])
    except JobEnding:
        time.sleep(10)  # so that the job gets the state that SLURM is giving it
        return 1
    return 0
