"""Lets the code read from the network, and holds back whatever else it sends."""
