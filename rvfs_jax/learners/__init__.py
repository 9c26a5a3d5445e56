"""Pure learners: a static `Config`, a `State` of arrays, `init` and `step`."""
