"""The AWS account, the cluster file that `ray up` reads, and the way to the cluster that it started."""
