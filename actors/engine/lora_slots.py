"""Which adapters are on the device. One that no running request uses stays until it is needed."""

from collections import Counter, OrderedDict

from actors.engine.plan import Mount
from actors.engine.request import Request


class AdapterSlots:
    """Implements `Resource`."""

    per_tenant, optional = False, True

    def __init__(self, total: int) -> None:
        self._total = total
        self._slots: OrderedDict[str, int] = OrderedDict()  # by digest, least recently used first
        self._users: Counter[str] = Counter()

    @property
    def loaded(self) -> int:
        return len(self._slots)

    def size(self, request: Request) -> int:
        return int(request.order.adapter is not None)

    def acquire(self, request: Request) -> bool:
        if request.mount or not request.order.adapter:
            return True
        digest = request.order.adapter.digest
        if digest not in self._slots:
            if (slot := self._vacant()) is None:
                return False
            self._slots[digest] = slot
        self._users[digest] += 1
        request.mount = Mount(self._slots[digest], digest, request.equipment.weights)
        return True

    def release(self, request: Request) -> None:
        if request.mount:
            self._users -= Counter([request.mount.digest])
            self._slots.move_to_end(request.mount.digest)
            request.mount = None

    def _vacant(self) -> int | None:
        if len(self._slots) < self._total:
            return len(self._slots)
        idle = next((digest for digest in self._slots if digest not in self._users), None)
        return None if idle is None else self._slots.pop(idle)
