"""What runs on the head of a cluster that `ray up` started on AWS."""
