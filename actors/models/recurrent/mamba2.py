"""The Mamba 2 scan, in the place of transformers' fallback.

That one pads every chunk to 256 rows, makes temporaries of up to megabytes for each row, and
leaves out `time_step_limit` for a single token, so that its result depends on the chunking.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

SPAN = 64  # rows that are computed as attention; the state carries what came before them

_mixer: ContextVar[Any] = ContextVar("mixer", default=None)


@contextmanager
def our_scan(mixer: Any) -> Iterator[None]:
    """Outside it, and on other threads, transformers runs as it always does."""
    _hook(type(mixer).__module__)
    previous = _mixer.set(mixer)
    try:
        yield
    finally:
        _mixer.reset(previous)


def scan(state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """At each token, `state = exp(dt * a) * state + dt * outer(x, b)` and `y = state @ c`.

    All are float32. `state` is `[requests, heads, head_dim, size]`, and advances in place. `x` and
    the result are `[requests, tokens, heads, head_dim]`, `dt` is `[requests, tokens, heads]`,
    `a` is `[heads]`, and `b` and `c` are `[requests, tokens, groups, size]`.
    """
    groups, head_dim = b.shape[2], x.shape[3]
    # A group's heads share `b` and `c`, so they are multiplied as one matrix.
    by_group = state.view(len(state), groups, -1, state.shape[-1])
    x, decay = (x * dt[..., None]).transpose(1, 2), (dt * a).transpose(1, 2)
    spans = (each.split(SPAN, 2) for each in (x, decay, b.transpose(1, 2), c.transpose(1, 2)))
    results = []
    for x, decay, b, c in zip(*spans, strict=True):
        # `[..., i, j]`: the decay after token j up to token i. Differences of sums would cancel.
        between = decay[..., None].expand(*decay.shape, decay.shape[-1]).tril(-1).cumsum(-2).exp()
        scores = between.unflatten(1, (groups, -1)) * (c @ b.mT).tril()[:, :, None]
        since_start = decay.cumsum(-1).exp()
        carried = (by_group @ c.mT).unflatten(2, (-1, head_dim)).flatten(1, 2).mT
        results.append(scores.flatten(1, 2) @ x + carried * since_start[..., None])
        left = (x * between[:, :, -1, :, None]).mT.reshape(*by_group.shape[:3], -1)
        state.mul_(since_start[..., -1, None, None])
        by_group.add_(left @ b)
    return torch.cat(results, dim=2).transpose(1, 2)


def _chunk_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """Takes transformers' arguments, as `_update` does."""
    if (state := options["initial_states"]) is None:
        state = a.new_zeros(len(x), *x.shape[2:], b.shape[-1])
    dt = functional.softplus(dt.float() + options["dt_bias"]).clamp(*_mixer.get().time_step_limit)
    y = scan(state, x.float(), dt, a, b.float(), c.float()) + x.float() * options["D"][:, None]
    return y.contiguous(), state


def _update(state: Tensor, *inputs: Tensor, dt_bias: Tensor, z: Any = None, **_: Any) -> Tensor:
    """For one token. What a head has one of comes repeated to the state's shape."""
    x, dt, a, b, c, d = inputs
    token = x[:, None], dt[:, None, :, 0], a[:, 0, 0], b[:, None], c[:, None]
    y = _chunk_scan(*token, D=d[:, 0], dt_bias=dt_bias[:, 0], initial_states=state)[0][:, 0]
    return (y if z is None else y * functional.silu(z)).to(x.dtype)


@cache
def _hook(module: str) -> None:
    """Each family's file has its own copy of the two functions."""

    def either(ours: Callable[..., Any], theirs: Any, *args: Any, **options: Any) -> Any:
        return (theirs if _mixer.get() is None else ours)(*args, **options)

    names = vars(sys.modules[module])
    ours: dict[str, Callable[..., Any]]
    ours = {"mamba2_chunk_scan": _chunk_scan, "mamba2_selective_state_update": _update}
    for name in ours.keys() & names:
        names[name] = partial(either, ours[name], names[name])
