"""Recurrent layers: gated delta net, Mamba 2 and short convolutions."""

from actors.models.recurrent.recurrence import Recurrence

__all__ = ["Recurrence"]
