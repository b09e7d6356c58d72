"""A tenant's cached prefixes as a tree, with runs of blocks that have the same holders merged."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypedDict

from cache.blocks import Entry
from cache.checkpoints import is_branch
from cache.keys import NO_PARENT, BlockHash
from cache.tiers import TIER_NAMES


class Node(TypedDict):
    parent: int | None  # its index in the list, which is in depth-first order
    start: int  # the position of its first token
    tokens: int
    holders: dict[str, str]  # replica to tier


def build_tree(entries: Mapping[str, Sequence[tuple[Entry, int]]], block_size: int) -> list[Node]:
    holders: dict[BlockHash, dict[str, str]] = defaultdict(dict)
    children: dict[BlockHash, set[BlockHash]] = defaultdict(set)
    for replica, held in entries.items():
        for entry, tier in held:
            if is_branch(entry.key, entry.parent):
                continue
            holders[entry.key][replica] = TIER_NAMES[tier]
            children[entry.parent].add(entry.key)
    nodes: list[Node] = []
    pending: list[tuple[BlockHash, int | None, int]] = [
        (k, None, 0) for k in sorted(children[NO_PARENT])
    ]
    while pending:
        key, parent, start = pending.pop()
        node = Node(parent=parent, start=start, tokens=block_size, holders=holders[key])
        while [holders[child] for child in children[key]] == [node["holders"]]:
            (key,) = children[key]
            node["tokens"] += block_size
        pending += [(child, len(nodes), start + node["tokens"]) for child in sorted(children[key])]
        nodes.append(node)
    return nodes
