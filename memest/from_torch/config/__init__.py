"""A Hugging Face model, built from its config alone and traced."""
