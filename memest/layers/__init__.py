"""Graph to the layers that the model's author wrote: undoes what the exporter did."""

from __future__ import annotations

from collections.abc import Callable

from memest.graph.types import Graph
from memest.layers.activations import fuse_activations
from memest.layers.attention import fuse_attention
from memest.layers.draft import Draft
from memest.layers.idioms import fuse_idioms, remove_no_ops
from memest.layers.linear import fuse_linear
from memest.layers.lost import mark_in_place, restore_dropout, unfold_batch_norm
from memest.layers.normalization import fuse_normalization
from memest.layers.recurrent import fuse_recurrent
from memest.layers.roles import find_roles
from memest.layers.scopes import Scopes, fill_missing_scopes
from memest.layers.types import Layer, Network
from memest.layers.weights import split_merged_vectors, tie_embeddings
from memest.options import Options

__all__ = ["Layer", "Network", "lift"]


def lift(graph: Graph, options: Options) -> Network:
    roles, nodes = find_roles(graph)
    scopes = Scopes([name for name, role in roles.items() if role == "parameter"])
    layers = []
    for node in nodes:
        op = f"{node.domain}.{node.op}" if node.domain not in ("", "ai.onnx") else node.op
        inplace = {"0": False, "1": True}.get(node.metadata.get("memest.inplace", ""))
        layers.append(Layer(node.name, op, node.inputs, node.outputs, node.attributes, *scopes.of(node), inplace))
    fill_missing_scopes(layers, [bool(node.metadata.get("namespace")) for node in nodes])
    draft = Draft(Network(graph, layers, dict(graph.tensors), roles))

    # Each group sees the results of the one before.
    groups: tuple[tuple[Callable[[Draft], None], ...], ...] = (
        (remove_no_ops,),
        (fuse_recurrent, fuse_linear, fuse_activations, fuse_idioms),
        (
            fuse_normalization,
            lambda d: fuse_attention(d, options.attention),
            lambda d: tie_embeddings(d, options.tied_embeddings),
        ),
        (split_merged_vectors, lambda d: unfold_batch_norm(d, options.folded_batch_norm)),
        (lambda d: restore_dropout(d, options.dropout if options.mode != "infer" else False),),
    )
    for rewrites in groups:
        for rewrite in rewrites:
            rewrite(draft)
        draft.commit()
    mark_in_place(draft, options.inplace)
    draft.network.roles = {name: role for name, role in roles.items() if draft.readers(name) or name in graph.outputs}
    return draft.network
