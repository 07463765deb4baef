"""Look at this machine from outside any job: its running ranks, and its fitness for a launch."""
