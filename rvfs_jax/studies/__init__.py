"""Scaling studies: one setting varied over seeds, with fitted exponents."""
