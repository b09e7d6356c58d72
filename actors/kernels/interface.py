"""What a forward pass asks of a back end, and the packed batch that it runs on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray

from actors.kernels.transfer import send
from actors.kernels.weights import Matrix
from actors.protocol import SamplingParams

Array = TypeVar("Array")  # the back end's own array type, indexable as numpy's are
Weight = TypeVar("Weight")  # a matrix and its bias, stored as the back end likes
Step = TypeVar("Step")  # a `ForwardBatch`, in the form that the back end's kernels read


@dataclass(slots=True)
class Chunk:
    """One request's part of a step: compute the KV of `tokens[start:stop]`.

    Position `p` lives in block `blocks[p // block_size]`, and those before `start` are there.
    """

    request_id: str
    tokens: Sequence[int]  # the prompt, and then the output so far
    prompt_length: int
    start: int
    stop: int
    blocks: Sequence[int]
    sampling: SamplingParams
    scored: range = range(0)  # the positions whose logits score the prompt's next token
    masks: Any = None  # its grammar's `Masks`
    lora_slot: Any = None  # a `LoRASlot`
    synced: int = 0  # leading `blocks` that are as they were in its last forward pass
    window_tables: Sequence[list[int]] = ()  # as `blocks`, for each group of windowed layers
    state_blocks: tuple[Sequence[int], Sequence[int]] = ((), ())  # at `start`, and at `stop`
    encoder_tokens: int = 0  # the leading `tokens` that are an encoder's input
    images: Sequence[Any] = ()  # as the request's preprocessing made them
    second_segment: int = 0  # where a cross-encoder's document starts
    draft: Sequence[int] = ()  # guessed tokens after `tokens`, which `stop` counts

    @property
    def samples(self) -> bool:
        """Whether the chunk reaches the request's last token, and so yields the next one."""
        return self.stop == len(self.tokens) + len(self.draft)

    @property
    def wanted(self) -> list[int]:
        """The positions whose logits are needed."""
        return [*self.scored, *range(len(self.tokens) - 1, self.stop if self.samples else 0)]


class Resident(NamedTuple):
    """Block tables that stay on the device between steps."""

    tables: torch.Tensor  # int32 [rows, most blocks]
    mirror: NDArray[np.int32]  # the same, on the host
    rows: NDArray[np.int64]  # [chunks]: the one that each chunk has


class Variant(NamedTuple):
    """How a layer's attention departs from the usual. Its arrays are the back end's, of float32."""

    chunk: int | None = None  # a position `p` sees only those with the same `p // chunk`
    softcap: float | None = None  # a scaled score becomes `softcap * tanh(score / softcap)`
    sinks: Any = None  # [heads]: one more score in the softmax, which has no value
    # [heads, distances]: added last, by how far back the key is. The end columns serve beyond them.
    bias: Any = None


PLAIN = Variant()


@dataclass(slots=True)
class ForwardBatch:
    """A step's chunks laid end to end without padding, one row per token. Lives on the host.

    Chunk `c` owns rows `query_start_loc[c]:query_start_loc[c + 1]`, at least one, which are the
    last positions of its `seq_lens[c]` tokens. Decodes and prefill chunks come in any order.
    """

    tokens: NDArray[np.int64]  # [rows]
    positions: NDArray[np.int64]  # [rows]
    slot_mapping: NDArray[np.int64]  # [rows]: its KV's block * block_size + offset, or below 0
    query_start_loc: NDArray[np.int64]  # [chunks + 1]
    seq_lens: NDArray[np.int64]  # [chunks]: cached tokens plus the chunk's own
    block_table: NDArray[Any]  # int64 [chunks, most blocks] padded with 0, or `resident.mirror`
    outputs: NDArray[np.int64]  # the rows whose logits are wanted, ascending; may be empty
    # Only for the back ends whose arrays are tensors:
    resident: Resident | None = None
    fed: tuple[NDArray[np.int64], torch.Tensor] | None = None  # rows, and their tokens
    # Only for models:
    chunks: Sequence[Chunk] = ()
    layers: Sequence["ForwardBatch"] = ()  # the same rows with each layer's tables, if those differ
    states: Any = None  # the chunks' `States`, if the model has recurrent layers
    # [rows]: the last position that each row sees, in place of its own. It is below the chunk's
    # `seq_lens`, and not before the row's window, which is still counted from its own position.
    visible: NDArray[np.int64] | None = None

    @classmethod
    def pack(
        cls, chunks: Sequence[Chunk], block_size: int, resident: Resident | None = None
    ) -> Self:
        """Lay out one or more chunks. The outputs are their `wanted` positions."""
        lengths = np.array([chunk.stop for chunk in chunks], np.int64)
        counts = np.array([chunk.stop - chunk.start for chunk in chunks], np.int64)
        starts = np.concatenate([[0], counts.cumsum()])
        owners = np.repeat(np.arange(len(chunks)), counts)
        positions = np.arange(starts[-1]) + (lengths - starts[1:])[owners]
        tables: NDArray[Any]
        if resident:
            tables, owners = resident.mirror, resident.rows[owners]
        else:
            widths = -(-lengths // block_size)
            tables = np.zeros((len(chunks), widths.max()), np.int64)
            for table, width, chunk in zip(tables, widths, chunks, strict=True):
                table[:width] = chunk.blocks[:width]
        blocks = tables[owners, positions // block_size].astype(np.int64, copy=False)
        slots = blocks * block_size + positions % block_size
        own = [t for c in chunks for part in (c.tokens[c.start : c.stop], c.draft) for t in part]
        tokens = np.array(own, np.int64)
        shifts = (starts[1:] - lengths).tolist()
        rows = [p + shift for c, shift in zip(chunks, shifts, strict=True) for p in c.wanted]
        outputs = np.array(rows, np.int64)
        return cls(
            tokens, positions, slots, starts, lengths, tables, outputs, resident, None, chunks
        )

    @classmethod
    def of_inputs(cls, chunks: Sequence[Chunk]) -> Self:
        """Lay out an encoder's whole inputs, which have no blocks."""
        counts, none = np.array([chunk.stop for chunk in chunks], np.int64), np.empty(0, np.int64)
        starts = np.concatenate([[0], counts.cumsum()])
        tokens = np.concatenate([chunk.tokens for chunk in chunks], dtype=np.int64)
        positions = np.arange(starts[-1]) - np.repeat(starts[:-1], counts)
        return cls(tokens, positions, none, starts, counts, none, starts[1:] - 1, chunks=chunks)

    @property
    def table_rows(self) -> NDArray[np.int64]:
        """Each chunk's row of `block_table`."""
        return self.resident.rows if self.resident else np.arange(len(self.seq_lens))

    @property
    def last_seen(self) -> NDArray[np.int64]:
        return self.positions if self.visible is None else self.visible

    def feed(self, tokens: torch.Tensor) -> torch.Tensor:
        """Put the `fed` tokens into `tokens`, a copy of the batch's on the device."""
        if self.fed:
            rows, fed = self.fed
            tokens.index_copy_(0, send(torch.from_numpy(rows), tokens.device), fed)
        return tokens


class Kernels(Protocol[Array, Weight, Step]):
    """The operations of a decoder layer. A back end is built as `Backend(device, dtype)`.

    Arrays are contiguous, on `device` and of `dtype`, unless a method says otherwise. Results are
    new arrays that the caller owns, and arguments are only read unless the method names them.
    No size need be a power of two, and every array has at least one row.

    `pages` is a layer of `cache.pages.allocate_pages`: `[blocks, 2, kv_heads, block_size, width]`,
    of any type that `kv.page_dtype` gives. Slots that no token of the request has written may hold
    anything, NaN included, and must not reach a result. So may the blocks that are wholly before a
    row's window. Pages need be contiguous only within a block, if they came from `pages`.
    """

    device: torch.device
    dtype: torch.dtype
    precision: torch.dtype  # to which products may round their inputs: what it was built with
    layout: str  # names the order inside a page's tile; pages move only between equal layouts

    def use_threads(self, threads: int) -> None:
        """Let calls made from the current thread use this many cores."""

    def array(self, tensor: torch.Tensor) -> Array:
        """`tensor` on `device`, with its dtype kept. Shares memory if it is already there."""

    def pages(self, tensor: torch.Tensor) -> Array:
        """A view of one layer's pages, which are contiguous only within each block."""

    def tensor(self, array: Array) -> torch.Tensor:
        """A view of `array`."""

    def pack(self, matrix: Matrix, bias: torch.Tensor | None = None) -> Weight:
        """Take over `[out, in]` and `[out]`, given on the host. A quantized one stays as small."""

    def pack_experts(self, weights: Sequence[Weight]) -> Any:
        """Take over weights of one shape and format."""

    def prepare(self, batch: ForwardBatch) -> Step:
        """Do once what every layer of the step would otherwise repeat."""

    def embed(self, weight: Weight, step: Step) -> Array:
        """The matrix's rows for the step's tokens: `[rows, in]`."""

    def linear(self, x: Array, weight: Weight) -> Array:
        """`x @ matrix.T + bias`: `[rows, in]` to `[rows, out]`."""

    def grouped_linear(self, x: Array, experts: Any, ends: Array) -> Array:
        """`linear`, by expert `e` for its rows, if any, which end at the int64 `ends[e]`."""

    def add_norm(self, residual: Array, x: Array | None, gain: Array, eps: float) -> Array:
        """Add `x` to `residual` in place, and return the sum's RMS norm times `gain`.

        `gain` is `[hidden]`, and the others are `[rows, hidden]`.
        """

    def norm_heads(self, qkv: Array, gains: Array, eps: float) -> None:
        """RMS-norm each query and key head of `qkv` in place.

        `gains` is `[heads + kv_heads, head_dim]`, and `qkv` is as for `rope_store`.
        """

    def swiglu(self, gate_up: Array) -> Array:
        """`silu(gate) * up`, from `[rows, 2 * width]` with the gate first, to `[rows, width]`."""

    def rope_store(self, qkv: Array, rotation: Array | None, pages: Array, step: Step) -> Array:
        """Rotate queries and keys, write keys and values to `pages`, and return the queries.

        `qkv` is `[rows, (heads + 2 * kv_heads) * head_dim]`, and may be overwritten. `rotation` is
        float32 `[rows, head_dim]`: cosines, then sines, of the angles that turn element `i` of a
        head with element `i + head_dim // 2`. None leaves the heads as they are. The result is
        `[rows, heads, head_dim]`. A row whose slot is negative stores nothing.
        """

    def attend(
        self,
        queries: Array,
        pages: Array,
        step: Step,
        scale: float,
        window: int | None,
        variant: Variant = PLAIN,
    ) -> Array:
        """Causal attention over stored KV: `[rows, heads, head_dim]` to `[rows, heads * head_dim]`.

        Query head `h` reads KV head `h // (heads // kv_heads)`. Position `p` sees the positions up
        to and including `p`, or only the last `window` of them. `visible` may move the end.
        """

    def store_latent(self, latents: Array, pages: Array, step: Step) -> None:
        """Write `[rows, dim]` to pages of a vector a token: `[blocks, 1, 1, block_size, width]`."""

    def attend_latent(
        self, queries: Array, pages: Array, step: Step, scale: float, value_dim: int
    ) -> Array:
        """`attend`, where each latent is every head's key, and its first `value_dim` their value.

        From `[rows, heads, dim]` to `[rows, heads * value_dim]`.
        """


@dataclass(frozen=True, slots=True)
class Layer(Generic[Array, Weight]):
    """A dense layer, as `Stacking` takes it."""

    attention_gain: Array
    qkv: Weight
    head_gains: Array | None
    window: int | None
    out: Weight
    mlp_gain: Array
    gate_up: Weight
    down: Weight


@runtime_checkable
class Stacking(Protocol):
    """A back end that can run a Llama's layers in one call."""

    def stack(
        self, layers: Sequence[Layer[Any, Any]], scale: float, eps: float
    ) -> Callable[[Any, Any, Sequence[Any], Any], Any] | None:
        """If it can: from (residual, rotation, pages, step) to the last attention's result."""


AnyKernels: TypeAlias = Kernels[Any, Any, Any]
