"""Questions to Slurm's commands. None needs the accounting database."""

import re
import subprocess
from dataclasses import dataclass

from suite.errors import RunError


def ask(*command: str, timeout: float = 60) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"cannot run {command[0]}: {error}") from None
    if done.returncode:
        raise RunError(f"{' '.join(command)} failed: {done.stderr.strip()}")
    return done.stdout


def count_gpus(gres: str, gpu_type: str | None = None) -> int:
    """In a text such as `gpu:h100:4(S:0-1),shard:8`."""
    entries = re.findall(r"(?:^|[,/])gpu(?::([^:,]*[^\d:,][^:,]*|\d+(?=:)))?:(\d+)", re.sub(r"\([^)]*\)", "", gres))
    return sum(int(count) for kind, count in entries if gpu_type in (None, kind))


@dataclass(frozen=True)
class NodeShape:
    cpus: int
    megabytes: int
    gpus: int  # of the type asked for
    all_gpus: int


def node_shape(partition: str | None, gpu_type: str | None) -> NodeShape | None:
    """The smallest of the partition's nodes that have the most such GPUs; None if Slurm does not say."""
    try:
        listing = ask("sinfo", "--noheader", "--exact", "--format=%P|%c|%m|%G", timeout=10)
    except RunError:
        return None
    shapes = []
    for name, cpus, megabytes, gres in (line.split("|") for line in listing.splitlines() if line.count("|") == 3):
        if name.rstrip("*") in partition.split(",") if partition else name.endswith("*"):
            sizes = int(cpus.rstrip("+")), int(megabytes.rstrip("+"))
            shapes.append(NodeShape(*sizes, count_gpus(gres, gpu_type), count_gpus(gres)))
    return min(shapes, key=lambda shape: (-shape.gpus, shape.cpus, shape.megabytes), default=None)


@dataclass(frozen=True)
class Node:
    """What a job holds on one node."""

    name: str
    cpus: int
    gpus: int


def job_components(job_id: str) -> list[list[Node]]:
    components: dict[int, list[Node]] = {}
    for record in re.split(r"^(?=JobId=)", ask("scontrol", "--details", "show", "job", job_id), flags=re.MULTILINE)[1:]:
        if not re.search(rf"\b(Het)?JobId={re.escape(job_id)}\b", record.partition("\n")[0].partition("JobName=")[0]):
            continue  # another task of the same job array
        offset = re.search(r"\bHetJobOffset=(\d+)", record)
        nodes = components[int(offset[1]) if offset else 0] = []
        for names, cpu_ids, gres in re.findall(
            r"^\s+Nodes=(\S+) CPU_IDs=(\S+) Mem=\S+ GRES=(\S*)", record, re.MULTILINE
        ):
            spans = [[int(end) for end in span.split("-")] for span in cpu_ids.split(",")]
            cpus = sum(span[-1] - span[0] + 1 for span in spans)
            nodes += [
                Node(name, cpus, count_gpus(gres)) for name in ask("scontrol", "show", "hostnames", names).split()
            ]
    return [components[offset] for offset in sorted(components)]


def node_address(name: str) -> str:
    found = re.search(r"\bNodeAddr=(\S+)", ask("scontrol", "show", "node", name))
    return found[1] if found else name


def job_states(job_id: str) -> list[str]:
    """One per component; none once Slurm has forgotten the job."""
    try:
        return ask("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job_id}").split()
    except RunError as error:
        if "Invalid job id" in str(error):
            return []
        raise
