"""Runs kernels on made-up arrays before a patched model relies on them.

A kernel that is wrong on this device, or that the device refuses, then costs only speed. An op that
a user calls by name is never verified: it raises, and it never evaluates anything.

A plan asks about its forward pass when it is first called, and about each pullback when that runs:

1. The pass runs on placeholders, which gives the names of its kernels and compiles nothing. If that
   set of kernels has passed before, it is done.
2. The op's `Verification` makes ever larger examples, from 200 tokens up to the call's own sizes,
   until one takes the same kernels.
3. The kernels run on that example, and each result is compared with plain MLX in float32, as a
   whole and element by element. In the emulator, sound kernels use a quarter of the tolerance.

After a failure, the plan calls the op's fallback, or takes that one gradient from it.
"""
