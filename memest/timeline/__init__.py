"""The allocations and frees of a job, the allocators that they are replayed through, and the front-end protocol."""
