"""Teacher forcing, sampling, beam search and rollouts over any step; CTC and transducers."""

from jax_rnn.decoding._beam import BeamResult, BeamTrace, beam_search
from jax_rnn.decoding._ctc import CTCResult, ctc_beam_search, ctc_greedy
from jax_rnn.decoding._forcing import ForcedResult, ScheduledResult, scheduled_sample, teacher_force
from jax_rnn.decoding._generate import DecodeResult, greedy, sample
from jax_rnn.decoding._loss import sequence_loss
from jax_rnn.decoding._rollout import RolloutResult, rollout
from jax_rnn.decoding._scores import Candidates, penalized_score
from jax_rnn.decoding._transducer_greedy import TransducerResult, transducer_greedy
from jax_rnn.decoding._transducer_loss import transducer_loss
from jax_rnn.decoding._tree import gather_tree

__all__ = [
    "BeamResult",
    "BeamTrace",
    "CTCResult",
    "Candidates",
    "DecodeResult",
    "ForcedResult",
    "RolloutResult",
    "ScheduledResult",
    "TransducerResult",
    "beam_search",
    "ctc_beam_search",
    "ctc_greedy",
    "gather_tree",
    "greedy",
    "penalized_score",
    "rollout",
    "sample",
    "scheduled_sample",
    "sequence_loss",
    "teacher_force",
    "transducer_greedy",
    "transducer_loss",
]
