"""The query engine: black boxes, counting, batching and measurements of noise."""
