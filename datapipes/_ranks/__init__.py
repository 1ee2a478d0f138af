"""Small messages between the ranks of a distributed job."""
