"""From a Python function of arrays to expressions in MSL.

`graph.py` gets the function's graph from MLX, and `table.py` has the text of each primitive.
`translation.py` joins the two. `program.py` uses that for functions of rows, once `layout.py` has
found how their arrays broadcast, and `scalars.py` for functions of scalars that index operands.
"""
