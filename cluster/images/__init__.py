"""A request's images: their files, and the tokens that stand for them. No pixel is decoded here."""
