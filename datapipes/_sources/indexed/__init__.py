"""Sources that read files by index.

`finding` lists a source's files. `indexing` scans each once, and joins the results into a `Catalog`, which
divides the items into *chunks*: runs of items of one file that are fetched or decoded together. `open_chunks`
holds those that are being read. `source` is the public base, and each format has a module on top of it.
"""
