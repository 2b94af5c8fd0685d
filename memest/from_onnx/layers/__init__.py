"""Turns a Graph back into the layers that the model's author wrote, by undoing what the exporter did."""

from __future__ import annotations

from memest.from_onnx.graph import Graph
from memest.from_onnx.layers.bodies import inline_bodies
from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.exact.activations import fuse_activations
from memest.from_onnx.layers.exact.attention import fuse_attention
from memest.from_onnx.layers.exact.cells import fuse_cells
from memest.from_onnx.layers.exact.compound_calls import fuse_compound_calls
from memest.from_onnx.layers.exact.dtypes import mark_dtypes
from memest.from_onnx.layers.exact.float32_products import restore_float32_products
from memest.from_onnx.layers.exact.idioms import fuse_idioms, remove_no_ops
from memest.from_onnx.layers.exact.in_place import copy_before_assignments, mark_written_in_place
from memest.from_onnx.layers.exact.linear import fuse_linear
from memest.from_onnx.layers.exact.normalization import fuse_normalization
from memest.from_onnx.layers.exact.recurrent import fuse_recurrent
from memest.from_onnx.layers.exact.removed_calls import restore_removed_calls
from memest.from_onnx.layers.exact.stock_attention import mark_stock_attention
from memest.from_onnx.layers.exact.unrolled_rnn import fuse_unrolled_rnn
from memest.from_onnx.layers.guesses.dropout import restore_dropout
from memest.from_onnx.layers.guesses.folded_batch_norm import unfold_batch_norm
from memest.from_onnx.layers.guesses.held_variables import mark_variables
from memest.from_onnx.layers.guesses.in_place import mark_in_place
from memest.from_onnx.layers.guesses.shared_weights import split_merged_vectors, tie_embeddings
from memest.from_onnx.layers.guesses.unseen_tensors import add_unseen_tensors
from memest.from_onnx.layers.network import Layer, Network
from memest.from_onnx.layers.omitted_parts import account_for_omissions, doubt_merged_convolutions
from memest.from_onnx.layers.roles import find_roles
from memest.from_onnx.layers.scopes import Scopes, fill_missing_scopes
from memest.from_onnx.layers.source.frames import trace_of
from memest.from_onnx.layers.source.lifetimes import last_references
from memest.options import Options

__all__ = ["Layer", "Network", "lift"]


def lift(graph: Graph, options: Options) -> Network:
    draft, training = Draft(_as_exported(inline_bodies(graph))), options.mode != "infer"
    # A rewrite sees the results of earlier ones only after a commit.
    remove_no_ops(draft)
    draft.commit()
    fuse_recurrent(draft)
    fuse_unrolled_rnn(draft)
    fuse_linear(draft)
    fuse_activations(draft, keeps_most=bool(options.hold_variables))
    fuse_idioms(draft)
    fuse_compound_calls(draft)
    draft.commit_replacements()
    fuse_cells(draft)
    fuse_normalization(draft)
    fuse_attention(draft, options.attention)
    tie_embeddings(draft, options.tied_embeddings)
    draft.commit_replacements()
    split_merged_vectors(draft)
    mark_stock_attention(draft, fast_path=not training and not str(options.precision).startswith("amp"))
    unfold_batch_norm(draft, options.folded_batch_norm)
    draft.commit()
    account_for_omissions(draft, upper_bound=bool(options.hold_variables))
    if training:
        doubt_merged_convolutions(draft)
    restore_dropout(draft, options.dropout if training else False)
    draft.commit_replacements()
    restore_removed_calls(draft)
    if training:
        copy_before_assignments(draft)
    if options.hold_variables and options.runtime == "torch":
        add_unseen_tensors(draft, options.precision in ("fp16", "bf16"), training)
    if options.precision != "fp32" and options.runtime == "torch":
        restore_float32_products(draft)
    mark_dtypes(draft)
    mark_written_in_place(draft)
    mark_in_place(draft, options.inplace)
    mark_variables(draft, options.hold_variables, training)
    network = draft.network
    network.roles = {name: role for name, role in network.roles.items() if draft.readers(name) or name in graph.outputs}
    network.released = last_references(network, options.hold_variables)
    return network


def _as_exported(graph: Graph) -> Network:
    roles, nodes = find_roles(graph)
    scopes = Scopes([name for name, role in roles.items() if role == "parameter"])
    layers = []
    for node in nodes:
        op = f"{node.domain}.{node.op}" if node.domain not in ("", "ai.onnx") else node.op
        inplace = {"0": False, "1": True}.get(node.metadata.get("memest.inplace", ""))
        layer = Layer(node.name, op, node.inputs, node.outputs, node.attributes, *scopes.of(node), inplace)
        layer.recorded_call = node.metadata.get("pkg.torch.onnx.fx_node", "")
        layer.stack_trace = trace_of(node)
        # The optimiser lists its rules. After a folded BatchNorm, no recorded call names the padding any more.
        if op == "Conv" and "FuseConvPad" in node.metadata.get("pkg.onnxscript.rewriter.rule_name", ""):
            layer.attributes = {**layer.attributes, "padded_first": True}
        layers.append(layer)
    fill_missing_scopes(layers, [bool(node.metadata.get("namespace")) for node in nodes])
    return Network(graph, layers, dict(graph.tensors), roles)
