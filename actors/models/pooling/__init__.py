"""Models that embed or rerank, in place of generating."""
