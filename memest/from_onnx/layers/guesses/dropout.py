"""Puts Dropout back where networks customarily have it. An export in eval mode has none."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from memest.from_onnx.graph import RECURRENT
from memest.from_onnx.layers.draft import Draft, other_input
from memest.from_onnx.layers.exact.removed_calls import is_strided_view, removed_calls
from memest.from_onnx.layers.guesses.channel_dropout import feature_map_sites, skips_a_number
from memest.from_onnx.layers.kinds import (
    attention_products,
    is_from_transformers,
    takes_images,
    token_lookups,
    vocabulary_head,
)
from memest.from_onnx.layers.network import ACTIVATIONS, NORMS, VIEWS, Layer
from memest.notes import Note, Setting

_ON = Setting("dropout", True)
_USUAL_RATIO = 0.1
_ACTIVATIONS = ("Relu", "Gelu", "Tanh", "HardSwish", "Silu")

# Maps each layer whose output may be dropped to whether most networks that use dropout have it there.
Sites = dict[Layer, bool]


def restore_dropout(draft: Draft, dropout: bool | None) -> None:
    kept = any(draft.each("Dropout", "RandomUniformLike", "Bernoulli"))
    kept |= any(layer.attributes.get("dropout") for layer in draft.each("Attention", *RECURRENT))
    if dropout is False or kept:
        return
    recorded = _recorded_sites(draft)
    are_all_recorded = any(layer.op in ("Softmax", "Linear", *_ACTIVATIONS) for layer in recorded)
    possible = {} if are_all_recorded else dict(_possible_sites(draft))
    if not (sites := dict.fromkeys(feature_map_sites(draft), False) | possible | recorded):
        return
    if dropout is None and _exported_for_training(draft):
        draft.assume(
            "The file was exported in training mode and has no Dropout, so none is counted. {} adds it.",
            _ON,
            size=sum(draft.output_sizes(sites)),
        )
        return
    dropped = list(sites)
    if dropout is None:
        dropped = [layer for layer in sites if sites[layer]] if _usually_has_dropout(draft) else []
        choice = Note("It is assumed after {} layers; {} removes it", len(dropped), Setting("dropout", False))
        choice = choice if dropped else Note("None is assumed; {} adds it", _ON)
        draft.assume(
            "An export in eval mode leaves Dropout out. {}.",
            choice,
            size=sum(draft.output_sizes(dropped or sites)),
            guess="dropout",
        )
    for layer in draft.each("Attention") if dropped else ():
        layer.attributes = {**layer.attributes, "dropout": _USUAL_RATIO}
    for layer in dropped:
        whole = draft.add_tensor(layer.outputs[0], "before_dropout")
        drop = Layer(f"{layer.name}_dropout", "Dropout", (whole,), layer.outputs, {"ratio": _USUAL_RATIO})
        drop.scope = (*layer.scope[:-1], f"{layer.module}_dropout") if layer.scope else ()
        draft.replace(layer, replace(layer, outputs=(whole,)), drop)


def _exported_for_training(draft: Draft) -> bool:
    """BatchNorm records the mode. Without one, the sign is that TorchScript left a weight's Transpose unfolded."""
    graph = draft.network.graph
    return graph.producer == "pytorch" and any(
        node.attributes.get("training_mode")
        or (node.op == "Transpose" and not node.metadata and node.inputs[0].endswith(".weight"))
        for node in graph.nodes
    )


def _usually_has_dropout(draft: Draft) -> bool:
    """Transformers of text or sound do, and those of images don't.

    The newer language models don't either. They have no ReLU, and either no biases or no position embeddings.
    """
    if takes_images(draft) or not any(draft.each("Attention", "Softmax")):
        return False
    if any(not draft.next(relu, "Pow", "Square") for relu in draft.each("Relu")):
        return True
    if len(token_lookups(draft)) > 1 and any(draft.each("RMSNorm")):  # an encoder and a decoder, as in T5
        return True
    has_biases = any(layer.inputs[2] for layer in list(draft.each("Linear"))[:-1])
    if not has_biases or not any(draft.each("LayerNorm")):
        return False
    return not vocabulary_head(draft) or any(_gets_positions(draft, lookup) for lookup in token_lookups(draft))


def _gets_positions(draft: Draft, lookup: Layer) -> bool:
    """Whether something is added to the embeddings before any layer reads them."""
    embeddings = (draft.next(lookup, "Mul", "Linear") or lookup).outputs[0]
    return all(reader.op == "Add" for reader in draft.readers(embeddings))


def _recorded_sites(draft: Draft) -> Sites:
    """torch.export 2.11 leaves a clone in place of each Dropout. Its ratio is lost, and may have been 0.

    Later releases leave nothing, so there every clone is a call of `.contiguous()`.
    """
    sites: Sites = {}
    for reader in draft.network.layers:
        if "%clone" not in reader.recorded_call or reader.origin == "_unsafe_view":
            continue
        for name, call in removed_calls(draft, reader).items():
            maker, source = draft.maker(name), draft.maker_before(name, *VIEWS)
            into_residual = reader.op == "Add" and not takes_images(draft) and source and source.op == "Linear"
            is_dropout = call.startswith("clone") and (into_residual or not is_strided_view(draft, name))
            if is_dropout and maker and maker.op != "Contiguous" and len(maker.outputs) == 1:
                sites[maker] = True
    # Text models in transformers have a separate ratio for the feed-forward activation, which is 0 by default.
    if sites and token_lookups(draft) and any(draft.each("LayerNorm")) and is_from_transformers(draft):
        sites.update({layer: False for layer in sites if layer.op in _ACTIVATIONS})
    return sites


def _possible_sites(draft: Draft) -> Iterator[tuple[Layer, bool]]:
    """Hand-written attention weights, projections into a residual sum, activations before a Linear."""
    for softmax in draft.each("Softmax"):
        if draft.next(softmax, "MatMul") or attention_products(draft, softmax):
            yield softmax, True
    has_rms_norm = any(draft.each("RMSNorm"))
    for linear in draft.each("Linear"):
        last = linear
        while view := draft.next(last, "Reshape", "Transpose"):
            last = view
        total, activation = draft.next(last, "Add"), draft.next(linear, *_ACTIVATIONS)
        if total and draft.tensors[other_input(total, last)].depends_on_input:
            yield last, True
        elif activation and (following := draft.next(activation, "Linear")):
            # As in nn.TransformerEncoderLayer, which calls ReLU as a function, and in T5, which has RMSNorm.
            is_classic = activation.scope == linear.scope[:-1] or has_rms_norm
            yield activation, (activation.op == "Relu" and is_classic) or skips_a_number(activation, following)
        elif end := _end_of_a_dense_layer(draft, linear):
            yield end, False


def _end_of_a_dense_layer(draft: Draft, linear: Layer) -> Layer | None:
    """The last of the norms and activations after it, if their result goes on to another dense or recurrent layer."""
    last = linear
    while following := draft.next(last, *NORMS, *_ACTIVATIONS, *ACTIVATIONS, "PRelu"):
        last = following
    passed = last
    while view := draft.next(passed, *VIEWS):
        passed = view
    goes_on = any(reader.op in ("Linear", *RECURRENT) for reader in draft.readers(passed.outputs[0]))
    return last if goes_on and last is not linear else None
