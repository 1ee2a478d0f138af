"""Readers of the formats that earlier releases stored. Each gives the present form."""
