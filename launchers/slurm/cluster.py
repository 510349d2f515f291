"""Questions to Slurm's commands. None needs the accounting database."""

import os
import re
import subprocess
from dataclasses import dataclass

from suite.common.errors import RunError

_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# Users set these for their own listings. They would hide jobs, change the format, or make scancel ask or skip.
_PREFERENCES = ("SQUEUE_", "SINFO_", "SCONTROL_", "SCANCEL_", "SLURM_TIME_FORMAT", "SLURM_BITSTR_LEN")


def ask(*command: str, timeout: float = 60) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_PREFERENCES)}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"cannot run {command[0]}: {error}") from None
    if done.returncode:
        raise RunError(f"{' '.join(command)} failed: {done.stderr.strip()}")
    return done.stdout


def describes_a_job(variable: str) -> bool:
    """Such variables of a surrounding job must not reach a new one."""
    return variable.startswith(("SLURM_", "SLURMD_", "SRUN_")) and variable not in _CLUSTER_VARIABLES


def count_gpus(gres: str, gpu_type: str | None = None) -> int:
    """In a text such as `gpu:h100:4(S:0-1),shard:8`."""
    entries = re.findall(r"(?:^|[,/])gpu(?::([^:,]*[^\d:,][^:,]*|\d+(?=:)))?:(\d+)", re.sub(r"\([^)]*\)", "", gres))
    return sum(int(count) for kind, count in entries if gpu_type in (None, kind))


@dataclass(frozen=True)
class Node:
    """What a job holds on one node."""

    name: str
    cpus: int
    gpus: int


def job_components(job_id: str) -> list[list[Node]]:
    try:
        listing = ask("scontrol", "--details", "show", "job", job_id)
    except RunError:  # under PrivateData=nodes it fails, and in Slurm 22.05 it crashes
        listing = ask("scontrol", "show", "job", job_id)
    components: dict[int, list[Node]] = {}
    for record in re.split(r"^(?=JobId=)", listing, flags=re.MULTILINE)[1:]:
        if not re.search(rf"\b(Het)?JobId={re.escape(job_id)}\b", record.partition("\n")[0].partition("JobName=")[0]):
            continue  # another task of the same job array
        offset = re.search(r"\bHetJobOffset=(\d+)", record)
        components[int(offset[1]) if offset else 0] = _granted(record) or _shared_evenly(record)
    return [components[offset] for offset in sorted(components)]


def _granted(record: str) -> list[Node]:
    nodes = []
    for names, cpu_ids, gres in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=(\S+) Mem=\S+ GRES=(\S*)", record, re.MULTILINE):
        spans = [[int(end) for end in span.split("-")] for span in cpu_ids.split(",")]
        cpus = sum(span[-1] - span[0] + 1 for span in spans)
        nodes += [Node(name, cpus, count_gpus(gres)) for name in _hostnames(names)]
    return nodes


def _shared_evenly(record: str) -> list[Node]:
    """From the job's request, for a record without details."""
    fields = dict(re.findall(r"(?:^\s+| )(NodeList|NumCPUs|NumTasks|TresPer\w+)=(\S*)", record, re.MULTILINE))
    if fields.get("NodeList", "") in ("", "(null)"):
        return []
    names = _hostnames(fields["NodeList"])

    def gpus(unit: str) -> int:
        return count_gpus(fields.get(f"TresPer{unit}", "").replace("gres:", "gres/").replace("=", ":"))

    in_all = gpus("Job") or (gpus("Task") and gpus("Task") * int(fields["NumTasks"]))
    return [Node(name, int(fields["NumCPUs"]) // len(names), gpus("Node") or in_all // len(names)) for name in names]


def _hostnames(names: str) -> list[str]:
    return ask("scontrol", "show", "hostnames", names).split()


def node_address(name: str) -> str:
    """Its name, where the site hides its nodes."""
    try:
        found = re.search(r"\bNodeAddr=(\S+)", ask("scontrol", "show", "node", name))
    except RunError:
        return name
    return found[1] if found else name


def named_steps(name: str) -> list[str]:
    """The ids of our live steps of that name. Asking by job would miss those of its later components."""
    listing = ask("squeue", "--noheader", "--all", "--steps", "--format=%i %j", f"--user={os.getuid()}")
    return [step for step, _, named in (line.partition(" ") for line in listing.splitlines()) if named.strip() == name]
