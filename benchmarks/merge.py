"""python -m benchmarks.merge

Merges synthetic records of a 70B model's 723 tensors, sharded over half of the ranks with two replicas each.
Needs 10 GB of disk. Exits 1 if the time for each rank doubles, the merge takes 1 GiB, or scratch files pile up.
"""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.rank_files import Rank
from orchestrator.record import files
from orchestrator.record.merge import Merge
from orchestrator.worker.probe.sketch import BUCKETS

NAMES = [f"layers.{number // 9}.part_{number % 9}.weight" for number in range(723)]
# Ranks and steps. The last row shows that the scratch files do not grow with the steps.
CASES = ((8, 3), (64, 3), (512, 3), (8, 60))


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def measure(world_size: int, steps: int) -> tuple[float, int, int]:
    """The seconds for a step, the process's peak memory, and the most bytes that scratch held between two steps."""
    torch.set_num_threads(1)
    sketch = torch.randn(len(NAMES), BUCKETS, dtype=torch.float64)
    with tempfile.TemporaryDirectory(prefix="twinrun-merge-") as name:
        folder, shards = Path(name), world_size // 2
        ranks = [Rank(folder, number, NAMES, number % shards, shards) for number in range(world_size)]
        for rank in ranks:
            rank.write(0, rank.start(sketch))
        merge, seconds, scratch = Merge(folder, world_size, 1), [], 0
        for step in range(1, steps + 1):
            for rank in ranks:
                rank.write(step, rank.step(sketch, sketch * (1 + step / 100), [rank.number], sketch[0]))
            scratch = max(scratch, _size(folder / files.SCRATCH))
            began = time.perf_counter()
            merge.advance(step)
            seconds.append(time.perf_counter() - began)
        merge.finish(steps, saved=False)
    return min(seconds[1:]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, scratch


def main() -> int:
    print("| ranks | steps | a step | for each rank, against 8 ranks | peak memory, with torch | scratch files |")
    print("|---|---|---|---|---|---|")
    found = {}
    for world_size, steps in CASES:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # a process each, for its own peak
            seconds, memory, scratch = pool.apply(measure, (world_size, steps))
        found[world_size, steps] = seconds / world_size, memory, scratch
        ratio = seconds / world_size / found[CASES[0]][0]
        sizes = f"{memory / 2**20:,.0f} MiB | {scratch / 2**20:,.0f} MiB"
        print(f"| {world_size} | {steps} | {seconds:.2f} s | {ratio:.2f}x | {sizes} |", flush=True)
    linear = found[CASES[2]][0] < 2 * found[CASES[0]][0]
    small = all(memory < 2**30 for _, memory, _ in found.values())
    bounded = found[CASES[3]][2] < 1.01 * found[CASES[0]][2]
    return 0 if linear and small and bounded else 1


if __name__ == "__main__":
    raise SystemExit(main())
