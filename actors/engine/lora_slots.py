"""Which adapters are on the device. One that no running request uses stays until it is needed."""

from collections import Counter, OrderedDict

from actors.engine.request import RequestState


class LoRASlots:
    """Implements `Resource`."""

    per_tenant, optional = False, True

    def __init__(self, total: int) -> None:
        self._total = total
        self._slots: OrderedDict[str, int] = OrderedDict()  # by digest, least recently used first
        self._users: Counter[str] = Counter()

    @property
    def loaded(self) -> int:
        return len(self._slots)

    def size(self, request: RequestState) -> int:
        return int(request.adapter is not None)

    def allocate_slots(self, request: RequestState) -> bool:
        if request.lora_slot is not None or not request.adapter:
            return True
        digest = request.adapter.digest
        if digest not in self._slots:
            if (slot := self._vacant()) is None:
                return False
            self._slots[digest] = slot
        self._users[digest] += 1
        request.lora_slot = self._slots[digest]
        return True

    def free(self, request: RequestState) -> None:
        if request.adapter and request.lora_slot is not None:
            self._users -= Counter([request.adapter.digest])
            self._slots.move_to_end(request.adapter.digest)
            request.lora_slot = None

    def _vacant(self) -> int | None:
        if len(self._slots) < self._total:
            return len(self._slots)
        idle = next((digest for digest in self._slots if digest not in self._users), None)
        return None if idle is None else self._slots.pop(idle)
