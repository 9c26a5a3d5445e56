"""RVFS in the paper's order, and its compiled parts."""
