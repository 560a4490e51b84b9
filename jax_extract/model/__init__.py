"""The models that are recovered, as small pytrees that compose.

`Norm`, `Positions`, `NonlinearScores`, `Sinks`, `Attention`, `MLP`, `Block` and `Stack` each hold
their own weights and have one formula. Structure is static, and a part that is absent is None and
has no leaves.
"""
