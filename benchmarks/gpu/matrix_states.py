"""Checks and times `"chunked"` on a GPU, beside the scan and flash-linear-attention."""

import argparse
import concurrent.futures
import functools
import importlib
import sys
from typing import Any

import jax

from benchmarks import timing
from benchmarks.contestant import jax_runner
from benchmarks.matrix_cases import Case, difference, of_every_kind, ours, own_scan, torch_runner

TOLERANCE = 1e-2  # Of each gradient's largest element. A GPU's default products have 10 bits.
# By whether there is a `beta`, and whether each key has a decay.
PEERS = {
    (True, False): "gated_delta_rule",
    (True, True): "kda",
    (False, False): "simple_gla",
    (False, True): "gla",
}


def by_fla(family: str, query: Any, key: Any, value: Any, log_decay: Any, **beta: Any) -> Any:
    """Its Triton kernels, which are made for bfloat16 vectors."""
    chunk = getattr(importlib.import_module(f"fla.ops.{family}"), f"chunk_{family}")
    vectors = (vector.bfloat16() for vector in (query, key, value))
    return chunk(*vectors, g=log_decay, **beta, scale=1.0)[0]


def peer_runner(case: Case) -> timing.Run | None:
    """None, with the reason printed, unless flash-linear-attention runs here."""
    function = functools.partial(by_fla, PEERS[case.has_beta, case.decays_each_key])
    try:
        run = torch_runner(function, case.draw(), gradient=True, device="cuda")
        run()
    except Exception as error:  # It is optional, and needs PyTorch and Triton to fit the card.
        say_once(f"Without flash-linear-attention: {error!r:.200}")
        return None
    return run


@functools.cache
def say_once(text: str) -> None:
    print(text)


def compare(case: Case, peer: timing.Run | None) -> bool:
    """Prints one row, and returns whether our gradient agrees with the exact scan's."""
    arrays = case.draw()

    def exact_scan(arrays: Any) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return own_scan(arrays)

    ways = {"scan": exact_scan, "chunked": ours("chunked")}
    runs = {name: jax_runner(way, arrays, gradient=True) for name, way in ways.items()}
    with concurrent.futures.ThreadPoolExecutor(len(runs)) as pool:  # Compiles them side by side.
        expected, got = pool.map(lambda run: jax.device_get(run()), runs.values())
    error = difference(got, expected)
    times = timing.race(runs | ({"peer": peer} if peer else {}), rounds=3)
    of_peer = [times["peer"], difference(peer(), expected)] if peer else ["", ""]
    ratio = times["scan"] / times["chunked"]
    timing.print_row([case, times["scan"], times["chunked"], ratio, error, *of_peer])
    if not error <= TOLERANCE:
        print(f"FAILED: {case}: the chunked gradient differs from the scan's by {error:.1e}")
    return error <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="shrink the cases, to try the program")
    is_tiny = parser.parse_args().tiny
    cases = [Case(2, 3, 2, 4)] if is_tiny else of_every_kind(4, 2048, 8, 64)
    peers = list(map(peer_runner, cases))
    columns = ("Scan", "Chunked", "Scan / chunked", "Difference", "FLA, bfloat16", "Its difference")
    title = "The gradient of `matrix_scan` in float32, in milliseconds:"
    timing.print_header(title, "Rows, steps, heads, width, rule, decay", *columns)
    return sum(not compare(case, peer) for case, peer in zip(cases, peers, strict=True))


if __name__ == "__main__":
    sys.exit(main())
