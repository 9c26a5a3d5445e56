"""RVFS in the sweep order: forward, backward, clone and verify, in rounds that grow as needed."""
