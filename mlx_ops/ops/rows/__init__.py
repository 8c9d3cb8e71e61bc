"""The Python side of the row engine in `kernels/rows/`, which softmax and the losses share."""
