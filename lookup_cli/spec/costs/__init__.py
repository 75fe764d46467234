"""What a step costs, and so what a draft may hold."""
