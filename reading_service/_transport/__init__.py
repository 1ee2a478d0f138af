"""The kinds of worker (threads, processes and Ray actors), and how batches travel from each."""
