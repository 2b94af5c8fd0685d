"""The values of tensors that hold no data, for code that asks for them."""
