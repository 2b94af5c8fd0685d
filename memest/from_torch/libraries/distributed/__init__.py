"""One GPU of several: the process is rank 0 of a group whose other ranks are pretended."""
