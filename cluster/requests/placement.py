"""One stay of an order on one replica: its entry in that replica's ledger, and its outcome."""

import time
from collections.abc import Mapping

from actors.messages import Progress
from actors.request import Order
from cache.keys import block_keys
from cluster.pools.fleet import Member
from cluster.routing.ledger import Ledger
from cluster.routing.protocols import Candidate, Outcome, Request


class Placement:
    def __init__(self, order: Order, request: Request, choice: Candidate, ledger: Ledger) -> None:
        self.request, self.replica = request, choice.id
        self.finish_reason = "cancelled"  # unless we hear otherwise
        self._order, self._ledger = order, ledger
        self._output = list(order.output)
        self._cached_tokens = 0
        self._began = time.monotonic()
        self._first_token_after: float | None = None
        ledger.open(request, request.prompt_tokens - choice.cached_tokens)

    def record(self, message: Progress, members: Mapping[str, Member]) -> None:
        if message.replica != self.replica:  # Serve couldn't honour the pin.
            self.replica = message.replica
            self._ledger.close(self.request, (), time.monotonic())
            member = members.get(self.replica)
            self._ledger = member.ledger if member else Ledger(self.replica, 0)
            self._ledger.open(self.request, self.request.prompt_tokens)
        if message.tokens and self._first_token_after is None:
            self._first_token_after = time.monotonic() - self._began
            self._ledger.prefilled(self.request)
        self._output += message.tokens
        self._cached_tokens = message.cached_tokens or 0
        self.finish_reason = message.finish_reason or self.finish_reason

    def close(self) -> Outcome:
        order, size, now = self._order, self.request.block_size, time.monotonic()
        computed = []
        if self._first_token_after is not None:  # The next turn starts with the output, too.
            rest = [*order.prompt[len(order.keys) * size :], *self._output[:-1]]
            computed = order.keys + block_keys((order.keys or [order.root])[-1], rest, size)
        self._ledger.close(self.request, computed, now)
        return Outcome(
            self.replica,
            self.finish_reason,
            self._cached_tokens,
            len(self._output) - len(order.output),
            self._first_token_after,
            now - self._began,
        )
