"""The functions, and what they stand on."""
