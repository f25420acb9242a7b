"""The private names of other libraries, one file for each: what an upgrade can break."""
