"""Matrix products, for every type of weight."""
