import os
import subprocess
import sys

import pytest

from actors.protocol import Image
from cache.keys import block_keys, key_of, root_key

NAMESPACE = {"fingerprint": "m", "tenant": "ab", "generation": "", "salt": "c", "adapter": ""}
ROOT = root_key(**NAMESPACE)


def test_the_same_block_after_another_prefix_has_another_key():
    a, b, c = [1] * 16, [2] * 16, [3] * 16
    assert block_keys(ROOT, a + c, 16)[1] != block_keys(ROOT, b + c, 16)[1]


def test_only_full_blocks_have_keys_and_a_chain_can_be_continued():
    keys = block_keys(ROOT, range(47), 16)
    assert len(keys) == 2
    assert block_keys(keys[0], range(16, 47), 16) == keys[1:]


@pytest.mark.parametrize("change", [{"tenant": "a", "salt": "bc"}, *({k: "x"} for k in NAMESPACE)])
def test_every_part_of_the_namespace_separates(change):
    assert root_key(**NAMESPACE | change) != ROOT


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_keys_are_equal_in_every_process(hash_seed):
    code = f"from cache.keys import *; print(block_keys(root_key(**{NAMESPACE}), range(32), 16))"
    env = os.environ | {"PYTHONHASHSEED": hash_seed}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert printed.strip() == str(block_keys(ROOT, range(32), 16))


def test_an_images_digest_is_in_the_keys_from_the_block_of_its_first_token_on():
    cat, dog = ([Image(20, 40, name, b"")] for name in (b"cat", b"dog"))
    keys = [block_keys(ROOT, range(64), 16, images) for images in ((), cat, dog)]
    assert [len(set(each)) for each in zip(*keys, strict=True)] == [1, 3, 3, 3]
    for blocks in 1, 2:  # The rest of the chain, whether or not the image starts in it.
        rest = range(16 * blocks, 64)
        assert block_keys(keys[1][blocks - 1], rest, 16, cat, rest.start) == keys[1][blocks:]
    assert key_of(ROOT, range(5), cat, 16) != key_of(ROOT, range(5), dog, 16)
    assert key_of(ROOT, range(4), cat, 16) == key_of(ROOT, range(4))
