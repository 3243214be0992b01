"""Plans: their description, the search for one, and running one."""
