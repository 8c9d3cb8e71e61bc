"""Runs kernels on made-up arrays before a patched model relies on them.

A kernel that is wrong on this device, or that the device refuses, then costs only speed. An op that
a user calls by name is never verified: it raises, and it never evaluates anything.
"""
