"""The Serve deployment around an engine, and its dealings with gateways and peers."""
