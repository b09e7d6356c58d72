"""The one path of a request, which `generation.py` walks from top to bottom.

In order: `request`, `admission`, `preprocessing`, `sharing`, `dispatch`, `placement`, `choices`.
"""
