"""HTTP: who may call, the OpenAI and admin routes, and the error envelope."""
