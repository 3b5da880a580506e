"""The layer and its optimizer across the ranks of a mesh."""
