"""softmax, its log forms, and the online softmax."""
