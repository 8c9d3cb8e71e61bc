// A partial for each simdgroup, and what peers.h tells the threadgroup.
threadgroup float slots[33 * PARTIAL_FLOATS + 1];
threadgroup uint stash[STASH_WORDS];
ops::walk_row(args, place, slots, stash);
