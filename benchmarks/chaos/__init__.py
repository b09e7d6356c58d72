"""Breaks a cluster of two Ray nodes under traffic, and checks what it promises."""
