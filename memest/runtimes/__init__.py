"""Each runtime turns a model into the allocations and frees of one step, and brings its allocator."""
