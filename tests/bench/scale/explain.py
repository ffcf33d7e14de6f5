#!/usr/bin/python3
"""Measures `rdma-health explain` on 100 MB and 1 GB of log. See docs/performance.md."""

import json
import sys
import tempfile

from measure import BINARY, CHECKOUT, Run, judge, run

BLOCK_BYTES = 10**7
CHATTER = "\x1b[32m[rank17] step 4200 loss=0.6931 lr=3.0e-4 throughput=18250 tokens/s\x1b[0m\r\n"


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
    met = []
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
