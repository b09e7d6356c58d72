"""Text: chat templates and tokenizing on the way in; decoding and stop strings on the way out."""
