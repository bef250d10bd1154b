"""What a node needs before its agents get workers: the job's --data and its packages."""
