"""An nn.Module, or a function that builds one, traced through the standard step."""
