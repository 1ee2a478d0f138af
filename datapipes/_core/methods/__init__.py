"""The method forms of the built-in stages, written out so that editors complete and check them."""
