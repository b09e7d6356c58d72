"""A contract for import-linter, which by itself can only forbid packages by name."""

import copy
import sys
from typing import Any

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class AllowList(Contract):
    """All that `source_modules` import, however indirectly, is ours, Python's or `allowed`."""

    source_modules = fields.SetField(subfield=fields.StringField())
    allowed = fields.SetField(subfield=fields.StringField())
    optional_modules = fields.SetField(subfield=fields.StringField())  # ours, imported on demand

    def check(self, graph: ImportGraph, verbose: bool, **_: Any) -> ContractCheck:
        options = self.contract_options
        for module in options["optional_modules"]:
            (graph := copy.deepcopy(graph)).remove_module(module)
        known = {
            *sys.stdlib_module_names,
            *self.session_options["root_packages"],
            *options["allowed"],
        }
        chains = [
            graph.find_shortest_chain(source, needed, as_packages=True) or ()
            for source in options["source_modules"]
            for own in {source, *graph.find_descendants(source)} & graph.modules
            for needed in graph.find_upstream_modules(own)
            if needed.partition(".")[0] not in known
        ]
        return ContractCheck(kept=not chains, metadata={"chains": sorted(set(chains))})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for chain in check.metadata["chains"]:
            output.print_error(" -> ".join(chain))
