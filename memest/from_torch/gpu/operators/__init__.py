"""What PyTorch's operators do on CUDA, for tensors without data.

Above autograd, `dispatch_as_cuda` applies autocast and picks CUDA's kernels where a composite operator looks at the
device. Below it, `RULES` give a kernel's results their CUDA strides and note its hidden copies and scratch.
"""

from __future__ import annotations

from memest.from_torch.gpu.operators.install import dispatch_as_cuda
from memest.from_torch.gpu.operators.rules import RULES

__all__ = ["RULES", "dispatch_as_cuda"]
