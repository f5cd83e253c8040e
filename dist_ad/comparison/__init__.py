"""Any set of runs side by side: the tables and figures in which the studies end."""
