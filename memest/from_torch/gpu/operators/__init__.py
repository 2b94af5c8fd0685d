"""What PyTorch's operators do on CUDA, for tensors without data.

Above autograd, `dispatch_as_cuda` applies autocast and picks CUDA's kernels where a composite operator looks at the
device. Below it, `RULES` give a kernel's results their CUDA strides and note its hidden copies and scratch.
"""
