"""scaled_dot_product_attention, which the exporters write as two products around a softmax."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.kinds import takes_images
from memest.from_onnx.layers.network import Layer
from memest.notes import Setting

_FUSED = "scaled_dot_product_attention"
_PLAIN_ATTRIBUTES = {"is_causal", "scale", "q_num_heads", "kv_num_heads", "softmax_precision"}


@dataclass(slots=True)
class _Scores:
    product: Layer
    query: str
    keys_transposed: str
    mask: str
    scale: float
    fused: bool  # only the exporters scale both the query and the keys


def fuse_attention(draft: Draft, choice: str) -> None:
    ancestry = cache(lambda name: _constant_ancestry(draft, name))
    eager, dropped_masks = [], 0
    for node in draft.each("Attention"):
        has_heads = all(len(draft.shape(name)) == 4 for name in node.inputs[:3])
        plain = (
            has_heads
            and {name for name, value in node.attributes.items() if value} <= _PLAIN_ATTRIBUTES
            and not any(node.inputs[4:])
        )
        if plain and not draft.has_side_outputs(node):
            causal, scale = bool(node.attributes.get("is_causal")), node.attributes.get("scale")
            attributes = {"scale": scale, "causal": causal, "eager": choice == "eager", "grouped": True}
            draft.fuse(node, "Attention", node.inputs[:4], **attributes)
        else:
            draft.replace(node, replace(node, op="ai.onnx.Attention"))
    for softmax in draft.each("Softmax"):
        rank = len(draft.shape(softmax.inputs[0]))
        scores, weighted = _scores(draft, softmax), _weighted_sum(draft, softmax)
        if not scores or not weighted or rank < 3 or softmax.attributes.get("axis", -1) % rank != rank - 1:
            continue
        if scores.fused or softmax.origin == _FUSED or choice == "fused":
            dropped_masks += _fuse(draft, scores, *weighted, ancestry, eager=choice == "eager")
        else:
            eager.append(softmax)
    if eager:
        draft.assume(
            "{} attention layers are written as separate operators, so they store their score matrices. "
            "{} estimates them as scaled_dot_product_attention.",
            len(eager),
            Setting("attention", "fused"),
            size=sum(draft.output_sizes(eager)),
        )
    if dropped_masks:
        draft.assume(
            "Constant attention masks are not counted: PyTorch usually passes is_causal, or no mask, instead. "
            "A padded batch would keep them."
        )


def _scores(draft: Draft, softmax: Layer) -> _Scores | None:
    name, mask, scale = softmax.inputs[0], "", 1.0
    if add := draft.maker(name, "Add"):
        leads_to_product = (n for n in add.inputs if draft.maker((draft.scaled(draft.maker(n)) or (n,))[0], "MatMul"))
        name = next(leads_to_product, "")
        mask = add.inputs[add.inputs[0] == name]
    if scaled := draft.scaled(draft.maker(name)):
        name, scale = scaled
    product = draft.maker(name, "MatMul")
    if not product:
        return None
    query, keys = (draft.scaled(draft.maker(operand)) or (operand, 1.0) for operand in product.inputs)
    fused = query[0] != product.inputs[0] and keys[0] != product.inputs[1] and query[1] == keys[1]
    # With a scale of 1 the multiplications are optimised away, but the guard against NaN stays.
    fused |= any(reader.op == "IsNaN" for reader in draft.readers(softmax.outputs[0]))
    return _Scores(product, query[0], keys[0], mask, scale * query[1] * keys[1], fused)


def _weighted_sum(draft: Draft, softmax: Layer) -> tuple[Layer, float] | None:
    """The product with the values, and the dropout on the way to it."""
    readers = {reader.op: reader for reader in draft.readers(softmax.outputs[0])}
    last = readers["Where"] if readers.keys() == {"IsNaN", "Where"} else softmax
    ratio = 0.0
    if dropout := draft.next(last, "Dropout"):
        last, ratio = dropout, dropout.attributes["ratio"]
    product = draft.next(last, "MatMul")
    return (product, ratio) if product and product.inputs[0] == last.outputs[0] else None


def _fuse(
    draft: Draft, scores: _Scores, last: Layer, dropout: float, ancestry: Callable[[str], set[str]], eager: bool
) -> bool:
    """Replaces the chain with one Attention layer. Returns whether it dropped a mask that only the export has."""
    mask, causal = scores.mask, False
    choice = draft.maker(mask, "Where")
    if choice and draft.scalar(choice.inputs[1]) == 0 and (draft.scalar(choice.inputs[2]) or 0) < -1e4:
        mask = choice.inputs[0]
    # transformers builds its mask from boolean conditions when it is traced, and passes none when it runs.
    made_from = ancestry(mask) if mask else set()
    traced_mask = not made_from.isdisjoint(("And", "GreaterOrEqual", "ge", "LessOrEqual", "le", "bitwise"))
    if traced_mask or "Trilu" in made_from:
        mask, causal = "", not made_from.isdisjoint(("Trilu", "LessOrEqual", "le"))
    steps, keys = _keys(draft, scores)
    values = last.inputs[1]
    shared = [_before_repeat(draft, name, traced_mask) for name in (steps[0].inputs[0] if steps else keys, values)]
    if grouped := all(shared):
        keys, values = shared
    attributes = {"scale": scores.scale, "causal": causal, "dropout": dropout, "eager": eager, "grouped": grouped}
    # Vision models make their position bias contiguous, which no export keeps. Text models pass theirs as it is.
    attributes["contiguous_mask"] = takes_images(draft)
    inputs = (scores.query, keys, values, mask)
    draft.replace(last, *steps, replace(last, op="Attention", inputs=inputs, attributes=attributes))
    return traced_mask


def _keys(draft: Draft, scores: _Scores) -> tuple[list[Layer], str]:
    """The keys as [..., length, size], and the view that gets them if the exporter folded it into another."""
    *batch, size, length = draft.shape(scores.keys_transposed)
    shape, source = (*batch, length, size), scores.keys_transposed
    op, perm = "Transpose", tuple(range(len(shape)))
    outer = draft.maker(source, "Reshape")
    flip = draft.maker(outer.inputs[0] if outer else source, "Transpose")
    if outer and flip and tuple(flip.attributes.get("perm", ())) == (0, 2, 1):
        inner = draft.maker(flip.inputs[0], "Reshape")
        op, source = "Reshape", (inner or flip).inputs[0]
        if draft.shape(source) == shape:
            return [], source
    elif flip and not outer and "perm" in flip.attributes:
        source, perm = flip.inputs[0], tuple(flip.attributes["perm"])
    perm = (*perm[:-2], perm[-1], perm[-2])
    if op == "Transpose" and perm == tuple(range(len(shape))):
        return [], source
    keys = draft.add_tensor(scores.keys_transposed, "keys", shape=shape)
    view = replace(flip or scores.product, op=op, inputs=(source,), outputs=(keys,))
    view.attributes = {"perm": perm} if op == "Transpose" else {}
    return [view], keys


def _before_repeat(draft: Draft, name: str, traced_mask: bool) -> str:
    """Keys or values before their heads were repeated, if the repeat stands for enable_gqa."""
    merged = draft.maker(name, "Reshape")
    repeat = draft.maker(merged.inputs[0] if merged else name, "Expand")
    widened = draft.maker(repeat.inputs[0], "Unsqueeze") if repeat else None
    if not repeat or not widened or not (traced_mask or repeat.origin == _FUSED):
        return ""
    shape = draft.shape(widened.outputs[0])
    return widened.inputs[0] if len(shape) == 5 and shape[2] == 1 else ""


def _constant_ancestry(draft: Draft, name: str) -> set[str]:
    """The operators that make a tensor; empty if an input or a parameter takes part."""
    ops: set[str] = set()
    pending, seen = [name], {name, ""}
    while pending:
        name = pending.pop()
        if draft.tensors[name].depends_on_input or draft.roles.get(name) == "parameter":
            return set()
        if maker := draft.maker(name):
            ops.add(maker.op)
            pending += set(maker.inputs) - seen
            seen.update(maker.inputs)
        else:
            ops.add(name.partition("_")[0])  # a folded constant is named after the ATen operator that made it
    return ops
