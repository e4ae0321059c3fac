"""What runs inside the user's process: the probes, and one folder for each way in which a rank is started."""
