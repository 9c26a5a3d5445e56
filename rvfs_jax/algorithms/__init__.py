"""The algorithms as users set them up. Each hands its work to `driver` and `learners`."""
