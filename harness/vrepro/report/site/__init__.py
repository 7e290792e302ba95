"""The static site in `report/` of a store. It has no script, and loads nothing from the network."""
