"""From a Python function of arrays to expressions in MSL.

`graph.py` gets the function's graph from MLX, and `table.py` has the text of each primitive.
`program.py` joins the two, once `layout.py` has found how the arrays broadcast.
"""
