"""What the optimizers keep."""

# Tensors of state for each parameter, each of its size and dtype.
STATE_TENSORS = {"adamw": 2, "adam": 2, "sgd-momentum": 1, "sgd": 0, "none": 0}
