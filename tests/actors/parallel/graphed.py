"""Gives a model in a folder called `graphed` graphs on a CPU, which do their work again."""

from unittest.mock import patch

from actors.worker import loading

_load = loading._load


def load(checkpoint, settings, *others):
    if checkpoint.folder.name != "graphed":
        return _load(checkpoint, settings, *others)
    from actors.worker.graphs import capture_graphs
    from tests.actors.worker.test_graphs import PaddingKernels

    with patch.object(loading, "load_kernels", lambda _, *where: PaddingKernels(*where)):
        parts = _load(checkpoint, settings, *others)
    graphs = capture_graphs(parts.model, parts.pages, settings, lambda work: work)
    assert len(graphs.kinds) == 4
    return parts._replace(graphs=graphs)


def install():
    loading._load = load
