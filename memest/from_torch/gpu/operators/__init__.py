"""What PyTorch's operators do on CUDA, for tensors without data.

Above autograd, `cuda_dispatch` applies autocast and picks CUDA's kernels where a composite operator looks at the
device. Below it, `RULES` give a kernel's results their CUDA strides and note its hidden copies and scratch.
"""

from __future__ import annotations

from memest.from_torch.gpu.operators.install import cuda_dispatch
from memest.from_torch.gpu.operators.rules import RULES
from memest.from_torch.gpu.spare_key import on_this_thread, reentering

__all__ = ["RULES", "cuda_dispatch", "on_this_thread", "reentering"]
