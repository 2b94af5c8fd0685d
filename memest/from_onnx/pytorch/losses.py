"""The losses, as torch.nn.functional computes them."""

from __future__ import annotations

from memest.errors import OptionError
from memest.from_onnx.pytorch.autograd import record
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.methods import cast, pass_through, pointwise, reshape, to_full_precision
from memest.from_onnx.pytorch.ops.activations import normalised_exponentials
from memest.from_onnx.pytorch.ops.reductions import summed
from memest.from_onnx.pytorch.ops.views import into_zeros
from memest.kernels.layout import dense, size_of
from memest.notes import Note, Setting


def compute_loss(outputs: list[Tensor], kind: str) -> Tensor | None:
    """`kind` on the first output that has a gradient, plus the mean of any others."""
    trained = [y for y in outputs if y.edge]
    if not trained:
        return None
    terms = [LOSSES[kind](trained[0]), *map(_mean, trained[1:])]
    return terms[0] if len(terms) == 1 else record(pointwise(terms[0]), terms, pass_through)


def _mean(y: Tensor) -> Tensor:
    return summed(y, tuple(range(len(y.shape))), (), mean=True)


def _cross_entropy(y: Tensor) -> Tensor:
    """Classes are on the last axis of a sequence, and on axis 1 otherwise."""
    logits = reshape(y, (y.shape[0] * y.shape[1], y.shape[2])) if len(y.shape) == 3 else y
    labels = y.device.empty(dense((*logits.shape[:1], *logits.shape[2:]), "int64"), "inputs")
    # Autocast leaves log_softmax in low precision here, and raises its result for nll_loss.
    log_probabilities = to_full_precision(normalised_exponentials(logits, y.dtype, log=True))
    loss = y.new(dense((), log_probabilities.dtype))
    return record(loss, (log_probabilities,), into_zeros, saved=(log_probabilities, labels))


def _causal_language_model(y: Tensor) -> Tensor:
    """transformers' ForCausalLMLoss: the logits are raised to fp32, and the labels are padded and then shifted."""
    if len(y.shape) != 3:
        raise OptionError(
            Note(
                "{} needs logits of the shape batch x tokens x vocabulary, but the output has {} axes. "
                "Export the model with its language-model head, or choose another {}.",
                Setting("loss", "causal-lm"),
                len(y.shape),
                Setting("loss"),
            )
        )
    logits = cast(y, "float32")
    padded_labels = y.device.empty(dense((y.shape[0], y.shape[1] + 1), "int64"), "inputs")
    loss = _cross_entropy(logits)
    del padded_labels
    return loss


def _mean_squared_error(y: Tensor) -> Tensor:
    """The result is reduced in place, so it keeps the storage of the elementwise errors."""
    y = to_full_precision(y)
    y.device.keep("target", size_of(y.layout), "inputs")
    return record(Tensor(pointwise(y).storage, dense((), y.dtype)), (y,), into_zeros, saved=(y,))


LOSSES = {
    "mean": _mean,
    "cross-entropy": _cross_entropy,
    "mse": _mean_squared_error,
    "causal-lm": _causal_language_model,
}
