"""Matrix products, whole or for each group of rows. Adapters and experts are built on them."""
