"""What a model keeps beside its chain of blocks, and where in a prefix it can therefore resume.

Layers that attend to everything keep their KV in the chain. The KV of windowed layers, and the
state of recurrent ones, is in blocks of the same size that branch off it: a *branch* is a short
chain whose first parent is the block that it belongs to. So the pool, the tiers and the directory
evict, move, count and list them as they do any leaves.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cache.keys import KEY_BYTES, BlockHash

WINDOW, STATE = 1, 2
# Of a prompt's end, which its checkpoint leaves out: a template words them otherwise in a history.
PROMPT_SLACK_TOKENS = 8
LEAST_ANSWER_TOKENS = 33  # since the last checkpoint, for an answer's end to get its own
_SHARED_BYTES = KEY_BYTES - 4  # of a block's key, with which its branches' keys begin


class Branch(NamedTuple):
    kind: int
    blocks: int  # in one branch
    reach: int  # Resuming needs the branch of each of so many blocks before that point.

    def keys(self, key: BlockHash) -> list[BlockHash]:
        """Of the branch of the block `key`."""
        own = int.from_bytes(key) ^ self.kind
        return [(own ^ left << 8).to_bytes(KEY_BYTES) for left in reversed(range(self.blocks))]

    def last(self, key: BlockHash) -> BlockHash:
        """Whoever has this one has the whole branch. The directory's script repeats the rule."""
        return key[:-1] + bytes([key[-1] ^ self.kind])

    def needed(self, blocks: int) -> range:
        """The blocks whose branches it takes to resume after the first `blocks`."""
        return range(max(0, blocks - self.reach), blocks)


class KVCacheSpec(NamedTuple):
    """The default is a model whose layers all keep every position."""

    window_groups: int = 0  # Each is as many windowed layers as fill a block.
    window_blocks: int = 0  # that a token at the start of a block sees before its own
    state_blocks: int = 0  # that the state of all recurrent layers fills

    @property
    def window(self) -> Branch:
        return Branch(WINDOW, self.window_groups, self.window_blocks)

    @property
    def state(self) -> Branch:
        return Branch(STATE, self.state_blocks, 1)

    @property
    def branches(self) -> list[Branch]:
        return [branch for branch in (self.window, self.state) if branch.blocks]

    def resumable(self, keys: Sequence[BlockHash], has: Callable[[BlockHash], bool]) -> int:
        """After how many of these blocks, which are all there, a request could resume."""
        blocks, branches = len(keys), self.branches
        for index in reversed(range(blocks)):
            if not (wanted := [each for each in branches if index >= blocks - each.reach]):
                break
            if not all(has(branch.last(keys[index])) for branch in wanted):
                blocks = index
        return blocks

    def paths(self, keys: list[BlockHash]) -> list[tuple[int, list[BlockHash]]]:
        """All that it takes to resume after `keys`: they, and then each branch, after its start."""
        return [(0, keys)] + [
            (index + 1, branch.keys(keys[index]))
            for branch in self.branches
            for index in branch.needed(len(keys))
        ]

    def prompt_blocks(self, tokens: int, block_size: int) -> int:
        """After how many blocks a prompt of this length leaves a checkpoint."""
        return max(0, tokens - (PROMPT_SLACK_TOKENS if self.state_blocks else 1)) // block_size

    def left_by(self, prompt_tokens: int, blocks: int, block_size: int) -> list[int]:
        """After how many blocks others can resume, once a request has ended with so many."""
        prompt = self.prompt_blocks(prompt_tokens, block_size)
        close = prompt and (blocks - prompt) * block_size < LEAST_ANSWER_TOKENS
        return [prompt] if self.state_blocks and close else [blocks, prompt]

    def blocks_to_run(self, blocks: int) -> int:
        """The least that a request must hold, once its chain has this many."""
        window = self.window_groups * min(blocks, self.window_blocks + 1)
        return blocks + window + 2 * self.state_blocks

    def longest(self, total: int) -> int:
        """The longest chain that runs in a pool of `total` blocks."""
        left = max(0, total - 2 * self.state_blocks)
        within = left // (1 + self.window_groups)
        return max(within, left - self.window_groups * (self.window_blocks + 1))


def is_branch(key: BlockHash, parent: BlockHash) -> bool:
    return key[:_SHARED_BYTES] == parent[:_SHARED_BYTES]
