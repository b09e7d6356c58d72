"""Choosing a replica. The names here are the plugin protocols, which are provisional."""

from cluster.routing.protocols import (
    Candidate,
    Filter,
    Outcome,
    Picker,
    Request,
    ResponseHook,
    Scorer,
)

__all__ = ["Candidate", "Filter", "Outcome", "Picker", "Request", "ResponseHook", "Scorer"]
