"""Which adapters are on the device. One that no running request uses stays until it is needed."""

from collections import Counter, OrderedDict

from actors.engine.plan import LoRASlot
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
        return int(request.order.adapter is not None)

    def acquire(self, request: RequestState) -> bool:
        if request.lora_slot or not request.order.adapter:
            return True
        digest = request.order.adapter.digest
        if digest not in self._slots:
            if (slot := self._vacant()) is None:
                return False
            self._slots[digest] = slot
        self._users[digest] += 1
        request.lora_slot = LoRASlot(self._slots[digest], digest, request.equipment.weights)
        return True

    def release(self, request: RequestState) -> None:
        if request.lora_slot:
            self._users -= Counter([request.lora_slot.digest])
            self._slots.move_to_end(request.lora_slot.digest)
            request.lora_slot = None

    def _vacant(self) -> int | None:
        if len(self._slots) < self._total:
            return len(self._slots)
        idle = next((digest for digest in self._slots if digest not in self._users), None)
        return None if idle is None else self._slots.pop(idle)
