"""Speculation: the drafters, the step that verifies them, and what that step costs."""
