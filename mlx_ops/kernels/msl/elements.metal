ops::walk_elements(args, place);
