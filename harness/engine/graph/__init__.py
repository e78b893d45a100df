"""Records a reference once, as a graph of operators. Its work is counted and its patterns found."""
