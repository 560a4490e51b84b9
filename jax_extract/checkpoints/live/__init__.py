"""Makes black boxes of models that are in memory: JAX functions, and Flax and PyTorch modules.

A wrapper may change a model's precision and put it in evaluation mode, and nothing else. So each
one finds how the model takes a sequence (`axes`), and is refused unless it answers as the user's
own call does (`comparison`).
"""
