"""The pretend GPU: what Python code sees when it asks for CUDA."""
