"""Linear, from Gemm or from MatMul with an optional Transpose before and Add after."""

from __future__ import annotations

from memest.from_onnx.layers.draft import Draft, other_input


def fuse_linear(draft: Draft) -> None:
    for gemm in draft.each("Gemm"):
        x, weight, bias = (*gemm.inputs, "")[:3]
        plain = gemm.attributes.get("alpha", 1) == gemm.attributes.get("beta", 1) == 1
        vector_bias = not bias or (bias in draft.roles and len(draft.shape(bias)) == 1)
        if plain and vector_bias and weight in draft.roles and not gemm.attributes.get("transA"):
            draft.fuse(gemm, "Linear", (x, weight, bias), transposed=not gemm.attributes.get("transB"))
    for product in draft.each("MatMul"):
        x, weight = product.inputs
        transposed = True
        if (flip := draft.maker(weight, "Transpose")) and tuple(flip.attributes.get("perm", (1, 0))) == (1, 0):
            weight, transposed = flip.inputs[0], False
        if weight not in draft.roles or len(draft.shape(weight)) != 2:
            continue
        last, bias = product, ""
        if add := draft.next(product, "Add"):
            addend = other_input(add, product)
            if not draft.tensors[addend].depends_on_input and draft.shape(addend) == draft.shape(add.outputs[0])[-1:]:
                last, bias = add, addend
        draft.fuse(last, "Linear", (x, weight, bias), transposed=transposed)
