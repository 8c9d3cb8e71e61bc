threadgroup float slots[THREADS * PARTIAL_FLOATS];
ops::walk_columns(args, place, slots);
