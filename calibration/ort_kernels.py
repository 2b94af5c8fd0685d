"""List the operators, opsets and dtypes for which the installed onnxruntime-gpu has a CUDA kernel.

python -m calibration.ort_kernels > memest/from_onnx/onnxruntime/kernels.json

It needs a GPU and TensorRT, because onnxruntime starts every provider of its build to list their kernels.
"""

from __future__ import annotations

import json
from collections import defaultdict

import onnx

from memest.measure.onnxruntime_pass import CUDA, load_onnxruntime

OPEN_ENDED = 2**31 - 1


def serves(kernel, version: int) -> bool:
    first, last = kernel.version_range
    return first == version or first < version <= last != OPEN_ENDED


def dtype_name(text: str) -> str:
    element = onnx.TensorProto.DataType.Value(text.removeprefix("tensor(").removesuffix(")").upper())
    return "string" if text == "tensor(string)" else onnx.helper.tensor_dtype_to_np_dtype(element).name


def support(schema, kernels: list) -> str | dict[int, str]:
    """The dtypes that the CUDA kernels take, by input; else "cpu", or "function" where no provider has a kernel."""
    serving = [kernel for kernel in kernels if serves(kernel, schema.since_version)]
    cuda = [kernel for kernel in serving if kernel.provider == CUDA]
    if not cuda:
        return "cpu" if serving else "function"
    dtypes = {}
    variables = [each.typeStr for each in schema.inputs]
    for variable in dict.fromkeys(variables):
        if all(variable in kernel.type_constraints for kernel in cuda):
            names = {name for kernel in cuda for name in kernel.type_constraints[variable] if name.startswith("tensor")}
            dtypes[variables.index(variable)] = " ".join(sorted(map(dtype_name, names)))
    return dtypes


def table(schemas: list, all_kernels: list) -> dict[str, dict]:
    kernels, operators = defaultdict(list), defaultdict(dict)
    for kernel in all_kernels:
        kernels[kernel.domain, kernel.op_name].append(kernel)
    for schema in sorted(schemas, key=lambda schema: (schema.domain, schema.name, schema.since_version)):
        if schema.domain in ("", "ai.onnx.ml", "com.microsoft"):
            versions = operators[f"{schema.domain}.{schema.name}".lstrip(".")]
            found = support(schema, kernels[schema.domain, schema.name])
            if [found] != list(versions.values())[-1:]:
                versions[schema.since_version] = found
    return operators


def dump(version: str, operators: dict[str, dict]) -> str:
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(versions)}" for name, versions in operators.items())
    return f'{{"onnxruntime": "{version}", "operators": {{\n{rows}\n}}}}'


if __name__ == "__main__":
    ort = load_onnxruntime()
    registry = ort.capi._pybind_state
    print(dump(ort.__version__, table(registry.get_all_operator_schema(), registry.get_all_opkernel_def())))
