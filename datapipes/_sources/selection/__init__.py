"""Looking at a source's items, and choosing among them.

`selectable` has the public methods. `fields` turns items into columns, `conditions` filters those, `parts`
divides them by value, and `stored` keeps the results for the machine.
"""
