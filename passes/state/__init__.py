"""What an op that mixes tokens carries from one step of generation to the next."""
