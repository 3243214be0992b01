"""A seeded differential tester: random programs on random layouts, against one device."""
