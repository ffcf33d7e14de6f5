#!/usr/bin/python3
"""Measures `rdma-health explain` on 100 MB and 1 GB of log, and beside ripgrep.

It needs `rg`. See docs/performance.md.
"""

import json
import statistics
import sys
import tempfile

from measure import BINARY, CHECKOUT, Run, judge, run

BLOCK_BYTES = 10**7
CHATTER = "\x1b[32m[rank17] step 4200 loss=0.6931 lr=3.0e-4 throughput=18250 tokens/s\x1b[0m\r\n"
# A few words that an admin would search a log for.
RIPGREP = ["rg", "--count", "--fixed-strings", "-e", "NCCL WARN", "-e", "ibv_", "-e", "UCX  ERROR"]


def nccl_info(rank: int) -> str:
    """The start-up of a healthy rank, in which `explain` reads most lines."""
    lines = [
        f"Bootstrap: Using eth0:10.0.{rank // 2048}.{rank // 8 % 256}<0>",
        "NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB eth0:10.0.0.1<0>",
        "Using network IB",
        f"comm 0x55d0c0de1000 rank {rank} nRanks 4096 nNodes 512 localRanks 8 localRank 0 MNNVL 0",
    ]
    for channel in range(16):
        link = f"Channel {channel:02}/0 : {rank}[0] -> {rank + 8}[0]"
        lines += [f"{link} via P2P/CUMEM", f"{link} [send] via NET/IB/0/GDRDMA"]
        lines += [f"{link} [receive] via NET/IB/0/GDRDMA"]
    return "".join(f"n{rank // 8:03}:41233:41390 [0] NCCL INFO {line}\n" for line in lines)


def progress_bar(step: int) -> str:
    bar = ("█" * (step // 30)).ljust(34)
    return f"\r{step // 10:3}%|{bar}| {step}/1000 [01:20<12:00,  4.80it/s]"


def healthy_logs() -> dict[str, str]:
    step = "2026-01-31 10:00:00 | epoch 3 | iteration {}/500000 | lm loss: 2.{} | grad norm: 0.8\n"
    return {
        "a job's output in colour": CHATTER,
        "a job's plain output": "".join(step.format(it, it * 7919) for it in range(1000)),
        "short lines": "".join(f"step {it} loss 0.{it * 7919 % 9973}\n" for it in range(60000)),
        "a progress bar": "".join(map(progress_bar, range(1000))),
        "NCCL's INFO lines": "".join(map(nccl_info, range(4096))),
    }


def beside_ripgrep(kind: str, text: str) -> bool:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="") as file:
        file.write(text * (30 * BLOCK_BYTES // len(text.encode())))
        file.flush()
        pairs = [
            (run([BINARY, "explain", "--json", file.name]), run([*RIPGREP, file.name]))
            for _ in range(9)
        ]
    if json.loads(pairs[0][0].output)["matches"]:
        sys.exit(f"a fault was found in {kind}")
    ratio = statistics.median(ours.cpu_seconds / theirs.cpu_seconds for ours, theirs in pairs)
    return judge(f"CPU time over ripgrep's, on {kind}", ratio, at_most=12)


def blocks() -> dict[str, bytes]:
    """10 MB of each kind of log."""
    lines = (CHECKOUT / "examples/c3/job.log").read_text().splitlines(keepends=True)
    error = next(line for line in lines if "ulimit -l" in line)
    errors = [error.replace("n001", f"n{node:04}") for node in range(5000)]
    texts = {
        "a job's output with errors": "".join(line + CHATTER * 100 for line in errors),
        "nothing but errors": "".join(errors),
        "one endless line": error.strip() + "." * BLOCK_BYTES,
    }
    cut = {
        kind: (text * (BLOCK_BYTES // len(text) + 1))[:BLOCK_BYTES] for kind, text in texts.items()
    }
    # A line cut short would run on into the next block's first.
    return {kind: (text[: text.rfind("\n") + 1] or text).encode() for kind, text in cut.items()}


def explain(block: bytes, repeats: int) -> Run:
    with tempfile.NamedTemporaryFile() as file:
        file.write(block)
        file.flush()
        pipeline = 'for _ in $(seq "$1"); do cat "$2"; done | "$0" explain --json'
        done = run(["sh", "-c", pipeline, BINARY, str(repeats), file.name])
    found = sum(match["count"] for match in json.loads(done.output)["matches"])
    if found != repeats * block.count(b"ibv_reg_mr"):
        sys.exit(f"{found} errors found of {repeats * block.count(b'ibv_reg_mr')}")
    return done


def main() -> int:
    met = [beside_ripgrep(kind, text) for kind, text in healthy_logs().items()]
    for kind, block in blocks().items():
        small, large = explain(block, 10), explain(block, 100)
        print(
            f"{kind}: {small.peak_mib:.1f} MiB for 100 MB, {large.peak_mib:.1f} MiB for 1 GB, "
            f"{1000 / large.seconds:.0f} MB/s"
        )
        growth = large.peak_mib / small.peak_mib
        met.append(judge("  memory for 10 times the log", growth, at_most=1.1))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
