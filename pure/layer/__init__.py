"""The layer: ``route`` chooses, ``apply_experts`` computes, and ``moe`` does both."""
