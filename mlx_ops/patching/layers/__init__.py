"""The replacements that suit any model, and the table of them."""
