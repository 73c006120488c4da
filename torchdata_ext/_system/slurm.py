"""What Slurm's environment variables say about this node. Each function returns 0 where they say nothing."""

import os
import re

# The step's own layout comes first. The other two may describe the whole job, or only what it asked for.
_TASK_COUNTS = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE")
_REPEATED_COUNT = re.compile(r"(\d+)(?:\(x(\d+)\))?")


def cpus_on_node() -> int:
    """Return the number of CPUs that the tasks on this node have together."""
    return _number("SLURM_CPUS_ON_NODE")


def ranks_on_node(world_size: int) -> int:
    """Return this node's number of ranks. In a world larger than the step, each task has started several."""
    # A batch script is given the job's task counts too, but it runs as one process until it calls srun.
    in_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    for name in _TASK_COUNTS[:1] if in_batch_script else _TASK_COUNTS:
        if counts := _expand(os.environ.get(name, "")):
            node = _number("SLURM_NODEID")
            tasks = counts[node] if node < len(counts) else max(counts)
            return tasks * max(1, world_size // (_number("SLURM_STEP_NUM_TASKS") or world_size))
    return 0


def _expand(text: str) -> list[int]:
    """Turn ``4(x2),3`` into ``[4, 4, 3]``, and text of any other form into an empty list."""
    counts = []
    for part in text.split(","):
        match = _REPEATED_COUNT.fullmatch(part.strip())
        if match is None:
            return []
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0
