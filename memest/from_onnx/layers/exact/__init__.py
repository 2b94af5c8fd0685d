"""Rewrites that recognise a layer from the nodes that an exporter writes for it."""
