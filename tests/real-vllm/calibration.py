"""Checks that the simulator, with an engine's profile, predicts its mean first token.

Each trace goes through Warmpath to the real engine with `warmpath bench`, and through
`warmpath simulate`. The calibration has seen neither.
"""

import argparse
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

TOLERANCE = 0.15
REQUESTS = 70
# No multiple of the engine's block. Simulated turns would otherwise end exactly on a block, which
# real ones never do after a chat template, and so be spared the prefill of a partial one.
BLOCK = 125
# The share of the engine's time that goes to prefill.
LOAD = 0.35

# The hash ids, the length, and the tokens that no earlier prompt has.
Prompt = tuple[list[int], int, int]

rng = random.Random(1)
# The ids differ in each run, so that the engine has none of the text cached.
new_ids = itertools.count(random.SystemRandom().randrange(1 << 40))


def blocks(count: int) -> list[int]:
    return list(itertools.islice(new_ids, count))


def questions() -> Iterator[Prompt]:
    """Prompts with nothing in common."""
    for _ in range(REQUESTS):
        length = rng.randint(100, 600)
        yield blocks(-(-length // BLOCK)), length, length


def conversations() -> Iterator[Prompt]:
    """Ten conversations that share a system prompt, and grow with each turn."""
    system_prompt = blocks(2)
    histories = [list(system_prompt) for _ in range(10)]
    for history in itertools.islice(itertools.cycle(histories), REQUESTS):
        added = rng.randint(1, 2)
        history += blocks(added)
        yield list(history), len(history) * BLOCK, added * BLOCK


def write_trace(prompts: list[Prompt], prefill_us: float, file: IO[str]) -> None:
    """Poisson arrivals, at a rate that suits the engine's speed."""
    uncached = sum(tokens for *_, tokens in prompts) / len(prompts)
    interval_ms = uncached * prefill_us / 1000 / LOAD
    timestamp = 0.0
    for ids, length, _ in prompts:
        timestamp += rng.expovariate(1 / interval_ms)
        lengths = {"input_length": length, "output_length": rng.randint(8, 32)}
        print(json.dumps({"timestamp": timestamp, "hash_ids": ids, **lengths}), file=file)
    file.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("proxy")
    parser.add_argument("--warmpath", required=True)
    parser.add_argument("--profile", required=True, type=Path)
    args = parser.parse_args()
    [prefill_us] = re.findall(r"per_prefill_token_us: (.+)", args.profile.read_text())

    def report(*command: str, trace: IO[str]) -> Any:
        flags = ["--trace", trace.name, "--trace-block-size", str(BLOCK), "--json", "-"]
        return json.loads(subprocess.check_output([args.warmpath, *command, *flags]))

    missed = []
    for workload in questions, conversations:
        with tempfile.NamedTemporaryFile("w") as trace:
            write_trace(list(workload()), float(prefill_us), trace)
            real = report("bench", "--url", args.proxy, "--quiet", trace=trace)
            columns = report("simulate", "-n", "1", "--profile", args.profile, trace=trace)
        simulated = columns["warmpath"]
        print(workload.__name__)
        assert not real["errors"] and not simulated["errors"], (real, simulated)
        for figure in "first_token", "end_to_end":
            got, wanted = simulated[figure]["mean"], real[figure]["mean"]
            error = got / wanted - 1
            print(f"  mean {figure}: {wanted:.3f} s real, {got:.3f} s simulated, {error:+.1%}")
            if figure == "first_token" and abs(error) > TOLERANCE:
                missed.append(workload.__name__)
        for figure in "prompt_tokens", "hit_rate":
            print(f"  {figure}: {real[figure]:g} real, {simulated[figure]:g} simulated")
    if missed:
        sys.exit(f"The simulated mean first token is more than {TOLERANCE:.0%} off for {missed}")


if __name__ == "__main__":
    main()
