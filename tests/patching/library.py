"""A model library in miniature, whose modules reach one function in several ways."""

import sys

import mlx.nn as nn

this_module = sys.modules[__name__]
OFFSET = 0.0


def activation(x):
    return 2 * x


def helper(x):
    return activation(x)


class Direct(nn.Module):
    def __call__(self, x):
        return activation(x) + OFFSET


class ThroughHelper(nn.Module):
    def __call__(self, x):
        return helper(x)


class ThroughModule(nn.Module):
    def __call__(self, x):
        return this_module.activation(x)


class ThroughBase(Direct):
    def __call__(self, x):
        return super().__call__(x)


class Unrelated(nn.Module):
    def __call__(self, x):
        return x + 1
