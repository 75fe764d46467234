"""The draft-verify-commit loop, the replay target, and the cost of a step."""
