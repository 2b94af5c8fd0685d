"""What each CUDA kernel allocates, and in which order. Both front ends call these rules."""
