"""A diffusion pipeline of diffusers, built from its configs alone and traced."""
