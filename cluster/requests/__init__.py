"""The one path of a request: validate, tokenize and hash, route, stream back."""
