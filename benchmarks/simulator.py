"""`warmfront bench`'s simulator, with the peers' routing rules to choose from."""

from benchmarks.peers import profile_of
from cluster.bench import simulator
from cluster.bench.loads import BLOCK
from cluster.bench.simulator import Machine as Machine


class Simulator(simulator.Simulator):
    def __init__(
        self, profile: str, replicas: int, machine: Machine, *, learns: bool = True
    ) -> None:
        plugins = profile_of(profile, machine.blocks * BLOCK * machine.scale)
        super().__init__(plugins, replicas, machine, learns=learns)
