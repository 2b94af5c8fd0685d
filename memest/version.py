"""The version of memest, for the package's metadata and for reports."""

VERSION = "0.2.0"
