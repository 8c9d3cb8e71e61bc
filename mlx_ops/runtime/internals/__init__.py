"""All that relies on how MLX works inside, rather than on what it documents.

Each assumption that a result depends on is tried once at run time, by `assumptions.py`. If MLX has
changed, the code here takes a plain way that is slower but right, and warns.
"""
