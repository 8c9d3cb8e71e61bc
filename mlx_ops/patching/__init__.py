"""Changes any `nn.Module` by a table of replacements. It knows no model library."""
