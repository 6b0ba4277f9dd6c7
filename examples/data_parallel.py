"""Data-parallel training: every device runs the kernel on its own rows of each batch.

The model learns the adding problem: to add the two marked numbers of a ragged sequence. Nothing in
the training step mentions devices. Sharding the batch is enough.

    python examples/data_parallel.py              # on this process's devices
    python examples/data_parallel.py --spawn 2    # as two processes on this machine
    python examples/data_parallel.py --coordinator HOST:PORT --processes N --rank R   # on a cluster
"""

import argparse
import socket
import subprocess
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, PartitionSpec

import jax_rnn

SPEC = jax_rnn.GRUSpec(input_size=2, hidden_size=64)
BATCH, STEPS = 192, 30


def draw_batch(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Inputs, lengths and targets."""
    lengths = rng.integers(4, STEPS + 1, BATCH, dtype=np.int32)
    numbers = rng.random((BATCH, STEPS), np.float32)
    marks = np.zeros_like(numbers)
    marks[np.arange(BATCH), rng.integers(lengths // 2)] = 1
    marks[np.arange(BATCH), rng.integers(lengths // 2, lengths)] = 1
    return np.stack([numbers, marks], axis=-1), lengths, (numbers * marks).sum(axis=1)


def loss_of(params: Any, inputs: jax.Array, lengths: jax.Array, targets: jax.Array) -> jax.Array:
    (h,), _ = jax_rnn.rnn(SPEC, params["rnn"], inputs, seq_lengths=lengths)
    return jnp.mean((h @ params["readout"] - targets) ** 2)


def train(steps: int) -> None:
    if BATCH % jax.device_count():
        sys.exit(f"A batch of {BATCH} rows does not divide over {jax.device_count()} devices.")
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), axis_types=(AxisType.Auto,))

    def place(tree: Any, *axes: str) -> Any:
        """Every process makes the same arrays, and keeps the parts that its devices hold."""
        sharding = jax.NamedSharding(mesh, PartitionSpec(*axes))
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, sharding, np.asarray(a).__getitem__),
            tree,
        )

    def report(line: str) -> None:
        if jax.process_index() == 0:
            print(line, flush=True)

    optimizer = optax.adam(1e-2)

    @jax.jit
    def update(params: Any, state: Any, batch: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(params, *batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    first: Any = {
        "rnn": jax_rnn.init(jax.random.key(0), SPEC),
        "readout": jnp.zeros(SPEC.hidden_size),
    }
    params, state = place((first, optimizer.init(first)))
    rng = np.random.default_rng(0)
    report(f"{jax.device_count()} devices in {jax.process_count()} processes")
    report(jax_rnn.explain(SPEC, first["rnn"], draw_batch(rng)[0]))
    for step in range(steps):
        params, state, loss = update(params, state, place(draw_batch(rng), "rows"))
        loss = float(loss)  # Waiting keeps the processes in step.
        if step % 50 == 0 or step == steps - 1:
            report(f"step {step}: loss {loss:.6f}")
    report("Always answering 1 would score 0.167.")


def spawn(processes: int, steps: int) -> int:
    """Runs this script several times, joined over loopback. Returns the exit status."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, f"--steps={steps}", f"--coordinator={address}"]
    command.append(f"--processes={processes}")
    children = [subprocess.Popen([*command, f"--rank={rank}"]) for rank in range(processes)]
    try:
        # If one fails, the others would wait for it.
        while None in (statuses := [child.poll() for child in children]) and not any(statuses):
            time.sleep(0.1)
        return int(any(statuses))
    finally:
        for child in children:
            child.kill()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--spawn", type=int, metavar="N", help="start N processes on this machine")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where rank 0 listens")
    parser.add_argument("--processes", type=int, metavar="N")
    parser.add_argument("--rank", type=int, metavar="R")
    options = parser.parse_args()
    if options.spawn is not None:
        if options.spawn < 1:
            parser.error("--spawn must be at least 1")
        sys.exit(spawn(options.spawn, options.steps))
    if options.coordinator:
        address = options.coordinator
        jax.distributed.initialize(
            address, options.processes, options.rank, coordinator_bind_address=address
        )
    train(options.steps)


if __name__ == "__main__":
    main()
