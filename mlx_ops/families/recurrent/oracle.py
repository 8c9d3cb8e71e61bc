"""Recurrent layers in float64, one token at a time, with their gradients."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mlx_ops.measure.accuracy import Floats


def _tokens(ids: Any) -> Iterator[tuple[int, bool]]:
    """Each token that is not padding, and whether it starts a document after the first."""
    previous = None
    for token, each in enumerate(ids):
        if each >= 0:
            yield token, previous not in (None, each)
            previous = each


def _ids(segments: Any, shape: tuple[int, ...]) -> Any:
    return np.broadcast_to(np.asarray(0 if segments is None else segments), shape[:2])


def recurrence(
    inputs: list[Floats],
    cotangents: list[Floats] | None = None,
    segments: Any = None,
    delta: bool = True,
) -> list[Floats]:
    """The output and the final state. Given their cotangents, the inputs' gradients follow.

    `inputs` are `q`, `k`, `v`, `gamma`, `beta` and the first state. Mamba-2 has no `delta`.
    """
    q, k, v, gamma, beta, first = inputs
    group = v.shape[2] // k.shape[2]
    q, k = np.repeat(q, group, 2), np.repeat(k, group, 2)
    decays = gamma[..., None, None] if gamma.ndim == 3 else gamma[..., None, :]
    out, last = np.zeros(v.shape), np.zeros(first.shape)
    dq, dk, dv, dgamma, dbeta, dfirst = (np.zeros(x.shape) for x in (q, k, v, gamma, beta, first))
    for row, ids in enumerate(_ids(segments, v.shape)):
        state, steps = first[row], []
        for token, restarts in _tokens(ids):
            at, before = (row, token), 0 * state if restarts else state
            decayed = before * decays[at]
            error = v[at] - delta * np.einsum("hvk,hk->hv", decayed, k[at])
            state = decayed + np.einsum("h,hv,hk->hvk", beta[at], error, k[at])
            out[at] = np.einsum("hvk,hk->hv", state, q[at])
            if cotangents:
                steps.append((at, restarts, before, error, state))
        last[row] = state
        if not cotangents:
            continue
        dstate = cotangents[1][row]
        for at, restarts, before, error, state in reversed(steps):
            dq[at] = np.einsum("hvk,hv->hk", state, cotangents[0][at])
            dstate = dstate + np.einsum("hv,hk->hvk", cotangents[0][at], q[at])
            dupdate = np.einsum("hvk,hk->hv", dstate, k[at])
            dbeta[at], dv[at] = (dupdate * error).sum(1), beta[at][:, None] * dupdate
            dk[at] = np.einsum("hvk,hv->hk", dstate, beta[at][:, None] * error)
            dk[at] -= delta * np.einsum("hvk,hv->hk", before * decays[at], dv[at])
            dstate = dstate - delta * np.einsum("hv,hk->hvk", dv[at], k[at])
            dgamma[at] = (dstate * before).sum((1, 2) if gamma.ndim == 3 else 1)
            dstate = dstate * decays[at] * (not restarts)
        dfirst[row] = dstate
    if not cotangents:
        return [out, last]
    dq, dk = (x.reshape(*k.shape[:2], -1, group, k.shape[3]).sum(3) for x in (dq, dk))
    return [out, last, dq, dk, dv, dgamma, dbeta, dfirst]


def convolution(
    inputs: list[Floats],
    cotangents: list[Floats] | None = None,
    segments: Any = None,
    silu: bool = True,
) -> list[Floats]:
    """The results and gradients of `causal_conv1d` of `x`, `weight`, `bias` and `state`."""
    x, weight, bias, state = inputs
    kept, taps = state.shape[1], weight[..., 0].T
    # A window holds places in `joined`, whose last row is zeros.
    joined = np.concatenate([state, x, np.zeros((len(x), 1, x.shape[2]))], 1)
    out, last, djoined = np.zeros(x.shape), np.zeros(state.shape), np.zeros(joined.shape)
    dtaps, dbias = np.zeros(taps.shape), np.zeros(bias.shape)
    for row, ids in enumerate(_ids(segments, x.shape)):
        window = list(range(kept))
        for token, restarts in _tokens(ids):
            window = [*([-1] * kept if restarts else window), kept + token]
            total = bias + (joined[row, window] * taps).sum(0)
            gate = np.exp(-np.logaddexp(0, -total)) if silu else np.ones_like(total)
            out[row, token] = total * gate
            if cotangents:
                dtotal = cotangents[0][row, token] * gate * (1 + total * (1 - gate))
                djoined[row, window] += dtotal * taps
                dtaps, dbias = dtaps + dtotal * joined[row, window], dbias + dtotal
            window = window[1:]
        last[row] = joined[row, window]
        if cotangents:
            djoined[row, window] += cotangents[1][row]
    gradients = [djoined[:, kept:-1], dtaps.T[..., None], dbias, djoined[:, :kept]]
    return [out, last, *(gradients if cotangents else [])]


def head_norm(
    g: Floats, x: Floats, gate: Floats | None, weight: Floats | None, eps: float, scale: float
) -> list[Floats]:
    """The gated RMS norm, and the gradients of its inputs. Without a gate there is no weight."""
    inverse = (np.mean(x**2, -1, keepdims=True) + eps) ** -0.5
    unit, factor, others = x * inverse, np.array(scale), []
    if gate is not None and weight is not None:
        sigmoid = np.exp(-np.logaddexp(0, -gate))
        dgate = g * unit * scale * weight * sigmoid * (1 + gate * (1 - sigmoid))
        dweight = (g * unit * scale * gate * sigmoid).reshape(-1, len(weight)).sum(0)
        factor, others = scale * weight * gate * sigmoid, [dgate, dweight]
    dx = inverse * (g * factor - unit * np.mean(g * factor * unit, -1, keepdims=True))
    return [unit * factor, dx, *others]
