"""SimGolf: its iteration, its version spaces, and their compiled parts."""
