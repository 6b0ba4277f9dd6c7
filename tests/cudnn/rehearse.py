"""Runs a program meant for a GPU on the CPU: `python -m cudnn.rehearse PROGRAM ARGUMENTS`."""

import runpy
import sys

from cuda_kernel import simulation
from cudnn import stand_in
from jax.experimental import rnn

from jax_rnn._backends import cpu, cuda, cudnn


def _lstm_in_plain_jax(x, h, c, weights, lengths, input_size, hidden, layers, dropout, both):
    unpacked = rnn.unpack_lstm_weights(weights, input_size, hidden, layers, both)
    return rnn.lstm_ref(x, h, c, *unpacked, lengths, input_size, hidden, layers, dropout, both)


if __name__ == "__main__":
    cpu.KERNEL = cudnn.KERNEL = stand_in.new_kernel(self_check=True)  # The default, as on a GPU.
    cuda.Persistent.runtime = simulation.HostRuntime()
    cuda.EMITTER = simulation.new_emitter(cuda.Persistent.runtime, self_check=True)
    rnn.lstm = _lstm_in_plain_jax
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
