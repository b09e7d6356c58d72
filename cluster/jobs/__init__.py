"""Work that outlives its connection: async requests, background responses, batches, workflows."""
