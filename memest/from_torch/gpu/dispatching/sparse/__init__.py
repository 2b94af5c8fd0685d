"""Sparse tensors. One is a sparse meta tensor whose indices and values are on the pretend GPU.

Meta kernels drop those, so each kernel is written here in dense operators, after ATen/native/sparse/.
"""

from memest.from_torch.gpu.dispatching.sparse import arithmetic, conversions, products  # noqa: F401
from memest.from_torch.gpu.dispatching.sparse.running import run_sparse

__all__ = ["run_sparse"]
