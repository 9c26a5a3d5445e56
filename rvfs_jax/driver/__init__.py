"""The host side of a run: call a learner, score its policy, keep the best, and decide what to grow."""
