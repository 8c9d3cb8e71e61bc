// One partial for each simdgroup, then one for each group of a cluster.
threadgroup float slots[(32 + 8) * PARTIAL_FLOATS];
ops::walk_row(args, place, slots);
