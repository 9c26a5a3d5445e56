"""SimGolf's version spaces, and their compiled parts."""
